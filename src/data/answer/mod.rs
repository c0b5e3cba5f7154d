//! A model's answer as a client wants it: its reasoning and its calls apart, and without the template's markup.
//!
//! The markup is learned from what training would have the model write, so no family has code of its own.

mod calls;
mod format;
mod markup;
mod pairs;
#[cfg(test)]
mod tests;

pub use self::calls::Call;
pub use self::format::{AnswerFormat, Parts};
