//! The definitions of a chat's tools, to OpenAI's form.

use serde_json::{Map, Value, json};

use super::fields::{unwrapped, wrong_value};
use super::keys::{is_among, is_empty};
use super::padding::{is_padded_schema, remove_nulls};
use crate::error::{Error, Result};

/// Anthropic, Bedrock and Gemini have a tool's `parameters` under these keys.
const SCHEMA_KEYS: [&str; 2] = ["input_schema", "parameters_json_schema"];

/// A chat's tools, which may come from several places in its row.
#[derive(Default)]
pub struct Tools(Vec<Value>);

impl Tools {
    /// Adds the tools at `place`, except those that an earlier place had. ShareGPT's, and OpenAI's older
    /// `functions`, `are_bare`: they lack the wrapping that servers give a template.
    pub fn add(&mut self, place: &str, given: &Value, are_bare: bool) -> Result<()> {
        let mut list = unwrapped(given).into_owned();
        if !given.is_string() && is_padded_schema(given) {
            remove_nulls(&mut list);
        }
        let items = match list {
            Value::Array(items) => items,
            none if is_empty(&none) => Vec::new(),
            one @ Value::Object(_) => vec![one],
            _ => return Err(wrong_value(place, Some(given), "a list")),
        };
        let mut tools = Vec::new();
        for (index, item) in items.iter().enumerate() {
            let place = format!("{place}[{index}]");
            let Value::Object(entries) = unwrapped(item).into_owned() else {
                return Err(wrong_value(&place, Some(item), "the definition of a tool"));
            };
            tools.extend(read_tool(&place, entries, are_bare)?);
        }
        tools.retain(|tool| !self.0.iter().any(|known| function_of(known) == function_of(tool)));
        self.0.extend(tools);
        Ok(())
    }

    /// Returns `None` if there are no tools.
    pub fn into_list(self) -> Option<Value> {
        (!self.0.is_empty()).then(|| self.0.into())
    }
}

fn function_of(tool: &Value) -> &Value {
    tool.get("function").unwrap_or(tool)
}

/// One entry of Gemini's holds many tools, and one of Bedrock's may hold none.
fn read_tool(place: &str, mut tool: Map<String, Value>, is_bare: bool) -> Result<Vec<Value>> {
    tool.shift_remove("cache_control");
    if let Some(function) = tool.get_mut("function") {
        parse_schema(function);
        return Ok(vec![tool.into()]);
    }
    let wrappers = ["function_declarations", "tool_spec", "cache_point"];
    if let Some(key) = tool.keys().find(|key| is_among(key, &wrappers)) {
        if let Some(other) = tool.keys().find(|other| *other != key) {
            let cause = format!("`{place}` has `{other}` beside `{key}`, which would be lost");
            return Err(Error::input(cause, "remove it, or make it an entry of its own"));
        }
        return Ok(match &tool[key] {
            _ if is_among(key, &["cache_point"]) => Vec::new(),
            Value::Array(functions) => functions.iter().cloned().map(wrapped).collect(),
            function => vec![wrapped(function.clone())],
        });
    }
    let has_own_type = tool.get("type").is_some_and(|kind| kind == "function" || kind == "custom");
    let is_of_api = has_own_type || tool.keys().any(|key| is_among(key, &SCHEMA_KEYS));
    if has_own_type {
        tool.shift_remove("type");
    }
    let mut function = Value::from(tool);
    if is_bare || is_of_api {
        return Ok(vec![wrapped(function)]);
    }
    // transformers gives a template such a tool as it is.
    parse_schema(&mut function);
    Ok(vec![function])
}

fn wrapped(mut function: Value) -> Value {
    if let Value::Object(entries) = &mut function
        && !entries.contains_key("parameters")
        && let Some(key) = entries.keys().find(|key| is_among(key, &SCHEMA_KEYS)).cloned()
        && let Some(schema) = entries.shift_remove(&key)
    {
        // Bedrock wraps the schema once more.
        entries.insert("parameters".to_owned(), schema.get("json").unwrap_or(&schema).clone());
    }
    parse_schema(&mut function);
    json!({ "type": "function", "function": function })
}

/// Data sets store a schema as JSON text, so that Arrow leaves it alone.
fn parse_schema(function: &mut Value) {
    if function.is_string() {
        *function = unwrapped(function).into_owned();
    }
    if let Some(schema @ Value::String(_)) = function.get_mut("parameters") {
        *schema = unwrapped(schema).into_owned();
    }
}
