//! The spellings of a chat that `peft` reads unasked, where other trainers must be told of them.

use super::keys::Keys;
use crate::error::quoted;

pub const ROLE_KEYS: &str = "role from speaker author";
pub const CONTENT_KEYS: &str = "content value text message";
pub const PAIR_PROMPTS: &str = "messages conversations conversation instruction question input";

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
