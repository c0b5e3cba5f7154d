//! A conversation, in the form that chat templates take.

use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::Xxh3;

use crate::config::TrainOn;
use crate::data::example::PromptHashes;
use crate::data::jinja::python_json;

pub fn turn(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

pub fn calls_tools(message: &Value) -> bool {
    !message["tool_calls"].is_null()
}

pub fn is_muted(message: &Value) -> bool {
    message["weight"].as_f64() == Some(0.0)
}

fn is_tool_result(message: &Value) -> bool {
    message["role"] == "tool" || message["role"] == "ipython"
}

#[derive(Debug, Clone)]
pub struct Chat {
    pub messages: Vec<Value>,
    /// The turns before this one are a prompt, and never trained as answers.
    pub context_turns: usize,
    /// Whether the first message is a system message from outside the row's own list.
    has_added_system: bool,
    /// The template is also given these: `tools`, and the entries of `chat_template_kwargs`.
    pub variables: Map<String, Value>,
}

impl Chat {
    pub fn new(messages: Vec<Value>) -> Self {
        Self { messages, context_turns: 0, has_added_system: false, variables: Map::new() }
    }

    pub fn system(&self) -> Option<&str> {
        self.messages.first().filter(|first| first["role"] == "system")?["content"].as_str()
    }

    /// A question and `answer`, by which to learn a template's habits.
    pub fn probe(answer: &str) -> Self {
        Self::new(vec![turn("user", "a"), turn("assistant", answer)])
    }

    /// Adds a system turn, unless there is one.
    pub fn add_system(&mut self, content: &str) {
        if self.system().is_none() && !content.is_empty() {
            self.messages.insert(0, turn("system", content));
            self.context_turns += 1;
            self.has_added_system = true;
        }
    }

    /// What an error calls the message at `index`, counting as the row does.
    pub fn name_of(&self, index: usize) -> String {
        match index + 1 - usize::from(self.has_added_system) {
            0 => "the system message of `data.system` or of a column".to_owned(),
            number => format!("message {number}"),
        }
    }

    /// Adds the run's system turn, unless the chat has its own, or a developer's in its place.
    pub fn default_system(&mut self, content: &str) {
        if self.messages.first().is_none_or(|first| first["role"] != "developer") {
            self.add_system(content);
        }
    }

    /// Whether the message at `index` is an assistant's turn that is not part of the prompt.
    pub fn is_answer(&self, index: usize) -> bool {
        index >= self.context_turns && self.messages[index]["role"] == "assistant"
    }

    /// An answer before any user's turn, such as a greeting, has no prompt.
    pub fn prompt_hashes(&self, train_on: TrainOn) -> PromptHashes {
        let mut so_far = Xxh3::new();
        let mut prompts = Vec::new();
        let mut has_question = false;
        for (index, message) in self.messages.iter().enumerate() {
            if has_question && self.is_answer(index) && !is_muted(message) {
                prompts.push(so_far.digest());
            }
            has_question |= message["role"] == "user";
            for part in [message["role"].as_str().unwrap_or_default(), content_of(message).trim()] {
                so_far.update(part.as_bytes());
                so_far.update(&[0]);
            }
        }
        match (prompts.first(), prompts.last()) {
            (Some(&first), Some(&last)) if train_on != TrainOn::Last => PromptHashes { first, last },
            (_, last) => PromptHashes::both(last.copied().unwrap_or(so_far.digest())),
        }
    }

    pub fn tools(&self) -> Option<&Vec<Value>> {
        self.variables.get("tools")?.as_array()
    }

    pub fn uses_tools(&self) -> bool {
        self.tools().is_some()
            || self.messages.iter().any(|message| calls_tools(message) || is_tool_result(message))
    }

    /// Prepares the chat for a template that has no tools.
    ///
    /// The list of tools opens the first message, a call ends its answer, and results become the user's turn.
    pub fn write_tools_as_text(&mut self) {
        let listed = self.tools().map(|tools| tools.iter().map(python_json).collect::<Vec<_>>().join("\n"));
        self.variables.remove("tools");
        let context_turns = self.context_turns;
        let mut follows_result = false;
        for (index, mut message) in std::mem::take(&mut self.messages).into_iter().enumerate() {
            write_calls_as_text(&mut message);
            if !is_tool_result(&message) {
                self.messages.push(message);
                follows_result = false;
                continue;
            }
            let result = tagged("tool_response", content_of(&message));
            if follows_result && let Some(results) = self.messages.last_mut() {
                append_line(results, &result);
                if index < context_turns {
                    self.context_turns -= 1;
                }
            } else {
                self.messages.push(turn("user", &result));
            }
            follows_result = true;
        }
        if let Some(listed) = listed
            && let Some(first) = self.messages.first_mut()
        {
            first["content"] = format!("{}\n\n{}", tagged("tools", &listed), content_of(first)).into();
        }
    }
}

fn write_calls_as_text(message: &mut Value) {
    let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
    let Some(Value::Array(calls)) = calls else { return };
    for call in calls {
        let function = &call["function"];
        let text = python_json(&json!({ "name": function["name"], "arguments": function["arguments"] }));
        append_line(message, &tagged("tool_call", &text));
    }
}

fn content_of(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn append_line(message: &mut Value, line: &str) {
    message["content"] = match content_of(message) {
        "" => line.into(),
        content => format!("{content}\n{line}").into(),
    };
}

fn tagged(tag: &str, text: &str) -> String {
    format!("<{tag}>\n{text}\n</{tag}>")
}

/// The length in bytes of the prefix that two runs of characters share.
pub fn common_len(a: impl Iterator<Item = char>, b: impl Iterator<Item = char>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum()
}

/// The same for the starts of two texts, which may be long.
pub fn common_prefix(a: &str, b: &str) -> usize {
    const CHUNK: usize = 256;
    let chunks = a.as_bytes().chunks_exact(CHUNK).zip(b.as_bytes().chunks_exact(CHUNK));
    let equal = CHUNK * chunks.take_while(|(a, b)| a == b).count();
    let start = a.floor_char_boundary(equal.saturating_sub(1));
    start + common_len(a[start..].chars(), b[start..].chars())
}
