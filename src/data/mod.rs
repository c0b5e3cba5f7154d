//! Files to rows, rows to tokens, tokens to batches.

mod answer;
mod batch;
mod chat;
mod check;
mod example;
mod frame;
mod input;
mod jinja;
mod layout;
mod load;
mod positions;
mod prompting;
mod prompts;
mod source;
mod store;
mod survey;
#[cfg(test)]
mod tests;
pub mod tokenizer;

pub use self::answer::{AnswerFormat, Call, Parts};
pub use self::batch::{
    Batch, Cursor, Dataset, JOIN_TOKENS, Order, Question, Sample, micro_batches, shard_groups, shard_rows,
};
pub use self::check::Check;
pub use self::example::{Example, Extra, Target};
pub use self::frame::Frame;
pub use self::input::InputRow;
pub use self::layout::columns::expression as column_expression;
pub use self::layout::names::pair_prompts;
pub use self::layout::{Classes, RowReader, WordSpans, labels};
pub use self::load::Loader;
pub use self::prompting::Prompting;
pub use self::prompts::{Prompt, Prompter};
pub use self::source::is_panic_caught;
pub use self::store::Examples;
pub use self::survey::{Survey, survey};
pub use self::tokenizer::Tokenizer;
