//! Content that comes in parts: text, reasoning, calls and their results.

use serde_json::Value;

use super::calls::{self, ID_KEYS, NAME_KEYS};
use super::reading::Reading;
use super::turn::Turn;
use crate::data::jinja::python_json;
use crate::data::layout::fields::{as_text, check_numbers, unwrapped, wrong_value};
use crate::data::layout::keys::{Entry, Keys, ignoring, is_among, is_empty};
use crate::data::layout::padding::remove_nulls;
use crate::error::{Error, Result};

const TEXT_KEYS: [&str; 4] = ["text", "value", "content", "refusal"];
const REASONING_KEYS: [&str; 7] =
    ["thinking", "reasoning", "reasoning_content", "reasoning_text", "text", "value", "content"];
const RESULT_KEYS: [&str; 4] = ["content", "output", "response", "result"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Text,
    Json,
    Reasoning,
    Call,
    Result,
    /// It tells a server what to cache, and the model nothing.
    CachePoint,
    /// It is known, but has no text to train on.
    Opaque,
}

/// Each kind, with its names as a part's `type`, or as the one key of a part of Gemini's or Bedrock's.
const KINDS: [(Kind, &[&str]); 7] = [
    (Kind::Text, &["text", "input_text", "output_text", "refusal", "summary_text"]),
    (Kind::Json, &["json"]),
    (
        Kind::Reasoning,
        &[
            "thinking",
            "reasoning",
            "reasoning_content",
            "reasoning_text",
            "reasoning.text",
            "reasoning.summary",
        ],
    ),
    (Kind::Call, &["tool_use", "tool_call", "function_call"]),
    (Kind::Result, &["tool_result", "tool_response", "function_response", "function_call_output"]),
    (Kind::CachePoint, &["cache_point"]),
    (
        Kind::Opaque,
        &[
            "image",
            "image_url",
            "input_image",
            "audio",
            "audio_url",
            "input_audio",
            "video",
            "video_url",
            "document",
            "file",
            "input_file",
            "file_data",
            "inline_data",
            "redacted_thinking",
            "reasoning.encrypted",
        ],
    ),
];

pub fn kind_named(name: &str) -> Option<Kind> {
    KINDS.iter().find(|(_, names)| is_among(name, names)).map(|(kind, _)| *kind)
}

pub enum Part {
    Text(String),
    Reasoning(String),
    Call(Value),
    Result(Turn),
}

/// Reads content that is a text, a part, or a list of either.
pub fn read_parts(Entry { place, value }: Entry, reading: Reading) -> Result<Vec<Part>> {
    let items = match value {
        Value::Array(items) => items,
        one @ Value::Object(_) => vec![one],
        other => return Ok(vec![Part::Text(as_text(&place, Some(&other))?)]),
    };
    let mut parts = Vec::new();
    for (index, item) in items.into_iter().enumerate() {
        let place = format!("{place}[{index}]");
        match item {
            Value::Object(entries) => parts.extend(read_part(Keys::new(place, entries), reading)?),
            other => parts.push(Part::Text(as_text(&place, Some(&other))?)),
        }
    }
    Ok(parts)
}

/// Returns `None` for a part that is ignored or says nothing.
pub fn read_part(mut keys: Keys, reading: Reading) -> Result<Option<Part>> {
    let is_thought = keys.take(&["thought"])?.is_some_and(|thought| thought.value == true);
    let name = match keys.take(&["type"])? {
        Some(kind) => as_text(&kind.place, Some(&kind.value))?,
        None => match keys.find_key(|key| kind_named(key).is_some()).or(keys.first_key()) {
            Some(key) => key.to_owned(),
            None => return Ok(None),
        },
    };
    let kind = match kind_named(&name) {
        Some(Kind::Text) if is_thought => Some(Kind::Reasoning),
        kind => kind,
    };
    // A column named `text` may be ignored, and that says nothing of the messages' text.
    let spelling = if is_thought { "thought" } else { &name };
    if kind != Some(Kind::Text) && reading.ignored.has(spelling) {
        return Ok(None);
    }
    let part = match kind {
        Some(Kind::Text) => {
            let text = keys.take(&TEXT_KEYS)?.map(|text| text.value);
            Part::Text(as_text(&format!("{}.text", keys.place), text.as_ref())?)
        }
        Some(Kind::Json) => {
            let data = keys.take(&["json", "value"])?.map(|data| data.value).unwrap_or_default();
            check_numbers(&data).map_err(|error| error.at(&keys.place))?;
            Part::Text(python_json(&data))
        }
        Some(Kind::Reasoning) => return read_reasoning(payload(keys, &name, reading)?, reading).map(Some),
        Some(Kind::Call) if keys.get(&["value"]).is_some() => {
            let Some(Entry { place, value }) = keys.take(&["value"])? else { return Ok(None) };
            let Value::Object(call) = unwrapped(&value).into_owned() else {
                return Err(wrong_value(&place, Some(&value), "a call in JSON"));
            };
            Part::Call(calls::read_call(Keys::new(place, call), reading)?)
        }
        Some(Kind::Call) => {
            return calls::read_call(payload(keys, &name, reading)?, reading)
                .map(|call| Some(Part::Call(call)));
        }
        Some(Kind::Result) => return read_result(payload(keys, &name, reading)?, reading).map(Some),
        Some(Kind::CachePoint) => return Ok(None),
        Some(Kind::Opaque) => return Err(untrainable(&keys.place, &name, "which has no text to train on")),
        None => return Err(untrainable(&keys.place, &name, "which is not known")),
    };
    keys.finish(reading.ignored)?;
    Ok(Some(part))
}

