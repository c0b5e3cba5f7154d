//! Runs files through the readers and the tokenizer to make data sets.

mod classes;
mod hold_out;
mod lengths;
mod loader;
mod mixture;
mod prepare;
mod prepare_head;
mod questions;
mod tokenize;

pub use self::loader::Loader;
