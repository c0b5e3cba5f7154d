//! Gives a chat the form in which a template wants it, or says what the template has no place for.

use serde_json::{Value, json};

use super::abilities::{CallIds, END_THINK, ReasoningPlace, THINK};
use super::calls::{number_calls, sort_results};
use super::ending::{Ending, split_off_end};
use super::template::ChatTemplate;
use crate::data::layout::{Chat, REASONING, check_numbers, is_empty};
use crate::error::{Error, Result};

/// Splits an answer's text after its `<think>` block, which may lack the opening tag.
pub(super) fn split_at_reasoning(content: &str) -> Option<(&str, &str)> {
    let (_, after) = content.rsplit_once(END_THINK)?;
    Some(content.split_at(content.len() - after.trim_start().len()))
}

/// Whether the message has any reasoning, in its key or in its text.
pub fn has_reasoning(message: &Value) -> bool {
    let in_text = message["content"].as_str().and_then(split_at_reasoning);
    let in_text = in_text.map(|(block, _)| block.replace(THINK, "").replace(END_THINK, ""));
    let mut texts = message[REASONING].as_str().into_iter().chain(in_text.as_deref());
    message["role"] == "assistant" && texts.any(|text| !text.trim().is_empty())
}

/// A value that asks nothing of a template which does not know its name.
fn is_off(value: &Value) -> bool {
    is_empty(value) || *value == false
}

impl ChatTemplate {
    /// The reasoning stays in `reasoning_content` until a message is rendered.
    pub fn fit(&self, given: &Chat, ending: &Ending) -> Result<Chat> {
        self.check_arguments(given)?;
        let mut chat = given.clone();
        for (index, message) in chat.messages.iter_mut().enumerate() {
            check_numbers(&message["tool_calls"]).map_err(|error| error.at(given.name_of(index)))?;
            if message["role"] == "developer" && self.abilities.developer_is_system {
                message["role"] = "system".into();
            }
            if message["role"] == "ipython" && !self.mentions("ipython") {
                message["role"] = "tool".into();
            }
            if message["role"] == "assistant"
                && let Value::String(content) = &mut message["content"]
            {
                let (text, _) = split_off_end(content, &ending.stops);
                content.truncate(text.len());
                self.place_reasoning(message).map_err(|error| error.at(given.name_of(index)))?;
            }
        }
        if !self.has_tools || !self.abilities.labels_results {
            sort_results(&mut chat.messages);
        }
        if !self.has_tools && chat.uses_tools() {
            chat.write_tools_as_text();
        }
        if self.abilities.call_ids != CallIds::Optional {
            number_calls(&mut chat.messages, self.abilities.call_ids);
        }
        if let Some(Value::Array(tools)) = chat.variables.get_mut("tools")
            && !self.abilities.takes_bare_tools
        {
            for tool in tools.iter_mut().filter(|tool| tool["name"].is_string()) {
                *tool = json!({ "type": "function", "function": tool });
            }
        }
        Ok(chat)
    }

    /// Leaves an answer's reasoning in one place, from which the template will write it as reasoning.
    fn place_reasoning(&self, answer: &mut Value) -> Result<()> {
        if let Some((inside, "")) = answer[REASONING].as_str().and_then(leading_block) {
            answer[REASONING] = inside.into();
        }
        let Some((typed, rest)) = answer["content"].as_str().and_then(leading_block) else { return Ok(()) };
        let reasoning = match answer[REASONING].as_str().map(str::trim) {
            None if !self.abilities.moves_tags => return Ok(()),
            Some(own) if !typed.is_empty() && typed != own => {
                let cause = "it has reasoning in a key, and other reasoning between <think> tags";
                return Err(Error::input(cause, "keep one of them"));
            }
            own => own.unwrap_or(typed).to_owned(),
        };
        answer["content"] = rest.into();
        if !reasoning.is_empty() {
            answer[REASONING] = reasoning.into();
        }
        Ok(())
    }

    /// The message that opens the chat, if the template writes it as a system message.
    pub fn system_of<'c>(&self, chat: &'c Chat) -> Option<&'c str> {
        let is_system = |first: &&Value| first["role"] == "developer" && self.abilities.developer_is_system;
        chat.system().or_else(|| chat.messages.first().filter(is_system)?["content"].as_str())
    }

    fn check_arguments(&self, chat: &Chat) -> Result<()> {
        let is_unread = |name: &str, value| name != "tools" && !is_off(value) && !self.mentions(name);
        let Some((name, _)) = chat.variables.iter().find(|(name, value)| is_unread(name, value)) else {
            return Ok(());
        };
        Err(Error::input(
            format!("the chat template does not read the argument `{name}`"),
            format!(
                "give a template that reads it in `data.chat_template`; or remove it, or add \"{name}\" to `data.ignored_keys`"
            ),
        ))
    }

    /// The message as the template is given it.
    pub(super) fn spell(&self, message: &Value) -> Value {
        let mut message = message.clone();
        if self.abilities.reasoning != ReasoningPlace::Key(REASONING)
            && let Some(reasoning) = message.as_object_mut().and_then(|keys| keys.shift_remove(REASONING))
        {
            self.abilities.reasoning.put(&mut message, reasoning);
        }
        message
    }
}

/// The text within the `<think>` block that `text` starts with, and the text after it.
fn leading_block(text: &str) -> Option<(&str, &str)> {
    let (inside, after) = text.trim_start().strip_prefix(THINK)?.split_once(END_THINK)?;
    Some((inside.trim(), after.trim_start()))
}
