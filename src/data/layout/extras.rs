//! The columns that stand beside a chat's turns: its system message, tools, template arguments and reasoning.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::chat::{Chat, calls_tools};
use super::fields::{as_flag, present, unwrapped, wrong_value};
use super::keys::{disagreement, ignoring, is_among, is_empty};
use super::messages::{MessageReader, REASONING, holds_messages};
use super::names;
use super::tools::Tools;
use crate::config::RESERVED_TEMPLATE_ARGUMENTS;
use crate::data::source::Columns;
use crate::error::{Error, Result};

const ARGUMENTS: &str = "chat_template_kwargs";
/// Some data sets say in a column named `reasoning` only whether, or how hard, the answer reasons.
const REASONING_MODES: [&str; 10] =
    ["on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high"];

pub struct Extras<'a> {
    pub columns: &'a Columns,
    pub reader: &'a MessageReader,
    /// The recipe's templates read these columns, and so say what becomes of them.
    pub templated: BTreeSet<&'a str>,
}

impl<'a> Extras<'a> {
    /// Those of the columns `names` that have a value, and that no template reads.
    pub fn given(&self, names: &[&'static str]) -> Vec<(&'static str, &'a Value)> {
        let unread = names.iter().filter(|name| !self.templated.contains(**name));
        let values = unread.filter_map(|name| Some((*name, self.columns.get(*name)?)));
        values.filter(|(_, value)| !is_empty(value) && *value != "[]").collect()
    }

    /// Only the turns of `trained` may be trained.
    pub fn chat(&self, context: Vec<Value>, trained: Vec<Value>) -> Result<Chat> {
        if let Some((name, _)) = self.given(&names::MEDIA).first() {
            let cause = format!("the row has `{name}`, but only text can be trained");
            return Err(Error::input(
                cause,
                format!("remove the row; or, to train without them, {}", ignoring(name)),
            ));
        }
        let context_turns = context.len();
        let mut chat = Chat::new([context, trained].concat());
        chat.context_turns = context_turns;
        self.check_calls(&chat)?;
        let mut arguments = self.template_arguments()?;
        let tools = self.tools(&mut chat.messages, arguments.shift_remove("tools"))?;
        chat.variables.insert("tools".to_owned(), tools.unwrap_or_default());
        chat.variables.extend(arguments);
        self.add_system(&mut chat)?;
        Ok(chat)
    }

    /// Refuses a column of calls, unless it can be a copy of those in the chat.
    fn check_calls(&self, chat: &Chat) -> Result<()> {
        let holds_calls = |value: &Value| matches!(*unwrapped(value), Value::Array(_) | Value::Object(_));
        let found =
            self.given(&["tool_calls", "function_call"]).into_iter().find(|(_, value)| holds_calls(value));
        let has_answer = chat.messages.len() > chat.context_turns;
        match found {
            Some((name, _)) if has_answer && !chat.messages.iter().any(calls_tools) => {
                let cause = format!("the row has `{name}` as a column, but calls belong to a message");
                Err(Error::input(
                    cause,
                    format!("put them into the answer's `tool_calls`, or {}", ignoring(name)),
                ))
            }
            _ => Ok(()),
        }
    }

    fn template_arguments(&self) -> Result<Map<String, Value>> {
        let mut arguments = Map::new();
        if let Some(given) = present(self.columns, ARGUMENTS) {
            let Value::Object(entries) = unwrapped(given).into_owned() else {
                return Err(wrong_value(ARGUMENTS, Some(given), "an object"));
            };
            arguments = entries;
            arguments.retain(|name, value| !value.is_null() && !self.reader.ignored.has(name));
        }
        if let Some(name) = RESERVED_TEMPLATE_ARGUMENTS.iter().find(|name| arguments.contains_key(**name)) {
            let cause = format!("`{ARGUMENTS}` sets `{name}`, which the chat template is given already");
            return Err(Error::input(cause, "remove that entry"));
        }
        for (name, given) in self.given(&names::TEMPLATE_ARGUMENTS) {
            // A table has the switch as text, and a template takes any text for true.
            let value = match name {
                "enable_thinking" => {
                    as_flag(given).ok_or_else(|| wrong_value(name, Some(given), "true or false"))?.into()
                }
                _ => unwrapped(given).into_owned(),
            };
            if arguments.get(name).is_some_and(|other| *other != value) {
                return Err(disagreement(&format!("{ARGUMENTS}.{name}"), name).with_hint("keep one of them"));
            }
            arguments.insert(name.to_owned(), value);
        }
        Ok(arguments)
    }

    /// Gathers the tools of the columns, of the template's arguments and of the `messages`, which lose theirs.
    fn tools(&self, messages: &mut [Value], of_arguments: Option<Value>) -> Result<Option<Value>> {
        let has = |name: &str| self.columns.contains_key(name);
        let are_bare = has("conversations") || has(names::CALLS);
        let mut tools = Tools::default();
        for (name, given) in self.given(&names::TOOLS) {
            match name {
                "tools" => tools.add(name, given, are_bare)?,
                "functions" => tools.add(name, given, true)?,
                // Gemini's column of this name only says whether a call is required.
                _ => tools.add(&format!("{name}.tools"), &unwrapped(given)["tools"], true)?,
            }
        }
        if let Some(given) = of_arguments {
            tools.add(&format!("{ARGUMENTS}.tools"), &given, false)?;
        }
        for message in messages.iter_mut().filter_map(Value::as_object_mut) {
            if let Some(given) = message.shift_remove("tools") {
                tools.add("tools", &given, true)?;
            }
        }
        Ok(tools.into_list())
    }

    fn add_system(&self, chat: &mut Chat) -> Result<()> {
        let mut given = self.given(&names::SYSTEM);
        if holds_messages(self.columns, "input") {
            given.extend(self.given(&[names::INSTRUCTIONS]));
        }
        for (name, _) in given {
            let text = self.reader.text(self.columns, name)?;
            if chat.system().is_some_and(|own| !own.contains(text.trim())) {
                if chat.system().is_some_and(|own| own.trim().is_empty()) {
                    chat.messages[0]["content"] = text.into();
                    continue;
                }
                let cause = format!("`{name}` differs from the system message that the chat has already");
                return Err(Error::input(cause, format!("keep one of them, or {}", ignoring(name))));
            }
            chat.add_system(&text);
        }
        Ok(())
    }

    /// The name and the text of each of the columns `names` that holds reasoning.
    pub fn reasoning(&self, names: &[&'static str]) -> Result<Vec<(&'static str, String)>> {
        let mut found = Vec::new();
        for (name, value) in self.given(names) {
            let is_mode = value.as_str().is_some_and(|text| is_among(text, &REASONING_MODES));
            if is_mode || as_flag(value).is_some() || self.reader.ignored.has(REASONING) {
                continue;
            }
            let Value::String(text) = value else {
                let hint = format!("read it with `data.user` and `data.assistant`, or {}", ignoring(name));
                return Err(wrong_value(name, Some(value), "the text of the reasoning").with_hint(hint));
            };
            found.push((name, text.clone()));
        }
        Ok(found)
    }

    /// Gives the reasoning in the columns `names` to the chat's one answer from the message `start` on.
    pub fn add_reasoning(&self, chat: &mut Chat, names: &[&'static str], start: usize) -> Result<()> {
        for (name, text) in self.reasoning(names)? {
            let turns = chat.messages.iter_mut().skip(start);
            let mut answers: Vec<_> = turns.filter(|turn| turn["role"] == "assistant").collect();
            let has_text = |value: &Value| value.as_str().is_some_and(|own| own.contains(text.trim()));
            if answers.iter().any(|answer| has_text(&answer[REASONING]) || has_text(&answer["content"])) {
                continue;
            }
            let hint = format!("put it into its answer's `{REASONING}`, or {}", ignoring(name));
            let [answer] = &mut answers[..] else {
                let cause =
                    format!("`{name}` is one answer's reasoning, but the chat has {} answers", answers.len());
                return Err(Error::input(cause, hint));
            };
            let has_tags = answer["content"].as_str().is_some_and(|content| content.contains("</think>"));
            if has_tags || !answer[REASONING].is_null() {
                let cause = format!("`{name}` differs from the reasoning that the answer has already");
                return Err(Error::input(cause, format!("keep one of them, or {}", ignoring(name))));
            }
            answer[REASONING] = text.into();
        }
        Ok(())
    }

    /// Refuses the columns that only a chat has a place for, in a row of a plain prompt and its answers.
    pub fn check_plain(&self) -> Result<()> {
        let mut lost: Vec<_> = self.reasoning(&names::REASONING)?.into_iter().map(|(name, _)| name).collect();
        for names in [&names::SYSTEM[..], &names::TOOLS, &names::TEMPLATE_ARGUMENTS, &[ARGUMENTS]] {
            lost.extend(self.given(names).into_iter().map(|(name, _)| name));
        }
        for names in names::SIDE_REASONING {
            lost.extend(self.reasoning(&names)?.into_iter().map(|(name, _)| name));
        }
        let Some(name) = lost.first() else { return Ok(()) };
        let cause = format!("the row is plain text, which has no place for `{name}`");
        Err(Error::input(
            cause,
            format!("read it as a chat with `data.as_chat = true`, or {}", ignoring(name)),
        ))
    }
}
