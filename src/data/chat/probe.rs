//! Small chats, by which a template's habits are learned.

use serde_json::{Map, Value, json};

use crate::data::jinja::{ChatRenderer, Template};
use crate::data::layout::turn;

/// These are private-use characters, which templates neither strip nor look for.
pub const MARK: &str = "\u{f8f0}\u{f8f1}\u{f8f2}";
pub const OTHER_MARK: &str = "\u{f8f3}\u{f8f4}\u{f8f5}";
/// Mistral's templates ask for ids of nine letters and digits.
pub const SHORT_ID: &str = "123456789";
/// A name stays as it is even where it is written as JSON in ASCII.
pub const CALLED: &str = "zqcalled";
pub const LISTED: &str = "zqlisted";

#[derive(Clone, Copy)]
pub struct Prober<'a> {
    pub template: &'a Template,
    pub specials: &'a Map<String, Value>,
}

impl Prober<'_> {
    /// Returns `None` if the template refuses the chat.
    pub fn render_with(&self, variables: &Value, messages: &[Value], prompting: bool) -> Option<String> {
        let renderer = ChatRenderer::new(self.template, self.specials, variables.as_object()?);
        renderer.render_json(messages, prompting).ok()
    }

    pub fn lacks_feature(&self, variables: &Value, messages: &[Value]) -> bool {
        let renderer = variables.as_object().map(|own| ChatRenderer::new(self.template, self.specials, own));
        renderer.is_some_and(|renderer| renderer.lacks_feature(messages))
    }

    /// A template that is only for tools gets some.
    pub fn render(&self, messages: &[Value], prompting: bool) -> Option<String> {
        self.render_with(&json!({}), messages, prompting)
            .or_else(|| self.render_with(&tools(), messages, prompting))
    }
}

pub fn question() -> Value {
    turn("user", "a")
}

/// The variables of a chat that has one tool.
pub fn tools() -> Value {
    let parameters = json!({ "type": "object", "properties": {} });
    let function = json!({ "name": LISTED, "description": "d", "parameters": parameters });
    json!({ "tools": [{ "type": "function", "function": function }] })
}

/// An assistant's turn with `count` calls.
pub fn calls(count: usize, id: Option<&str>) -> Value {
    let mut call = json!({ "type": "function", "function": { "name": CALLED, "arguments": {} } });
    if let Some(id) = id {
        call["id"] = id.into();
    }
    json!({ "role": "assistant", "content": "", "tool_calls": vec![call; count] })
}

pub fn result(id: Option<&str>) -> Value {
    let mut result = turn("tool", "r");
    if let Some(id) = id {
        result["tool_call_id"] = id.into();
    }
    result
}
