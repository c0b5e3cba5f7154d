//! The spellings of a chat that `peft` reads unasked, where other trainers must be told of them.

use super::keys::Keys;
use crate::data::pair_prompts;
use crate::error::quoted;

pub const ROLE_KEYS: &str = "role from speaker author";
pub const CONTENT_KEYS: &str = "content value text message";

/// A message with one of these keys is trained only if that is true.
pub const TRAINING_MARKS: &str = "train training trainable weight loss";
pub const SYSTEM_COLUMNS: [&str; 2] = ["system", "system_prompt"];

pub const SYSTEM: &str = "system developer";
pub const USER: &str = "user human prompter";
pub const ASSISTANT: &str = "assistant gpt chatgpt model bot chatbot ai";
pub const TOOL: &str = "tool observation function function_response tool_response tool_result";
pub const ROLES: [(&str, &str); 4] =
    [("system", SYSTEM), ("user", USER), ("assistant", ASSISTANT), ("tool", TOOL)];

/// Refuses `key` unless each of its names is a word of `known`.
pub fn expect(keys: &mut Keys, key: &str, known: &str) {
    let names = keys.names(key);
    match names.iter().find(|name| !known.split(' ').any(|word| word == *name)) {
        Some(name) => {
            let known = quoted(known.split(' '));
            keys.refuse(key, format!("is `{name}`, and `peft` reads {known}; rename it in the data"));
        }
        None => keys.no_effect(key, "`peft` reads this spelling unasked"),
    }
}

/// Refuses the keys `PREFIXmessages`, `PREFIXchosen` and `PREFIXrejected` unless they name columns that are read.
pub fn expect_pair_columns(keys: &mut Keys, prefix: &str) {
    // A text in `prompt` is not put through the chat template.
    let chat_prompts = Vec::from_iter(pair_prompts().filter(|column| *column != "prompt")).join(" ");
    for (name, known) in [("messages", chat_prompts.as_str()), ("chosen", "chosen"), ("rejected", "rejected")]
    {
        expect(keys, &format!("{prefix}{name}"), known);
    }
}

/// The columns that `peft` would take for a pair's prompt before those that the config has `named`.
pub fn rival_prompts(named: &[String]) -> Vec<&'static str> {
    let mut columns = Vec::from_iter(pair_prompts());
    let is_named = |column: &&str| named.iter().any(|name| name == column);
    columns.truncate(columns.iter().rposition(is_named).unwrap_or(0));
    columns.retain(|column| !is_named(column));
    columns
}
