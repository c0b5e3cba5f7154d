//! Keeps each result of a tool with its call.

use std::collections::VecDeque;

use serde_json::Value;

use super::abilities::CallIds;
use super::probe::SHORT_ID;
use crate::data::layout::calls_tools;

/// Which of `calls` a `result` names, by its id or else by its name.
fn named_call<'a>(calls: impl Iterator<Item = &'a Value> + Clone, result: &Value) -> Option<usize> {
    let find = |pointer: &str, wanted: &Value| {
        calls.clone().position(|call| !wanted.is_null() && call.pointer(pointer) == Some(wanted))
    };
    find("/id", &result["tool_call_id"]).or_else(|| find("/function/name", &result["name"]))
}

/// Puts the results of a turn's calls in the order of those, for a template in which only that tells them apart.
pub fn sort_results(messages: &mut [Value]) {
    for turn in messages.chunk_by_mut(|_, next| next["role"] == "tool") {
        let [calling, results @ ..] = turn else { continue };
        let Some(calls) = calling["tool_calls"].as_array() else { continue };
        let Some(mut places) =
            results.iter().map(|result| named_call(calls.iter(), result)).collect::<Option<Vec<_>>>()
        else {
            continue;
        };
        places.sort_unstable();
        // Names do not tell two calls of one tool apart.
        if places.is_sorted_by(|a, b| a < b) {
            results.sort_by_key(|result| named_call(calls.iter(), result));
        }
    }
}

/// Gives each call an id that the template takes, and each result the id of its call.
pub fn number_calls(messages: &mut [Value], wanted: CallIds) {
    let is_taken = |id: &str| {
        wanted == CallIds::Any
            || (id.len() == SHORT_ID.len() && id.bytes().all(|c| c.is_ascii_alphanumeric()))
    };
    let mut count = 0;
    let mut follows_call = false;
    // Each call that has no result yet, as it was given, with the id that it has now.
    let mut open: VecDeque<(Value, Value)> = VecDeque::new();
    for message in messages {
        if let Some(Value::Array(calls)) = message.get_mut("tool_calls") {
            // Calls may come in turns of their own, before any result.
            if !follows_call {
                open.clear();
            }
            for call in calls {
                count += 1;
                let given = call.clone();
                if !given["id"].as_str().is_some_and(is_taken) {
                    call["id"] = format!("call{count:05}").into();
                }
                open.push_back((given, call["id"].clone()));
            }
        } else if message["role"] == "tool" {
            let answered = named_call(open.iter().map(|(given, _)| given), message);
            if let Some((_, id)) = open.remove(answered.unwrap_or(0)) {
                message["tool_call_id"] = id;
            }
        }
        follows_call = calls_tools(message);
    }
}
