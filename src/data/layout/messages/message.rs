//! One message of a row to its turns. There are several where it holds the results of tools.

use serde_json::{Map, Value, json};

use super::calls::{self, ID_KEYS, NAME_KEYS, add_calls, read_calls};
use super::marks::take_marks;
use super::parts::{self, Kind, Part};
use super::reading::Reading;
use super::roles::{self, ROLES, is_tool, role_named};
use super::turn::{Extent, Turn};
use crate::data::layout::fields::wrong_value;
use crate::data::layout::keys::{Entry, Keys, disagreement, is_among, is_empty, is_same_name};
use crate::error::{Error, Result, quoted};

/// The key under which a message has its reasoning once it is read.
pub const REASONING: &str = "reasoning_content";
const REASONING_KEYS: [&str; 11] = [
    REASONING,
    "reasoning",
    "reasoning_text",
    "reasoning_details",
    "thinking",
    "thinking_content",
    "thinking_blocks",
    "think",
    "thought",
    "thoughts",
    "chain_of_thought",
];
const CONTENT_KEYS: [&str; 4] = ["content", "value", "parts", "refusal"];
/// These hold the content only in a message that has none of [`CONTENT_KEYS`].
const RARE_CONTENT_KEYS: [&str; 2] = ["text", "message"];
/// The harmony format puts this before the name of a user's tool.
const NAMESPACE: &str = "functions.";

pub fn read_message(place: &str, entries: Map<String, Value>, reading: Reading) -> Result<Vec<Turn>> {
    let mut keys = Keys::new(place.to_owned(), entries);
    if let Some(kind) = kind_of_item(&keys) {
        return read_item(keys, kind, reading);
    }
    keys.remove_ignored(reading.ignored);
    let (role, role_name) = take_role(&mut keys)?;
    let is_trained = take_marks(&mut keys, role, reading)?;

    let mut own = Turn::new(role);
    for given in keys.take_all(&calls::KEYS) {
        add_calls(&mut own.calls, read_calls(given, reading)?);
    }
    let reasoning = take_reasoning(&mut keys, reading)?;
    let mut turns = match take_content(&mut keys)? {
        // A tool may return nothing.
        None if own.calls.is_empty() && reasoning.is_none() && role != "tool" => {
            return Err(wrong_value(&format!("{place}.content"), None, "text"));
        }
        None => vec![own],
        Some(content) => read_content(own, &role_name, content, reading)?,
    };
    let Some(last) = turns.last_mut() else { return Ok(turns) };
    if let Some((reasoning_place, text)) = reasoning {
        if !last.reasoning.is_empty() && last.reasoning.trim() != text.trim() {
            return Err(disagreement(&format!("{place}.content"), &reasoning_place));
        }
        last.reasoning = text;
    }
    take_names(&mut keys, last)?;
    take_channel(&mut keys, last, reading)?;
    last.others.extend(keys.rest());
    for turn in &mut turns {
        turn.is_trained = is_trained;
        check_speaker(turn, place)?;
    }
    Ok(turns)
}

/// The Responses API lists reasoning, calls and results among the messages, as items that have no role.
fn kind_of_item(keys: &Keys) -> Option<Kind> {
    if keys.get(&roles::KEYS).is_some() {
        return None;
    }
    let kind = parts::kind_named(keys.get(&["type"])?.as_str()?)?;
    matches!(kind, Kind::Reasoning | Kind::Call | Kind::Result).then_some(kind)
}

fn read_item(mut keys: Keys, kind: Kind, reading: Reading) -> Result<Vec<Turn>> {
    let mut own = Turn::new(if kind == Kind::Result { "tool" } else { "assistant" });
    own.extent = if kind == Kind::Call { Extent::Calls } else { Extent::Reasoning };
    let is_trained = take_marks(&mut keys, own.role, reading)?;
    let Some(part) = parts::read_part(keys, reading)? else { return Ok(Vec::new()) };
    let mut turns = distribute(own, vec![part]);
    for turn in &mut turns {
        turn.is_trained = is_trained;
    }
    Ok(turns)
}

/// The message's role, and its own name for that.
fn take_role(keys: &mut Keys) -> Result<(&'static str, String)> {
    let mut given = keys.take_all(&roles::KEYS);
    if given.is_empty()
        && let Some(key) = roles::RARE_KEYS.into_iter().find(|key| keys.get(&[key]).is_some())
    {
        given = keys.take_all(&[key]);
    }
    let wanted = || format!("one of {}", quoted(ROLES));
    let role_of = |entry: &Entry| {
        let role = entry.value.as_str().and_then(role_named);
        role.ok_or_else(|| wrong_value(&entry.place, Some(&entry.value), &wanted()))
    };
    let Some(first) = given.first() else {
        // Gemini lets the user's turn go without a role.
        if keys.get(&["parts"]).is_some() {
            return Ok(("user", String::new()));
        }
        return Err(wrong_value(&format!("{}.role", keys.place), None, &wanted()));
    };
    let role = role_of(first)?;
    if let Some(other) = given[1..].iter().find(|other| role_of(other).ok() != Some(role)) {
        return Err(disagreement(&first.place, &other.place));
    }
    Ok((role, first.value.as_str().unwrap_or_default().to_owned()))
}

fn take_content(keys: &mut Keys) -> Result<Option<Entry>> {
    match keys.take(&CONTENT_KEYS)? {
        None => keys.take(&RARE_CONTENT_KEYS),
        found => Ok(found),
    }
}

