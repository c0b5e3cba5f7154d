//! A model in llama.cpp's terms: where a GGUF file keeps its tensors, and a model that is read from such a file.

mod config;
mod keys;
mod layout;
mod names;
pub mod patterns;
mod places;
mod rope;
mod tensors;
#[cfg(test)]
mod tests;
mod tokenizer;
mod unpack;

pub use self::config::NO_CAP;
pub use self::layout::{Layout, Slot};
pub use self::names::{EMBEDDING, OUTPUT};
pub use self::rope::{STILL, TABLES};
pub use self::tensors::GgufTensors;
pub use self::tokenizer::TokenKind;
pub(super) use self::unpack::unpack;
