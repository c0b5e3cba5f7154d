//! Rows whose prompts the model answers itself.

use serde_json::Value;

use super::chat::turn;
use super::content::{Content, tokenized};
use super::fields::{as_text, present, text};
use super::kind::Layout;
use super::messages::{holds_answer, holds_messages};
use super::names::{self, PROMPT};
use super::reader::{RowReader, render};
use super::row_marks::check_row_marks;
use crate::data::source::Columns;
use crate::error::{Error, Result};

impl RowReader {
    /// The prompt, and after it the row's reference as its answer. That is empty if the row has none.
    pub fn read_asked(&self, layout: Layout, columns: &Columns) -> Result<Content> {
        check_row_marks(&self.extras(columns), false)?;
        let messages = &self.message_reader;
        let mut turns = match layout {
            Layout::Tokenized => return tokenized(columns),
            Layout::Asked(usual) if self.messages.is_some() || holds_messages(columns, usual) => {
                messages.read(columns, self.messages.as_deref().unwrap_or(usual))?
            }
            Layout::Asked(column) if names::CHATS.contains(&column) => messages.read(columns, column)?,
            Layout::Asked(PROMPT) if !self.is_users_turn(&text(columns, PROMPT)?) => {
                self.extras(columns).check_plain()?;
                return self.plain(text(columns, PROMPT)?, columns);
            }
            Layout::Asked(column) => messages.question(columns, column)?,
            _ if self.as_chat => vec![turn("user", &render(&self.asked, columns)?.unwrap_or_default())],
            _ => return self.plain(render(&self.asked, columns)?.unwrap_or_default(), columns),
        };
        if turns.last().is_none_or(|last| last["role"] != "assistant") {
            turns.extend(self.reference(columns)?);
        } else if layout == Layout::Asked(PROMPT) {
            let cause =
                "`prompt` ends with the assistant's turn, but the model answers from the start of a turn";
            return Err(Error::input(
                cause,
                "remove that message, or move it to `answer` if it is the reference",
            ));
        }
        let answer = turns.split_off(turns.len() - 1);
        self.with_system(Content::Chat(self.chat_of(columns, turns, answer)?), columns)
    }

    fn plain(&self, prompt: String, columns: &Columns) -> Result<Content> {
        let reference = self.reference(columns)?.pop().unwrap_or_default();
        let completion = reference["content"].as_str().unwrap_or_default().to_owned();
        self.with_system(Content::Plain { prompt, completion }, columns)
    }

    /// It has at least one turn.
    fn reference(&self, columns: &Columns) -> Result<Vec<Value>> {
        let mut content = render(&self.answered, columns)?;
        if content.is_none()
            && let Some(name) = names::REFERENCES.into_iter().find(|name| present(columns, name).is_some())
        {
            let is_turns = holds_answer(columns, name);
            if is_turns
                && let Ok(turns) = self.message_reader.read(columns, name)
                && !turns.is_empty()
            {
                return Ok(turns);
            }
            // A list or an object is of use to the user's program, or as JSON.
            content = Some(as_text(name, columns.get(name)).unwrap_or_else(|_| columns[name].to_string()));
        }
        Ok(vec![turn("assistant", &content.unwrap_or_default())])
    }
}
