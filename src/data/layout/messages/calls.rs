//! Calls of tools, to OpenAI's form with the arguments parsed.

use serde_json::{Map, Value, json};

use super::reading::Reading;
use crate::data::layout::fields::{unwrapped, wrong_value};
use crate::data::layout::keys::{Entry, Keys, is_empty};
use crate::data::layout::padding::remove_nulls;
use crate::error::{Error, Result};

/// A message has its calls under these keys.
pub const KEYS: [&str; 2] = ["tool_calls", "function_call"];
/// A call and its result share the id under one of these keys.
pub const ID_KEYS: [&str; 3] = ["tool_call_id", "call_id", "tool_use_id"];
pub const NAME_KEYS: [&str; 2] = ["name", "tool_name"];
const ARGUMENT_KEYS: [&str; 4] = ["arguments", "args", "parameters", "input"];
const WANTED: &str = "calls, each with a `name`";

/// Reads a list of calls or a single one, either of which may be JSON text.
pub fn read_calls(given: Entry, mut reading: Reading) -> Result<Vec<Value>> {
    // No table fills in nulls inside a text.
    reading.is_padded &= !given.value.is_string();
    let list = match unwrapped(&given.value).into_owned() {
        Value::Array(list) => list,
        none if is_empty(&none) => Vec::new(),
        one => vec![one],
    };
    let mut calls = Vec::new();
    for (index, call) in list.iter().enumerate() {
        let Value::Object(entries) = unwrapped(call).into_owned() else {
            return Err(wrong_value(&given.place, Some(&given.value), WANTED));
        };
        calls.push(read_call(Keys::new(format!("{}[{index}]", given.place), entries), reading)?);
    }
    Ok(calls)
}

/// Reads a call that has its name and arguments under `function`, or beside its id.
pub fn read_call(mut keys: Keys, reading: Reading) -> Result<Value> {
    // Some templates write a call as JSON, so the order of its keys is in the tokens.
    let mut order = ["id", "type", "function"];
    if keys.position("function").is_some() {
        order.sort_by_key(|key| keys.position(key));
    }
    let mut call = Map::new();
    // The Responses API also gives a call an `id`, which its result does not have.
    if let Some(id) = keys.take(&ID_KEYS)?.or(keys.take(&["id"])?) {
        call.insert("id".to_owned(), id.value);
    }
    keys.take_all(&["type"]);
    call.insert("type".to_owned(), "function".into());
    let function = match keys.take(&["function"])? {
        None => take_function(&mut keys, reading)?,
        Some(wrapped) => {
            let Value::Object(entries) = unwrapped(&wrapped.value).into_owned() else {
                return Err(wrong_value(&wrapped.place, Some(&wrapped.value), "an object with a `name`"));
            };
            let mut inner = Keys::new(wrapped.place, entries);
            let function = take_function(&mut inner, reading)?;
            inner.finish(reading.ignored)?;
            function
        }
    };
    call.insert("function".to_owned(), function);
    keys.finish(reading.ignored)?;
    Ok(order.iter().filter_map(|key| call.shift_remove_entry(*key)).collect::<Map<_, _>>().into())
}

fn take_function(keys: &mut Keys, reading: Reading) -> Result<Value> {
    let has_arguments_first = keys.position("arguments").is_some_and(|at| Some(at) < keys.position("name"));
    let name = keys.take(&NAME_KEYS)?.map(|name| name.value);
    let Some(name @ Value::String(_)) = name else {
        return Err(wrong_value(&format!("{}.name", keys.place), name.as_ref(), "the name of a tool"));
    };
    let arguments = match keys.take(&ARGUMENT_KEYS)? {
        Some(given) => read_arguments(given, reading)?,
        None => json!({}),
    };
    if has_arguments_first {
        return Ok(json!({ "arguments": arguments, "name": name }));
    }
    Ok(json!({ "name": name, "arguments": arguments }))
}

/// OpenAI's arguments are JSON in a string, which a template would quote a second time.
fn read_arguments(Entry { place, mut value }: Entry, reading: Reading) -> Result<Value> {
    let Value::String(text) = &value else {
        if reading.is_padded {
            remove_nulls(&mut value);
        }
        return Ok(value);
    };
    if matches!(text.trim(), "" | "null") {
        return Ok(json!({}));
    }
    // Data sets that were converted twice have quoted the JSON twice.
    let once = serde_json::from_str::<String>(text).ok().filter(|inner| inner.starts_with('{'));
    match unwrapped(&once.map_or(value, Value::String)).into_owned() {
        Value::String(text) if text.trim_start().starts_with('{') => {
            let cause = format!("`{place}` starts like JSON, but is not valid");
            Err(Error::input(cause, "look for a stray quote, or for a call that was cut short"))
        }
        arguments => Ok(arguments),
    }
}

/// Adds the calls of another spelling, except those that repeat the calls so far.
pub fn add_calls(calls: &mut Vec<Value>, mut more: Vec<Value>) {
    more.retain(|new| !calls.iter().any(|known| known["function"] == new["function"]));
    calls.extend(more);
}
