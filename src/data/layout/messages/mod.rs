//! A row's list of messages, in any common spelling, to the form that chat templates take.

mod calls;
mod list;
mod marks;
mod message;
mod parts;
mod reading;
mod roles;
mod turn;

pub use self::list::{MessageReader, holds_answer, holds_messages};
pub use self::message::REASONING;
