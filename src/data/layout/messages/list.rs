//! Finds the columns that hold messages, and reads them.

use serde_json::Value;

use super::message::read_message;
use super::reading::Reading;
use super::roles::{self, role_named};
use super::turn::Turn;
use super::{calls, parts};
use crate::data::layout::chat::turn;
use crate::data::layout::fields::{text, unwrapped, wrong_value};
use crate::data::layout::keys::{Entry, Ignored, is_among};
use crate::data::layout::padding::is_padded;
use crate::data::source::Columns;
use crate::error::{Error, Result};

/// Under a template that numbers its turns, the work grows with the square of this.
const MAX_MESSAGES: usize = 1000;

/// Whether the column `name` has messages, where it could also have text. A table's cell has them as text.
pub fn holds_messages(columns: &Columns, name: &str) -> bool {
    let Some(given) = columns.get(name) else { return false };
    if !given.is_string() {
        return given.is_object() || given.as_array().is_some_and(|list| list.iter().all(Value::is_object));
    }
    match &*unwrapped(given) {
        Value::String(text) => starts_like_messages(text),
        Value::Array(list) => list.first().and_then(role_of_message).is_some(),
        one => role_of_message(one).is_some(),
    }
}

/// The role of what is plainly a message. Other JSON in a text may be just what a model is to write.
fn role_of_message(given: &Value) -> Option<&'static str> {
    let entries = given.as_object()?;
    let says = |(key, value): (&String, &Value)| {
        let is_content = is_among(key, &["content", "value", "parts"]) && !value.is_object();
        !value.is_null() && (is_content || is_among(key, &calls::KEYS))
    };
    let (_, role) = entries.iter().find(|(key, _)| is_among(key, &roles::KEYS))?;
    role_named(role.as_str()?).filter(|_| entries.iter().any(says))
}

fn starts_like_messages(text: &str) -> bool {
    let start: String = text.chars().filter(|c| !c.is_whitespace() && !"'\"".contains(*c)).take(10).collect();
    ["[{role:", "[{content:", "[{from:"].iter().any(|opening| start.starts_with(opening))
}

/// An answer's text may be a whole dialogue in JSON, which the model is to write. Its own turns start with its role.
pub fn holds_answer(columns: &Columns, name: &str) -> bool {
    let is_dialogue = || {
        let given = unwrapped(&columns[name]);
        let role = role_of_message(given.get(0).unwrap_or(&given));
        columns[name].is_string() && role.is_some_and(|role| role != "assistant")
    };
    holds_messages(columns, name) && !is_dialogue()
}

/// Reads messages by the recipe's settings.
#[derive(Default)]
pub struct MessageReader {
    pub ignored: Ignored,
    /// Whether only the assistant's turns are trained, so that no mark can have another one trained.
    pub trains_only_answers: bool,
}

impl MessageReader {
    fn reading(&self, is_padded: bool) -> Reading<'_> {
        Reading { ignored: &self.ignored, trains_only_answers: self.trains_only_answers, is_padded }
    }

    /// Reads the column `name`, which holds a list of messages or a single one.
    pub fn read(&self, columns: &Columns, name: &str) -> Result<Vec<Value>> {
        let list = match columns.get(name).map(|given| unwrapped(given).into_owned()) {
            Some(Value::Array(list)) if list.iter().all(Value::is_object) => list,
            Some(one @ Value::Object(_)) => vec![one],
            Some(Value::String(text)) if starts_like_messages(&text) => {
                let cause =
                    format!("`{name}` starts like a list of messages, but is neither JSON nor a Python list");
                return Err(Error::input(cause, "look for a stray quote, or for a cell that was cut short"));
            }
            _ => return Err(wrong_value(name, columns.get(name), "a list of messages")),
        };
        check_count(name, list.len())?;
        let reading = self.reading(is_padded(&list, columns));
        let mut turns: Vec<Turn> = Vec::new();
        for (index, given) in list.into_iter().enumerate() {
            let Value::Object(entries) = given else { continue };
            let place = format!("{name}[{index}]");
            for next in read_message(&place, entries, reading)? {
                match turns.last_mut() {
                    Some(last) if last.is_continued_by(&next) => last.append(next, &place)?,
                    _ => turns.push(next),
                }
            }
        }
        check_count(name, turns.len())?;
        Ok(turns.into_iter().map(|turn| turn.into_message(&self.ignored)).collect())
    }

    /// The turns of an answer in the column `name`, which holds them or their text.
    pub fn answer(&self, columns: &Columns, name: &str) -> Result<Vec<Value>> {
        if holds_answer(columns, name) {
            return self.read(columns, name);
        }
        Ok(vec![turn("assistant", &text(columns, name)?)])
    }

    /// The answer that makes the calls in the column `name`.
    pub fn calls(&self, columns: &Columns, name: &str) -> Result<Value> {
        let reading = self.reading(is_padded(&[], columns));
        let given = Entry { place: name.to_owned(), value: columns.get(name).cloned().unwrap_or_default() };
        let mut answer = Turn::new("assistant");
        answer.calls = calls::read_calls(given, reading)?;
        if answer.calls.is_empty() {
            // Such data sets teach an empty list as the answer for which no tool fits.
            answer.content = "[]".to_owned();
        }
        Ok(answer.into_message(&self.ignored))
    }

    /// The text of a column, which may come in parts, or as a message that has parts.
    pub fn text(&self, columns: &Columns, name: &str) -> Result<String> {
        let given = columns.get(name).unwrap_or(&Value::Null);
        let content = given.get("parts").or(given.get("content")).unwrap_or(given);
        let reading = self.reading(false);
        parts::text_of(Entry { place: name.to_owned(), value: content.clone() }, reading)
    }
}

fn check_count(name: &str, count: usize) -> Result<()> {
    if count > MAX_MESSAGES {
        let cause = format!("`{name}` has {count} messages; the limit is {MAX_MESSAGES}");
        return Err(Error::input(cause, "split the conversation"));
    }
    Ok(())
}
