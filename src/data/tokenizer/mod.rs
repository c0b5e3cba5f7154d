//! A model's tokenizer and chat template, which turn a row's content into tokens and labels.

pub mod accessors;
pub mod added;
pub mod encode;
pub mod limits;
pub mod load;
pub mod template;
pub mod tools;
pub mod wordpiece;

pub use self::load::{FILES, TOKENIZER_FILE};
