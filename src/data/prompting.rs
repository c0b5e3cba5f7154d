//! How a run's rows put their questions, so that `generate` and exports can put theirs the same way.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::frame::Frame;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prompting {
    pub chat: bool,
    /// The system message, where all rows have the same.
    pub system: Option<String>,
    /// The recipe's template arguments, and those that all rows have alike.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub chat_template_kwargs: Map<String, Value>,
    /// Whether some rows use tools that the chat template lacks, so that they were written as text.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tools_as_text: bool,
    /// What the template of plain prompts put around each question.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frame: Option<Frame>,
}

impl Prompting {
    /// Keeps what one more row has in common with the chats so far.
    pub fn add_row(&mut self, row: Self) {
        if !row.chat {
            return;
        }
        if !self.chat {
            *self = row;
            return;
        }
        if self.system != row.system {
            self.system = None;
        }
        self.chat_template_kwargs.retain(|name, value| row.chat_template_kwargs.get(name) == Some(value));
        self.tools_as_text |= row.tools_as_text;
    }
}
