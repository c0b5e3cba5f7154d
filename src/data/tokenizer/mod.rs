//! A model's tokenizer and chat template, which turn a row's content into tokens and labels.

mod accessors;
mod added;
mod chats;
mod class;
mod encode;
mod limits;
mod load;
mod prelude;
mod save;
mod split;
mod stops;
mod template_files;
mod wordpiece;

pub use self::encode::Encoded;
pub use self::limits::Limits;
pub use self::load::{FILES, TOKENIZER_FILE, Tokenizer};
pub use self::prelude::with_prelude;
pub use self::save::TextFile;
