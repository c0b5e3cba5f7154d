//! The names of those who speak in a chat.

use crate::data::layout::keys::{is_among, is_same_name};

pub const KEYS: [&str; 2] = ["role", "from"];
/// These name the role only in a message that has none of [`KEYS`].
pub const RARE_KEYS: [&str; 3] = ["speaker", "author", "type"];
pub const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];

/// ShareGPT's role for a whole turn whose text is its calls.
pub const CALLING_TURN: &str = "function_call";
/// ms-swift's roles for a call that belongs to the assistant's turn before it.
pub const CALL: [&str; 2] = ["tool_call", "tool_calls"];
/// These roles hold the reasoning of the assistant's turn after them.
pub const REASONING: [&str; 2] = ["reasoning", "thinking"];

const OTHER_NAMES: [(&str, &[&str]); 5] = [
    ("user", &["human", "prompter"]),
    ("assistant", &["gpt", "chatgpt", "model", "bot", "chatbot", "ai", CALLING_TURN]),
    ("assistant", &CALL),
    ("assistant", &REASONING),
    (
        "tool",
        &[
            "observation",
            "observations",
            "environment",
            "function",
            "function_response",
            "tool_response",
            "tool_result",
        ],
    ),
];

/// Which of [`ROLES`] a name stands for.
pub fn role_named(name: &str) -> Option<&'static str> {
    let other = || OTHER_NAMES.iter().find(|(_, names)| is_among(name, names)).map(|(role, _)| *role);
    ROLES.into_iter().find(|role| is_same_name(role, name)).or_else(other)
}

pub fn is_tool(role: &str) -> bool {
    role == "tool" || role == "ipython"
}
