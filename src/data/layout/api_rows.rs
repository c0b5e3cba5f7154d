//! The rows of APIs' tuning files whose columns are ours under other names.

use serde_json::Value;

use super::messages::holds_messages;
use super::names::{CHATS, PROMPT, SIDES};
use crate::data::source::Columns;

const OPENAI_SIDES: [&str; 2] = ["preferred_output", "non_preferred_output"];

/// Gives the columns of Gemini's chats and of OpenAI's pairs their usual names.
pub fn rename_api_columns(columns: &mut Columns) {
    // Other data sets have plain text under this name.
    let is_gemini =
        holds_messages(columns, "contents") && !CHATS.iter().any(|name| columns.contains_key(*name));
    if is_gemini {
        rename(columns, "contents", "messages");
    }
    let is_openai_pair = OPENAI_SIDES.iter().all(|name| columns.contains_key(*name))
        && ![PROMPT, SIDES[0], SIDES[1], "messages", "tools"].iter().any(|name| columns.contains_key(*name));
    if is_openai_pair && let Some(Value::Object(request)) = columns.get("input").cloned() {
        columns.shift_remove("input");
        columns.extend(request);
        rename(columns, "messages", PROMPT);
        rename(columns, OPENAI_SIDES[0], SIDES[0]);
        rename(columns, OPENAI_SIDES[1], SIDES[1]);
    }
}

fn rename(columns: &mut Columns, from: &str, to: &str) {
    if let Some(value) = columns.shift_remove(from) {
        columns.insert(to.to_owned(), value);
    }
}
