//! A prompt whose generated answer is scored.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::data::answer::{AnswerFormat, Parts};
use crate::data::source::{Columns, Location};

/// It stands for all rows that have its prompt.
#[derive(Clone)]
pub struct Question {
    /// That of the first such row.
    pub location: Location,
    pub columns: Columns,
    /// The prompt's text, or its messages.
    pub asked: Value,
    pub prompt: Vec<u32>,
    /// One for each row.
    pub references: Vec<String>,
    /// There is one for a chat.
    pub format: Option<Arc<AnswerFormat>>,
    pub tools: Vec<Value>,
}

impl Question {
    /// The text of the prompt, or of its last message.
    pub fn last_text(&self) -> &str {
        let last =
            self.asked.as_array().and_then(|turns| turns.last()).map_or(&self.asked, |turn| &turn["content"]);
        last.as_str().unwrap_or_default()
    }

    /// What is scored of the `text` that a model wrote.
    pub fn completion(&self, text: &str) -> String {
        match &self.format {
            Some(format) => scored_text(format.parse(text, &self.tools)),
            None => text.to_owned(),
        }
    }
}

/// An answer's content, or else its calls as JSON: an object for one, and a list for several. Reasoning is left out.
pub fn scored_text(Parts { content, calls, .. }: Parts) -> String {
    let mut calls = Vec::from_iter(
        calls.into_iter().map(|call| json!({ "name": call.name, "arguments": call.arguments })),
    );
    match calls.len() {
        0 => content,
        1 => calls.remove(0).to_string(),
        _ => Value::from(calls).to_string(),
    }
}
