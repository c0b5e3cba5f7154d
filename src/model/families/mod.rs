//! The model families.

pub mod names;
pub mod parse;
