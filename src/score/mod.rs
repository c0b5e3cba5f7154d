//! Judges generated answers: by built-in metrics, and by the user's own program.

mod answers;
mod bleu;
mod comparison;
mod graders;
mod grades;
mod json;
mod number;
mod program;
mod rouge;
#[cfg(test)]
mod tests;

pub use self::answers::{Answering, Completion, unless_stopped};
pub use self::comparison::Comparison;
pub use self::graders::{Graders, check_references};
pub use self::grades::Grades;
