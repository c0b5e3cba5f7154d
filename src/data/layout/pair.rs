//! Preference pairs: a row's columns to two sides that start with the same prompt.

use serde_json::Value;

use super::chat::{common_len, turn};
use super::columns::ColumnTemplate;
use super::content::{Content, tokenized};
use super::fields::{present, text, wrong_value};
use super::keys::ignoring;
use super::kind::Layout;
use super::messages::holds_messages;
use super::names::{self, PROMPT, SIDES};
use super::reader::RowReader;
use super::row_marks::check_row_marks;
use crate::data::source::Columns;
use crate::error::{Error, Result};

/// A prompt or a side.
enum Part {
    Text(String),
    Turns(Vec<Value>),
}

impl RowReader {
    /// Reads the chosen side and the rejected one.
    pub fn read_pair(&self, layout: Layout, columns: &Columns) -> Result<[Content; 2]> {
        let extras = self.extras(columns);
        check_row_marks(&extras, true)?;
        if layout == Layout::TokenizedPair {
            return both(SIDES.map(|name| match columns.get(name) {
                Some(Value::Object(side)) => tokenized(side).map_err(|error| error.at(format!("`{name}`"))),
                other => Err(wrong_value(name, other, "an object with `input_ids`")),
            }));
        }
        let column = if let Layout::Pair(column) = layout { column } else { None };
        let prompt = self.read_prompt(column, columns)?;
        let chosen = self.read_part(self.answered.as_ref(), columns, SIDES[0])?;
        let rejected = self.read_part(self.second.as_ref(), columns, SIDES[1])?;
        if prompt.is_none() {
            check_no_prompt_is_unread(columns, &chosen)?;
        }
        let sides = match (prompt, chosen, rejected) {
            (Some(Part::Turns(prompt)), Part::Text(chosen), Part::Text(rejected)) => self.chats(
                columns,
                prompt,
                [chosen, rejected].map(|answer| vec![turn("assistant", &answer)]),
            )?,
            (Some(Part::Text(prompt)), Part::Text(chosen), Part::Text(rejected))
                if self.is_users_turn(&prompt) =>
            {
                let answers = [chosen, rejected].map(|answer| vec![turn("assistant", &answer)]);
                self.chats(columns, vec![turn("user", &prompt)], answers)?
            }
            (Some(Part::Text(prompt)), Part::Text(chosen), Part::Text(rejected)) => {
                [chosen, rejected].map(|completion| Content::Plain { prompt: prompt.clone(), completion })
            }
            (None, Part::Text(chosen), Part::Text(_)) if self.is_users_turn(&chosen) => {
                let cause = "`data.as_chat` is true, but this pair has no `prompt` to be the user's turn";
                let hint =
                    "give its prompt, or train on the two texts as they are with `data.as_chat = false`";
                return Err(Error::input(cause, hint));
            }
            (None, Part::Text(chosen), Part::Text(rejected)) => split_texts([&chosen, &rejected]),
            (Some(Part::Text(_)), Part::Turns(_), Part::Turns(_)) if self.asked.is_some() => {
                let cause = "`data.prompt` is plain text, but `chosen` and `rejected` are messages";
                return Err(Error::input(cause, "remove the key, or make it `data.user`"));
            }
            (prompt, Part::Turns(chosen), Part::Turns(rejected)) => {
                let sides = [chosen, rejected];
                self.chats(columns, context_of(prompt, &sides, column.unwrap_or(PROMPT))?, sides)?
            }
            _ => {
                let cause = "one of `chosen` and `rejected` is text, and the other a list of messages";
                return Err(Error::input(cause, "give both in the same form"));
            }
        };
        if self.asked.is_none() && matches!(sides[0], Content::Plain { .. }) {
            extras.check_plain()?;
        }
        both(sides.map(|side| self.with_system(side, columns)))
    }

    /// Reads a prompt or a side by its template, or else from its column.
    fn read_part(&self, template: Option<&ColumnTemplate>, columns: &Columns, name: &str) -> Result<Part> {
        match template {
            Some(template) => template.render(columns).map(Part::Text),
            None if holds_messages(columns, name) => self.message_reader.read(columns, name).map(Part::Turns),
            None => text(columns, name).map(Part::Text),
        }
    }

