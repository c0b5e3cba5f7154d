//! Tools in a chat: whether a template writes them, and how they are written as text where it does not.

use serde_json::{Value, json};

use super::template::{Chat, ChatTemplate};
use crate::data::jinja::python_json;
use crate::data::layout::reader::turn;
use crate::error::{Error, Result};

fn calls_tools(message: &Value) -> bool {
    !message["tool_calls"].is_null()
}

fn is_result(message: &Value) -> bool {
    message["role"] == "tool" || message["role"] == "ipython"
}

impl Chat {
    fn tools(&self) -> Option<&Vec<Value>> {
        self.variables.get("tools")?.as_array()
    }

    pub fn uses_tools(&self) -> bool {
        self.tools().is_some()
            || self.messages.iter().any(|message| calls_tools(message) || is_result(message))
    }

    /// The list of tools starts the first message, a call ends its answer, and results are the user's turn.
    pub fn write_tools_as_text(&mut self) {
        let tagged = |tag: &str, text: &str| format!("<{tag}>\n{text}\n</{tag}>");
        let lines = |first: &Value, more: String| {
            let first = first.as_str().filter(|first| !first.is_empty());
            Value::from(first.map_or(more.clone(), |first| format!("{first}\n{more}")))
        };
        let listed = self.tools().map(|tools| tools.iter().map(python_json).collect::<Vec<_>>().join("\n"));
        self.variables.remove("tools");
        let (context, mut follows_result) = (self.context_turns, false);
        for (index, mut message) in std::mem::take(&mut self.messages).into_iter().enumerate() {
            let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
            for call in calls.iter().filter_map(Value::as_array).flatten().map(|call| &call["function"]) {
                let call = python_json(&json!({ "name": call["name"], "arguments": call["arguments"] }));
                message["content"] = lines(&message["content"], tagged("tool_call", &call));
            }
            let result = tagged("tool_response", message["content"].as_str().unwrap_or_default());
            match (is_result(&message), self.messages.last_mut().filter(|_| follows_result)) {
                (true, Some(results)) => {
                    results["content"] = lines(&results["content"], result);
                    self.context_turns -= usize::from(index < context);
                }
                (true, None) => self.messages.push(turn("user", &result)),
                (false, _) => self.messages.push(message.clone()),
            }
            follows_result = is_result(&message);
        }
        if let Some((first, listed)) = self.messages.first_mut().zip(listed) {
            let content = first["content"].as_str().unwrap_or_default();
            first["content"] = format!("{}\n\n{content}", tagged("tools", &listed)).into();
        }
    }
}

impl ChatTemplate {
    pub fn writes_tools(&self) -> bool {
        let (mut chat, function) =
            (Chat::probe(""), json!({ "name": "f", "description": "d", "arguments": {} }));
        // Mistral's templates ask for an id of nine characters.
        chat.messages[1]["tool_calls"] =
            json!([{ "id": "123456789", "type": "function", "function": function }]);
        let function =
            json!({ "name": "f", "description": "d", "parameters": { "type": "object", "properties": {} } });
        chat.variables.insert("tools".to_owned(), json!([{ "type": "function", "function": function }]));
        self.render(&chat, &chat.messages, false).and_then(|text| self.check_tools(&chat, &text)).is_ok()
    }

    /// Refuses a conversation whose `text` would be the same without its tools, or without a call of them.
    pub fn check_tools(&self, chat: &Chat, text: &str) -> Result<()> {
        let check = |without: Chat, what: String| match self.render(&without, &without.messages, false) {
            Ok(same) if same == text => Err(Error::input(
                format!("the chat template ignores {what}"),
                "give a template that has tools in `data.chat_template`, or take them out of the data",
            )),
            _ => Ok(()),
        };
        for index in (0..chat.messages.len()).filter(|index| calls_tools(&chat.messages[*index])) {
            let mut without = chat.clone();
            without.messages[index].as_object_mut().and_then(|message| message.shift_remove("tool_calls"));
            check(without, format!("the `tool_calls` of message {}", index + 1))?;
        }
        if chat.tools().is_some() {
            let mut without = chat.clone();
            without.variables.remove("tools");
            check(without, "this row's `tools`".to_owned())?;
        }
        Ok(())
    }
}
