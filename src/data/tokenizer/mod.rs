//! A model's tokenizer and chat template, which turn a row's content into tokens and labels.

mod accessors;
mod added;
mod auto;
mod chats;
mod class;
mod classifier;
mod declared;
mod encode;
mod fingerprint;
mod limits;
mod load;
mod prelude;
mod rebuild;
mod save;
mod sequences;
mod sources;
mod split;
mod stops;
mod template_files;
#[cfg(test)]
mod tests;
mod wordpiece;
mod words;

pub use self::encode::Encoded;
pub use self::limits::Limits;
pub use self::load::Tokenizer;
pub use self::prelude::with_prelude;
pub use self::rebuild::SPACE;
pub use self::save::TextFile;
pub use self::sources::{CONFIG_FILE, FILES, GENERATION_FILE, TOKENIZER_FILE};
pub use self::template_files::TEMPLATE_FILE;