    /// A side may repeat `context`, or go on from it.
    fn chats(&self, columns: &Columns, context: Vec<Value>, sides: [Vec<Value>; 2]) -> Result<[Content; 2]> {
        let extras = self.extras(columns);
        if let Some((name, _)) = extras.reasoning(&names::REASONING)?.first() {
            let cause = format!("`{name}` does not say which side's reasoning it is");
            let hint = format!("name it `chosen_reasoning` or `rejected_reasoning`, or {}", ignoring(name));
            return Err(Error::input(cause, hint));
        }
        both([0, 1].map(|index| {
            let side = &sides[index];
            let own = side.strip_prefix(&context[..]).unwrap_or(side);
            if own.first().is_some_and(|first| first["role"] != "assistant") {
                let cause = "`chosen` and `rejected` must go on from one prompt with an assistant's turn";
                return Err(Error::input(
                    cause,
                    "give both the same turns before the answer, or remove the row",
                ));
            }
            let mut chat = self.chat_of(columns, context.clone(), own.to_vec())?;
            let start = chat.context_turns;
            extras.add_reasoning(&mut chat, &names::SIDE_REASONING[index], start)?;
            Ok(Content::Chat(chat))
        }))
    }

    fn read_prompt(&self, column: Option<&'static str>, columns: &Columns) -> Result<Option<Part>> {
        if let Some(template) = &self.asked {
            let asked = template.render(columns)?;
            return Ok(Some(if self.as_chat {
                Part::Turns(vec![turn("user", &asked)])
            } else {
                Part::Text(asked)
            }));
        }
        let name = column.unwrap_or(PROMPT);
        let is_question = names::pair_questions().any(|question| question == name);
        if is_question && !holds_messages(columns, name) {
            return Ok(Some(Part::Turns(self.message_reader.question(columns, name)?)));
        }
        // Some data sets repeat the whole chosen side as `messages`.
        let repeats_chosen = name != PROMPT && columns.get(name) == columns.get(SIDES[0]);
        if present(columns, name).is_none() || repeats_chosen {
            return Ok(None);
        }
        self.read_part(None, columns, name).map(Some)
    }
}

fn both<T>([chosen, rejected]: [Result<T>; 2]) -> Result<[T; 2]> {
    Ok([chosen?, rejected?])
}

/// The prompt is what both start with, short of a last space, as in TRL.
fn split_texts(sides: [&str; 2]) -> [Content; 2] {
    let common = &sides[0][..common_len(sides[0].chars(), sides[1].chars())];
    let prompt = common.strip_suffix(' ').unwrap_or(common);
    sides
        .map(|side| Content::Plain { prompt: prompt.to_owned(), completion: side[prompt.len()..].to_owned() })
}

/// The turns before the answers. Data sets often repeat the question as text beside whole conversations.
fn context_of(
    prompt: Option<Part>,
    [chosen, rejected]: &[Vec<Value>; 2],
    column: &str,
) -> Result<Vec<Value>> {
    let equal = chosen.iter().zip(rejected).take_while(|(a, b)| a == b).count();
    let common = &chosen[..equal.min(chosen.len().min(rejected.len()).saturating_sub(1))];
    match prompt {
        Some(Part::Turns(prompt)) => Ok(prompt),
        Some(Part::Text(question)) if common.is_empty() => Ok(vec![turn("user", &question)]),
        Some(Part::Text(question)) if !common.iter().any(|message| repeats(&question, message)) => {
            let cause =
                format!("`{column}` is none of the questions that `chosen` and `rejected` start with");
            Err(Error::input(cause, format!("put it among their messages, or {}", ignoring(column))))
        }
        _ => Ok(common.to_vec()),
    }
}

/// Whether `message` is the user's `question`. Either may have more text around that.
fn repeats(question: &str, message: &Value) -> bool {
    let own = message["content"].as_str().unwrap_or_default().trim();
    message["role"] == "user" && (own.contains(question.trim()) || question.contains(own))
}

/// Refuses a pair whose sides lack the prompt, while a column that is not read seems to hold it.
fn check_no_prompt_is_unread(columns: &Columns, chosen: &Part) -> Result<()> {
    let is_lacking = |value: &Value| match chosen {
        Part::Text(side) => !value.as_str().is_some_and(|prompt| side.contains(prompt.trim())),
        Part::Turns(turns) => !turns.iter().any(|turn| turn["role"] == "user"),
    };
    for name in columns.keys().filter(|name| !SIDES.contains(&name.as_str())) {
        if !present(columns, name).is_some_and(is_lacking) {
            continue;
        }
        let is_chat = holds_messages(columns, name);
        if is_chat || names::questions().any(|known| known == name) {
            let cause = format!("this pair has no `prompt`, and `{name}` would not be read");
            let remedy = if is_chat {
                "rename that column to `prompt`".to_owned()
            } else {
                format!("read it with `user = \"{{{{ {name} }}}}\"` under [data]")
            };
            return Err(Error::input(cause, format!("{remedy}; or {}", ignoring(name))));
        }
    }
    Ok(())
}
