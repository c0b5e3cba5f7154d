//! Runs files through the readers and the tokenizer to make data sets.

pub mod loader;
pub mod prepare;
pub mod tokenize;
