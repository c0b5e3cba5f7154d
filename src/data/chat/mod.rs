//! A chat as text: for each answer, the prompt that serving sends, and what the model is to write after it.
//!
//! Nothing here knows a template by name. What a template can hold is found by rendering small chats with it,
//! and what it leaves out of a row by rendering that row with tags in it.

mod abilities;
mod answer;
mod calls;
mod conversation;
mod ending;
mod exchanges;
mod fit;
mod lost;
mod probe;
mod template;

pub use self::conversation::Conversation;
pub use self::ending::{Ending, Vocabulary, split_off_end};
pub use self::exchanges::{Exchange, exchanges};
pub use self::fit::has_reasoning;
pub use self::lost::check_nothing_is_lost;
pub use self::template::{ChatTemplate, DEFAULT_TEMPLATE};
