//! A turn of a chat while it is put together. Some APIs write one answer as several messages.

use serde_json::{Map, Value};

use crate::data::layout::keys::Ignored;
use crate::error::{Error, Result};

/// How much of an assistant's turn a message is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    Whole,
    /// The rest of the turn follows.
    Reasoning,
    /// It belongs to the turn before it, if that is the assistant's.
    Calls,
}

pub struct Turn {
    pub role: &'static str,
    pub content: String,
    pub reasoning: String,
    pub calls: Vec<Value>,
    /// What its marks say, if it has any.
    pub is_trained: Option<bool>,
    /// `name`, `tool_call_id`, and the keys that only a template could know.
    pub others: Map<String, Value>,
    pub extent: Extent,
}

impl Turn {
    pub fn new(role: &'static str) -> Self {
        Self {
            role,
            content: String::new(),
            reasoning: String::new(),
            calls: Vec::new(),
            is_trained: None,
            others: Map::new(),
            extent: Extent::Whole,
        }
    }

    pub fn says_nothing(&self) -> bool {
        self.content.is_empty() && self.reasoning.is_empty() && self.calls.is_empty()
    }

    pub fn is_continued_by(&self, next: &Self) -> bool {
        let is_one_speaker = self.role == "assistant" && next.role == "assistant";
        is_one_speaker && (self.extent == Extent::Reasoning || next.extent == Extent::Calls)
    }

    /// Adds the piece of this turn that stands at `place`. A mark on one piece holds for all.
    pub fn append(&mut self, next: Self, place: &str) -> Result<()> {
        let differs = |what: &str| {
            let cause = format!("`{place}` is one turn with the message before it, but has another {what}");
            Err(Error::input(cause, "give both the same"))
        };
        if self.is_trained.zip(next.is_trained).is_some_and(|(before, now)| before != now) {
            return differs("mark");
        }
        self.is_trained = self.is_trained.or(next.is_trained);
        for (key, value) in next.others {
            if self.others.get(&key).is_some_and(|before| *before != value) {
                return differs(&format!("`{key}`"));
            }
            self.others.insert(key, value);
        }
        if !self.reasoning.is_empty() && !next.reasoning.is_empty() {
            self.reasoning.push_str("\n\n");
        }
        self.reasoning.push_str(&next.reasoning);
        self.content.push_str(&next.content);
        self.calls.extend(next.calls);
        self.extent = next.extent;
        Ok(())
    }

    /// Templates ask whether a key is there, so one that says nothing is left out.
    pub fn into_message(self, ignored: &Ignored) -> Value {
        let mut optional = Map::new();
        if !self.reasoning.is_empty() {
            optional.insert("reasoning_content".to_owned(), self.reasoning.into());
        }
        if !self.calls.is_empty() {
            optional.insert("tool_calls".to_owned(), self.calls.into());
        }
        optional.extend(self.others);

        let mut message = Map::new();
        message.insert("role".to_owned(), self.role.into());
        message.insert("content".to_owned(), self.content.into());
        message.extend(optional.into_iter().filter(|(key, _)| !ignored.has(key)));
        if self.is_trained == Some(false) {
            message.insert("weight".to_owned(), 0.into());
        }
        message.into()
    }
}
