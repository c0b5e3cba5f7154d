//! The rows of supervised fine-tuning: a chat, a prompt with its completion, plain text or tokens.

use serde_json::Value;

use super::chat::turn;
use super::content::{Content, tokenized};
use super::fields::text;
use super::kind::Layout;
use super::messages::{holds_answer, holds_messages};
use super::names::{self, PROMPT};
use super::reader::{RowReader, render};
use super::row_marks::check_row_marks;
use crate::config::Task;
use crate::data::source::Columns;
use crate::error::Result;

const COMPLETION: &str = "completion";

impl RowReader {
    pub fn read(&self, layout: Layout, columns: &Columns) -> Result<Content> {
        let content = self.read_content(layout, columns)?;
        let has_answer = match &content {
            Content::Chat(_) => true,
            Content::Plain { .. } => layout == Layout::PromptCompletion || self.asked.is_some(),
            Content::Tokens { .. } => false,
        };
        // KTO reads a row's verdict, and a prediction has no use for one.
        let learns_all = self.task != Task::Kto && !self.is_predicting;
        check_row_marks(&self.extras(columns), has_answer && learns_all)?;
        self.with_system(content, columns)
    }

    fn read_content(&self, layout: Layout, columns: &Columns) -> Result<Content> {
        let messages = &self.message_reader;
        match layout {
            Layout::Templates => {
                let prompt = render(&self.asked, columns)?.unwrap_or_default();
                let completion = render(&self.answered, columns)?.unwrap_or_default();
                if !self.as_chat {
                    return Ok(Content::Plain { prompt, completion });
                }
                self.round(columns, vec![turn("user", &prompt)], vec![turn("assistant", &completion)])
            }
            Layout::Tokenized => tokenized(columns),
            Layout::Messages(usual) => self.round(
                columns,
                Vec::new(),
                messages.read(columns, self.messages.as_deref().unwrap_or(usual))?,
            ),
            Layout::PromptCompletion => self.read_prompt_and_completion(columns),
            Layout::Round { asked, answered: names::CALLS } => self.round(
                columns,
                messages.question(columns, asked)?,
                vec![messages.calls(columns, names::CALLS)?],
            ),
            Layout::Round { asked, answered } => {
                let answer = messages.answer(columns, answered)?;
                self.round(columns, messages.question(columns, asked)?, answer)
            }
            _ if holds_messages(columns, "text") => {
                self.round(columns, Vec::new(), messages.read(columns, "text")?)
            }
            _ => Ok(Content::Plain { prompt: String::new(), completion: text(columns, "text")? }),
        }
    }

    fn read_prompt_and_completion(&self, columns: &Columns) -> Result<Content> {
        let messages = &self.message_reader;
        let has_messages = holds_messages(columns, PROMPT);
        let prompt = if has_messages {
            messages.read(columns, PROMPT)?
        } else if self.is_users_turn(&text(columns, PROMPT)?) || holds_answer(columns, COMPLETION) {
            vec![turn("user", &text(columns, PROMPT)?)]
        } else {
            self.extras(columns).check_plain()?;
            return Ok(Content::Plain {
                prompt: text(columns, PROMPT)?,
                completion: text(columns, COMPLETION)?,
            });
        };
        let completion = if has_messages && holds_messages(columns, COMPLETION) {
            messages.read(columns, COMPLETION)?
        } else {
            messages.answer(columns, COMPLETION)?
        };
        let mut chat = self.chat_of(columns, prompt, completion)?;
        let start = chat.context_turns;
        self.extras(columns).add_reasoning(&mut chat, &names::REASONING, start)?;
        Ok(Content::Chat(chat))
    }

    /// A chat all of whose answers are trained. A column of reasoning belongs to the answer in `last`.
    fn round(&self, columns: &Columns, earlier: Vec<Value>, last: Vec<Value>) -> Result<Content> {
        let last_len = last.len();
        let mut chat = self.chat_of(columns, Vec::new(), [earlier, last].concat())?;
        let start = chat.messages.len() - last_len;
        self.extras(columns).add_reasoning(&mut chat, &names::REASONING, start)?;
        Ok(Content::Chat(chat))
    }
}
