//! Which tasks a row's columns suit, for a row that does not suit its own.

use serde_json::Value;

use super::fields::{as_flag, as_number, unwrapped};
use super::names;
use crate::config::Task;
use crate::data::source::Columns;

/// The likeliest task comes first.
pub fn fitting_tasks(columns: &Columns) -> &'static [Task] {
    let has = |name: &str| columns.contains_key(name);
    let label = names::TAGS.into_iter().chain(["score"]).find_map(|name| columns.get(name)).map(unwrapped);
    let label = label.as_deref();
    let has_texts =
        names::CLASSIFIED_TEXTS.iter().any(|(first, second)| has(first) && second.is_none_or(has));
    let is_asked = names::questions().any(has);
    let is_round =
        |question: &names::Question| has(question.column) && question.answers.iter().copied().any(has);
    let is_answered = names::CHATS.into_iter().any(has)
        || (has(names::PROMPT) && has("completion"))
        || names::QUESTIONS.iter().any(is_round);

    if names::SIDES.into_iter().all(has) {
        &[Task::Dpo, Task::Orpo, Task::Reward]
    } else if names::WORDS.into_iter().any(has) && label.is_some_and(Value::is_array) {
        &[Task::TokenClassify]
    } else if is_answered && label.and_then(as_flag).is_some() {
        &[Task::Kto]
    } else if is_answered {
        &[Task::Sft, Task::Distill, Task::Grpo]
    } else if names::MATCHES.iter().any(|(anchor, positive)| has(anchor) && has(positive)) {
        &[Task::Embed]
    } else if has_texts && let Some(label) = label {
        match as_number(label) {
            _ if label.is_array() => &[Task::MultiLabel],
            Some(number) if number.fract() != 0.0 || has("score") => &[Task::Regress],
            _ => &[Task::Classify],
        }
    } else if is_asked {
        &[Task::Grpo]
    } else if has("text") {
        &[Task::Sft, Task::Distill]
    } else {
        &[]
    }
}

/// The start of a hint that names the tasks which the `columns` suit. It is empty if `task` is one, or none does.
pub fn suggestion(task: Task, columns: &Columns) -> String {
    let fitting = fitting_tasks(columns);
    if fitting.is_empty() || fitting.contains(&task) {
        return String::new();
    }
    format!("for these columns, set `train.task` to {}; or else ", Task::any_of(fitting))
}
