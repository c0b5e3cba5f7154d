//! A base model's files, and reading its weights from them.

pub mod base;
pub mod bitsandbytes;
pub mod growth;
pub mod loader;
pub mod stored;