/// The place and the text of the reasoning that has a key of its own. Gateways repeat it under several.
fn take_reasoning(keys: &mut Keys, reading: Reading) -> Result<Option<(String, String)>> {
    let mut found: Option<(String, String)> = None;
    for given in keys.take_all(&REASONING_KEYS) {
        let place = given.place.clone();
        let text = parts::reasoning_of(given, reading)?;
        match &found {
            _ if text.is_empty() => {}
            None => found = Some((place, text)),
            Some((first_place, first)) if first.trim() != text.trim() => {
                return Err(disagreement(first_place, &place));
            }
            Some(_) => {}
        }
    }
    Ok(found)
}

/// Adds `content` to the message's `own` turn, as its role has it read.
fn read_content(mut own: Turn, role_name: &str, mut content: Entry, reading: Reading) -> Result<Vec<Turn>> {
    let is_call = is_among(role_name, &roles::CALL);
    if is_call {
        own.extent = Extent::Calls;
    }
    if (is_call || is_same_name(role_name, roles::CALLING_TURN)) && own.calls.is_empty() {
        // LLaMA-Factory lets the reasoning stand before the calls.
        if let Some(text) = content.value.as_str().and_then(|text| text.trim_start().strip_prefix("<think>"))
            && let Some((reasoning, calls)) = text.split_once("</think>")
        {
            own.reasoning = reasoning.trim().to_owned();
            content.value = calls.into();
        }
        own.calls = read_calls(content, reading)?;
    } else if is_among(role_name, &roles::REASONING) {
        own.extent = Extent::Reasoning;
        own.reasoning = parts::reasoning_of(content, reading)?;
    } else if is_tool(own.role) && content.key() != "parts" && !has_results(&content.value) {
        own.content = parts::result_text(content, reading)?;
    } else {
        return Ok(distribute(own, parts::read_parts(content, reading)?));
    }
    Ok(vec![own])
}

fn has_results(content: &Value) -> bool {
    let is_result = |part: &Value| part["type"].as_str().and_then(parts::kind_named) == Some(Kind::Result);
    content.as_array().is_some_and(|parts| parts.iter().any(is_result))
}

/// Puts `parts` into the message's `own` turn. Each result is a turn by itself, and what follows it another.
fn distribute(mut own: Turn, parts: Vec<Part>) -> Vec<Turn> {
    let role = own.role;
    let mut turns = Vec::new();
    let mut calls = Vec::new();
    for part in parts {
        match part {
            Part::Text(text) => own.content.push_str(&text),
            Part::Reasoning(text) => own.reasoning.push_str(&text),
            Part::Call(call) => calls.push(call),
            Part::Result(result) => {
                add_calls(&mut own.calls, std::mem::take(&mut calls));
                if !own.says_nothing() {
                    turns.push(std::mem::replace(&mut own, Turn::new(role)));
                }
                turns.push(result);
            }
        }
    }
    add_calls(&mut own.calls, calls);
    if turns.is_empty() || !own.says_nothing() {
        turns.push(own);
    }
    turns
}

fn take_names(keys: &mut Keys, turn: &mut Turn) -> Result<()> {
    for names in [&ID_KEYS[..], &NAME_KEYS] {
        if let Some(given) = keys.take(names)?.filter(|given| !is_empty(&given.value)) {
            let before = turn.others.insert(names[0].to_owned(), given.value.clone());
            if before.is_some_and(|before| before != given.value) {
                return Err(disagreement(&format!("{}.content", keys.place), &given.place));
            }
        }
    }
    if is_tool(turn.role) {
        // torchtune says of every result that it does not end a turn.
        keys.take_all(&["eot"]);
    }
    Ok(())
}

/// In the harmony format, a message's channel and recipient say what its text is.
fn take_channel(keys: &mut Keys, turn: &mut Turn, reading: Reading) -> Result<()> {
    let channel = keys.get(&["channel"]).and_then(Value::as_str).unwrap_or_default().to_owned();
    if !["analysis", "commentary", "final"].contains(&channel.as_str()) {
        return Ok(());
    }
    keys.take_all(&["channel", "content_type"]);
    let recipient = keys.take(&["recipient"])?.and_then(|given| given.value.as_str().map(str::to_owned));
    let without_namespace = |name: &str| name.strip_prefix(NAMESPACE).unwrap_or(name).to_owned();
    if turn.role != "assistant" {
        if let Some(Value::String(name)) = turn.others.get_mut("name") {
            *name = without_namespace(name);
        }
    } else if let Some(tool) = recipient.filter(|name| !["", "all", "user"].contains(&name.as_str())) {
        let call =
            json!({ "name": without_namespace(&tool), "arguments": std::mem::take(&mut turn.content) });
        let given = Entry { place: format!("{}.content", keys.place), value: call };
        add_calls(&mut turn.calls, read_calls(given, reading)?);
        turn.extent = Extent::Calls;
    } else if channel == "analysis" {
        turn.reasoning.push_str(&std::mem::take(&mut turn.content));
        turn.extent = Extent::Reasoning;
    }
    Ok(())
}

fn check_speaker(turn: &Turn, place: &str) -> Result<()> {
    let what = match turn.role {
        "assistant" => return Ok(()),
        _ if !turn.calls.is_empty() => "calls a tool",
        _ if !turn.reasoning.is_empty() => "has reasoning",
        _ => return Ok(()),
    };
    let cause = format!("`{place}` {what}, but its role is `{}`", turn.role);
    Err(Error::input(cause, "move that to a turn of the assistant"))
}