fn untrainable(place: &str, name: &str, reason: &str) -> Error {
    let hint = format!("remove the row; or, to train without such parts, {}", ignoring(name));
    Error::input(format!("`{place}` is a part of the kind `{name}`, {reason}"), hint)
}

/// What a part holds: its own entries, or those of the object under its kind's `name`.
fn payload(mut keys: Keys, name: &str, reading: Reading) -> Result<Keys> {
    if !keys.get(&[name]).is_some_and(Value::is_object) {
        return Ok(keys);
    }
    let Some(Entry { place, value: Value::Object(entries) }) = keys.take(&[name])? else { return Ok(keys) };
    keys.finish(reading.ignored)?;
    Ok(Keys::new(place, entries))
}

fn read_reasoning(mut keys: Keys, reading: Reading) -> Result<Part> {
    keys.take_all(&["format"]);
    let is_encrypted = keys.get(&["encrypted_content"]).is_some_and(|content| !is_empty(content));
    let summary = keys.take(&["summary"])?;
    let whole = keys.take(&REASONING_KEYS)?;
    // A summary only repeats the reasoning, where that is there too.
    let text = match (whole.filter(|whole| !is_empty(&whole.value)), summary) {
        (Some(whole), _) => reasoning_of(whole, reading)?,
        (None, Some(summary)) => texts_of(summary, true, reading)?.join("\n\n"),
        (None, None) => String::new(),
    };
    if text.is_empty() && is_encrypted && !reading.ignored.has("encrypted_content") {
        return Err(untrainable(&keys.place, "encrypted_content", "which has no text to train on"));
    }
    keys.finish(reading.ignored)?;
    Ok(Part::Reasoning(text))
}

fn read_result(mut keys: Keys, reading: Reading) -> Result<Part> {
    let mut result = Turn::new("tool");
    if let Some(content) = keys.take(&RESULT_KEYS)? {
        let is_in_parts = content.key() == "content" && content.value.is_array();
        result.content =
            if is_in_parts { text_of(content, reading)? } else { result_text(content, reading)? };
    }
    // Gemini has the call's id as `id`. In the Responses API, that is the item's own.
    if let Some(id) = keys.take(&ID_KEYS)?.or(keys.take(&["id"])?) {
        result.others.insert("tool_call_id".to_owned(), id.value);
    }
    if let Some(name) = keys.take(&NAME_KEYS)? {
        result.others.insert("name".to_owned(), name.value);
    }
    result.others.extend(keys.rest());
    Ok(Part::Result(result))
}

/// A tool's result as text. Data that is not in typed parts is written as JSON.
pub fn result_text(content: Entry, reading: Reading) -> Result<String> {
    let is_part = |item: &Value| item["type"].as_str().and_then(kind_named).is_some();
    // A tool that lists files gives them such a type too.
    let is_file = |item: &Value| item["type"] == "file" || item["type"] == "document";
    match &content.value {
        Value::Array(items) if items.iter().all(is_part) && !items.iter().all(is_file) => {
            text_of(content, reading)
        }
        data @ (Value::Array(_) | Value::Object(_)) => {
            check_numbers(data).map_err(|error| error.at(&content.place))?;
            let mut data = data.clone();
            if reading.is_padded {
                remove_nulls(&mut data);
            }
            Ok(python_json(&data))
        }
        other => as_text(&content.place, Some(other)),
    }
}

/// Joins content whose parts are all text.
pub fn text_of(content: Entry, reading: Reading) -> Result<String> {
    Ok(texts_of(content, false, reading)?.concat())
}

/// Joins reasoning, whose parts may be marked as reasoning or as text.
pub fn reasoning_of(content: Entry, reading: Reading) -> Result<String> {
    if content.value.is_boolean() || content.value.is_number() {
        return Err(wrong_value(&content.place, Some(&content.value), "the text of the reasoning")
            .with_hint(format!("remove it, or {}", ignoring(content.key()))));
    }
    Ok(texts_of(content, true, reading)?.concat())
}

fn texts_of(content: Entry, is_reasoning: bool, reading: Reading) -> Result<Vec<String>> {
    let place = content.place.clone();
    let text = |part| match part {
        Part::Text(text) => Ok(text),
        Part::Reasoning(text) if is_reasoning => Ok(text),
        _ => Err(Error::input(format!("`{place}` has a part that is not text"), "fix or remove the row")),
    };
    read_parts(content, reading)?.into_iter().map(text).collect()
}
