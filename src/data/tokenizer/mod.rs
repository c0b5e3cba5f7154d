//! A model's tokenizer and chat template, which turn a row's content into tokens and labels.

mod accessors;
mod added;
mod class;
mod encode;
mod limits;
mod load;
mod save;
mod template;
mod wordpiece;

pub use self::encode::Encoded;
pub use self::load::{FILES, TOKENIZER_FILE, Tokenizer};
#[cfg(test)]
pub use self::template::DEFAULT_TEMPLATE;
