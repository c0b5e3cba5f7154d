//! A row's list of messages, in OpenAI's form or ShareGPT's, to the form that chat templates take.

use serde_json::{Map, Value, json};

use super::chat::turn;
use super::fields::{as_text, present, text, unwrapped, wrong_value};
use super::names::normalized;
use crate::data::source::Columns;
use crate::error::{Error, Result, quoted};

/// Under a template that numbers its turns, the work grows with the square of this.
const MAX_MESSAGES: usize = 1000;
const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];
const CALL: &str = "function_call";
const OTHER_ROLES: [(&str, &[&str]); 3] = [
    ("user", &["human"]),
    ("assistant", &["gpt", "chatgpt", "model", "bot", "ai", CALL]),
    ("tool", &["observation", "function", "function_response"]),
];
const FIELDS: [(&str, &str); 5] =
    [("role", "role"), ("from", "role"), ("content", "content"), ("value", "content"), ("weight", "weight")];

/// Whether the column `name` has messages, where it could also have text. A table's cell has them as text.
pub fn holds_messages(columns: &Columns, name: &str) -> bool {
    let Some(given) = columns.get(name) else { return false };
    if !given.is_string() {
        return given.is_object() || given.as_array().is_some_and(|list| list.iter().all(Value::is_object));
    }
    let is_message = |one: &Value| message("", one.as_object().cloned().unwrap_or_default()).is_ok();
    match &*unwrapped(given) {
        Value::String(text) => starts_like_messages(text),
        Value::Array(list) => list.first().is_some_and(is_message),
        one => is_message(one),
    }
}

fn starts_like_messages(text: &str) -> bool {
    let start: String = text.chars().filter(|c| !c.is_whitespace() && !"'\"".contains(*c)).take(10).collect();
    ["[{role:", "[{content:", "[{from:"].iter().any(|opening| start.starts_with(opening))
}

/// The turns of an answer in the column `name`, which holds them or their text.
pub fn answer_turns(columns: &Columns, name: &str) -> Result<Vec<Value>> {
    if holds_answer(columns, name) {
        return messages(columns, name);
    }
    Ok(vec![turn("assistant", &text(columns, name)?)])
}

/// An answer's text may be a whole dialogue in JSON, which the model is to write. Its own turns start with its role.
pub fn holds_answer(columns: &Columns, name: &str) -> bool {
    let is_dialogue = || {
        columns[name].is_string()
            && messages(columns, name).is_ok_and(|turns| turns[0]["role"] != "assistant")
    };
    holds_messages(columns, name) && !is_dialogue()
}

/// Reads the column `name`, which holds a list of messages or a single one.
pub fn messages(columns: &Columns, name: &str) -> Result<Vec<Value>> {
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
    if list.len() > MAX_MESSAGES {
        let cause = format!("`{name}` has {} messages; the limit is {MAX_MESSAGES}", list.len());
        return Err(Error::input(cause, "split the conversation"));
    }
    let fields =
        list.into_iter().filter_map(|one| if let Value::Object(fields) = one { Some(fields) } else { None });
    fields.enumerate().map(|(index, fields)| message(&format!("{name}[{index}]"), fields)).collect()
}

fn message(name: &str, given: Map<String, Value>) -> Result<Value> {
    // Templates ask whether a field is there, and tables fill in those that are not.
    let given = given
        .into_iter()
        .filter(|(key, value)| !value.is_null() && (key != "tool_calls" || *value != json!([])));
    let ours = |key: String| {
        FIELDS.iter().find(|(theirs, _)| *theirs == normalized(&key)).map_or(key, |found| found.1.into())
    };
    let mut fields: Map<_, _> = given.map(|(key, value)| (ours(key), value)).collect();
    let field = |field: &str| format!("{name}.{field}");

    let said = fields.get("role").and_then(Value::as_str).map(normalized).unwrap_or_default();
    let role =
        OTHER_ROLES.iter().find(|(_, others)| others.contains(&&*said)).map_or(&*said, |found| found.0);
    if !ROLES.contains(&role) {
        return Err(wrong_value(&field("role"), fields.get("role"), &format!("one of {}", quoted(ROLES))));
    }
    fields["role"] = role.into();
    if fields.get("weight").is_some_and(|weight| !matches!(weight.as_f64(), Some(0.0 | 1.0))) {
        return Err(wrong_value(&field("weight"), fields.get("weight"), "0 or 1"));
    }
    let calls_key = if said == CALL { "content" } else { CALL };
    if let Some(calls) = fields.shift_remove("tool_calls").or_else(|| fields.shift_remove(calls_key)) {
        fields.insert("tool_calls".to_owned(), tool_calls(&field("tool_calls"), &calls)?);
    }
    let content = match fields.get("content") {
        None if fields.contains_key("tool_calls") => String::new(),
        Some(Value::Array(parts)) => joined(&field("content"), parts)?,
        content => as_text(&field("content"), content)?,
    };
    fields.insert("content".to_owned(), content.into());
    Ok(fields.into())
}

/// OpenAI's arguments are JSON in a string, which a template would quote a second time.
fn tool_calls(name: &str, given: &Value) -> Result<Value> {
    let calls = match unwrapped(given).into_owned() {
        Value::Array(calls) => calls,
        one => vec![one],
    };
    let call = |call: Value| {
        let mut call = as_function(call);
        let function = call.get_mut("function").filter(|function| function["name"].is_string());
        let function = function.ok_or_else(|| wrong_value(name, Some(given), "calls, each with a `name`"))?;
        let arguments = unwrapped(&function["arguments"]).into_owned();
        function["arguments"] = if arguments.is_null() { json!({}) } else { arguments };
        Ok(call)
    };
    calls.into_iter().map(call).collect()
}

fn as_function(given: Value) -> Value {
    if given.get("function").is_some() { given } else { json!({ "type": "function", "function": given }) }
}

/// Returns null if the row has no tools. ShareGPT's, and OpenAI's older `functions`, lack the wrapping that servers give a template.
pub fn tools(columns: &Columns, are_bare: bool) -> Result<Value> {
    let Some(name) = ["tools", "functions"].into_iter().find(|name| present(columns, name).is_some()) else {
        return Ok(Value::Null);
    };
    match unwrapped(&columns[name]).into_owned() {
        Value::Array(tools) if tools.is_empty() => Ok(Value::Null),
        Value::Array(tools) if are_bare || name == "functions" => {
            Ok(tools.into_iter().map(as_function).collect())
        }
        tools @ Value::Array(_) => Ok(tools),
        _ => Err(wrong_value(name, columns.get(name), "a list")),
    }
}

/// Joins content that comes in parts, as OpenAI's interface allows.
fn joined(name: &str, parts: &[Value]) -> Result<String> {
    let text = |(index, part): (usize, &Value)| match part.get("type") {
        Some(kind) if kind == "text" => as_text(&format!("{name}[{index}].text"), part.get("text")),
        kind => Err(wrong_value(&format!("{name}[{index}].type"), kind, "\"text\"")),
    };
    parts.iter().enumerate().map(text).collect()
}
