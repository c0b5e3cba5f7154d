//! Accounts for the keys that are still unread: by a trainer's tables, or as unknown.

use serde_json::Value;

use super::{Entry, Keys, OFF, State, flag_of, number_of};
use crate::error::closest;

/// Each row is a reason, and the names that it holds for, with spaces between. A `*` ends a prefix.
///
/// Among unsupported keys, `name=value` gives the value that changes nothing, where that is not false or 0.
pub type Reasons = &'static [(&'static str, &'static str)];

impl Keys {
    /// The unread keys under `prefix` that a name of a table stands for.
    fn unread_matches(&mut self, prefix: &str, name: &str) -> Vec<String> {
        let key = format!("{prefix}{name}");
        let Some(start) = key.strip_suffix('*') else {
            self.known.insert(key.clone());
            return if self.is_unread(&key) { vec![key] } else { Vec::new() };
        };
        self.unread().map(|entry| entry.key.clone()).filter(|key| key.starts_with(start)).collect()
    }

    fn unread(&self) -> impl Iterator<Item = &Entry> {
        let is_open = |parent: usize| self.entries[parent].state == State::Opened;
        self.entries
            .iter()
            .filter(move |entry| entry.state == State::Unread && entry.parent.is_none_or(is_open))
    }

    pub fn list_without_effect(&mut self, prefix: &str, table: Reasons) {
        for (reason, names) in table {
            for name in names.split_whitespace() {
                for key in self.unread_matches(prefix, name) {
                    self.no_effect(&key, reason);
                }
            }
        }
    }

    /// Refuses the keys of `table`, except those whose value changes nothing.
    pub fn refuse_unsupported(&mut self, prefix: &str, table: Reasons) {
        for (key, reason) in self.take_active(prefix, table) {
            self.refuse(&key, reason);
        }
    }

    /// States a difference for the keys of `table`, except for those whose value changes nothing.
    pub fn list_differences(&mut self, prefix: &str, table: Reasons) {
        for (key, difference) in self.take_active(prefix, table) {
            self.differs(&key, difference);
        }
    }

    fn take_active(&mut self, prefix: &str, table: Reasons) -> Vec<(String, &'static str)> {
        let mut active = Vec::new();
        for (reason, names) in table {
            for name in names.split_whitespace() {
                let (name, neutral) = name.split_once('=').unwrap_or((name, "false"));
                for key in self.unread_matches(prefix, name) {
                    match self.take(&key) {
                        Some(value) if !is_neutral(&value, neutral) => active.push((key, *reason)),
                        _ => self.no_effect(&key, OFF),
                    }
                }
            }
        }
        active
    }

    pub fn refuse_unknown(&mut self, trainer: &str) {
        let mut unknown = Vec::new();
        for entry in self.unread() {
            let mut reason = format!("is not a key of {trainer} that `peft import` knows");
            let (parent, name) = split_path(&entry.key);
            let siblings = self.known.iter().map(|key| split_path(key)).filter(|(other, _)| *other == parent);
            // A long file of other keys is no config, and guessing at each would be slow.
            if unknown.len() < 100
                && let Some(meant) = closest(name, siblings.map(|(_, name)| name))
            {
                reason += &format!("; did you mean `{meant}`?");
            }
            unknown.push(self.remark(&entry.key, reason));
        }
        self.refusals.extend(unknown);
    }
}

fn split_path(key: &str) -> (&str, &str) {
    key.rsplit_once('.').unwrap_or(("", key))
}

fn is_neutral(value: &Value, neutral: &str) -> bool {
    match value {
        Value::Array(items) => items.iter().all(|item| item == neutral),
        Value::Object(entries) => entries.is_empty(),
        _ if neutral == "false" => flag_of(value) == Some(false) || number_of(value) == Some(0.0),
        _ if neutral == "true" => flag_of(value) == Some(true),
        _ => value == neutral || number_of(value).is_some_and(|number| neutral.parse() == Ok(number)),
    }
}
