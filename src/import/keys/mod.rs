//! The other trainer's keys, and what became of each. A key that nothing has read is unknown.
//!
//! A nested key is named by its path, such as `datasets.0.type`.

mod tables;

use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::path::Path;

use serde_json::Value;

pub use self::tables::Reasons;
use super::yaml::{Child, Node};
use crate::error::quoted;

const OFF: &str = "empty, off, or what `peft` does anyway";

struct Entry {
    key: String,
    /// The file and the line.
    place: String,
    value: Value,
    parent: Option<usize>,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Unread,
    /// Its children are read one by one.
    Opened,
    Read,
}

/// A remark on one key.
pub struct Remark {
    pub key: String,
    /// Where the key is, unless the remark is on its default.
    pub place: Option<String>,
    pub text: String,
    position: usize,
}

#[derive(Default)]
pub struct Keys {
    entries: Vec<Entry>,
    positions: HashMap<String, usize>,
    /// The names that were looked for, as candidates for a misspelt one.
    known: BTreeSet<String>,
    pub refusals: Vec<Remark>,
    pub differences: Vec<Remark>,
    pub without_effect: Vec<Remark>,
}

impl Keys {
    /// Adds entries of `file`, with `prefix` before their names.
    pub fn add(&mut self, file: &Path, prefix: &str, children: &[Child]) {
        self.add_under(None, file, prefix, children);
    }

    fn add_under(&mut self, parent: Option<usize>, file: &Path, prefix: &str, children: &[Child]) {
        for child in children {
            let key = format!("{prefix}{}", child.name);
            let position = self.entries.len();
            let place = format!("{}:{}", file.display(), child.line);
            self.positions.insert(key.clone(), position);
            let value = child.node.to_value();
            self.entries.push(Entry { key: key.clone(), place, value, parent, state: State::Unread });
            if let Node::List(children) | Node::Map(children) = &child.node {
                self.add_under(Some(position), file, &format!("{key}."), children);
            }
        }
    }

    fn entry(&self, key: &str) -> Option<&Entry> {
        self.positions.get(key).map(|position| &self.entries[*position])
    }

    /// Whether the file has the key, even with an empty value.
    pub fn has(&self, key: &str) -> bool {
        self.positions.contains_key(key)
    }

    /// The key's value unless it is empty. This does not count as reading it.
    pub fn peek(&self, key: &str) -> Option<&Value> {
        self.entry(key).map(|entry| &entry.value).filter(|value| !value.is_null() && *value != "")
    }

    pub fn place(&self, key: &str) -> Option<String> {
        self.entry(key).map(|entry| entry.place.clone())
    }

    /// The first of several names for one setting that has a value, or else the first.
    pub fn first_given<'a>(&mut self, names: &[&'a str]) -> &'a str {
        let given = names.iter().find(|name| self.peek(name).is_some()).unwrap_or(&names[0]);
        for other in names.iter().filter(|name| *name != given) {
            if self.take(other).is_some() {
                self.no_effect(other, format!("`{given}` wins"));
            }
        }
        given
    }

    fn mark(&mut self, key: &str, state: State) {
        self.known.insert(key.to_owned());
        if let Some(position) = self.positions.get(key) {
            self.entries[*position].state = state;
        }
    }

    fn is_unread(&self, key: &str) -> bool {
        self.entry(key).is_some_and(|entry| entry.state == State::Unread)
    }

    /// Reads a key with all that is under it.
    pub fn take(&mut self, key: &str) -> Option<Value> {
        let value = self.peek(key).cloned();
        if value.is_none() && self.is_unread(key) {
            self.no_effect(key, OFF);
        }
        self.mark(key, State::Read);
        value
    }

    pub fn text(&mut self, key: &str) -> Option<String> {
        match self.take(key)? {
            Value::String(text) => Some(text),
            // A commit such as 1234e56 has lost its spelling.
            Value::Number(number) if number.is_f64() => self.wrong_type(key, "text; put it in quotes"),
            Value::Number(number) => Some(number.to_string()),
            _ => self.wrong_type(key, "text"),
        }
    }

    /// Reads a text for which "" is a value of its own.
    pub fn exact_text(&mut self, key: &str) -> Option<String> {
        if self.entry(key).is_some_and(|entry| entry.value == "") {
            self.mark(key, State::Read);
            return Some(String::new());
        }
        self.text(key)
    }

    pub fn number(&mut self, key: &str) -> Option<f64> {
        number_of(&self.take(key)?).or_else(|| self.wrong_type(key, "a number"))
    }

    pub fn count(&mut self, key: &str) -> Option<i64> {
        let count = self.number(key)?;
        if count < 0.0 || count.fract() != 0.0 {
            return self.wrong_type(key, "a whole number that is not negative");
        }
        Some(count as i64)
    }

    pub fn flag(&mut self, key: &str) -> Option<bool> {
        flag_of(&self.take(key)?).or_else(|| self.wrong_type(key, "true or false"))
    }

    /// Reads a switch that is off by default.
    pub fn is_on(&mut self, key: &str) -> bool {
        let flag = self.flag(key);
        if flag == Some(false) {
            self.no_effect(key, OFF);
        }
        flag == Some(true)
    }

    /// Makes a key that is 0 count as empty.
    pub fn unset_if_zero(&mut self, key: &str) {
        if self.peek(key).and_then(number_of) == Some(0.0) {
            self.entries[self.positions[key]].value = Value::Null;
        }
    }

    /// Reads a list of texts, or one text with commas.
    pub fn names(&mut self, key: &str) -> Vec<String> {
        let names = match self.take(key) {
            None => Some(Vec::new()),
            Some(Value::String(text)) => Some(text.split(',').map(|name| name.trim().to_owned()).collect()),
            Some(list) => serde_json::from_value(list).ok(),
        };
        names.or_else(|| self.wrong_type(key, "a list of names")).unwrap_or_default()
    }

    /// Reads a text that must be the left side of a row of `choices`, and returns the right side.
    pub fn choice<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> Option<T> {
        let given = self.text(key)?;
        let found = choices.iter().find(|(name, _)| *name == given);
        if found.is_none() {
            let names = quoted(choices.iter().map(|(name, _)| name));
            self.refuse(key, format!("is `{given}`, and `peft` has only {names}"));
        }
        found.map(|(_, meaning)| *meaning)
    }

    /// Says that the keys of a map are read one by one. Returns whether there is such a map.
    pub fn open(&mut self, key: &str) -> bool {
        if self.peek(key).is_some_and(Value::is_object) {
            self.mark(key, State::Opened);
            return true;
        }
        if self.take(key).is_some() {
            self.refuse(key, "must hold keys with their values");
        }
        false
    }

    /// Opens a list of maps, and returns their paths.
    pub fn items(&mut self, key: &str) -> Vec<String> {
        let Some(count) = self.peek(key).and_then(Value::as_array).map(Vec::len) else {
            if self.take(key).is_some() {
                self.refuse(key, "must be a list");
            }
            return Vec::new();
        };
        self.mark(key, State::Opened);
        (0..count).map(|index| format!("{key}.{index}")).filter(|item| self.open(item)).collect()
    }

    fn wrong_type<T>(&mut self, key: &str, expected: &str) -> Option<T> {
        self.refuse(key, format!("must be {expected}"));
        None
    }

    fn remark(&self, key: &str, text: impl Display) -> Remark {
        let position = self.positions.get(key).copied().unwrap_or(usize::MAX);
        Remark { key: key.to_owned(), place: self.place(key), text: text.to_string(), position }
    }

    /// `reason` goes on from the key's name, as in "must be a list".
    pub fn refuse(&mut self, key: &str, reason: impl Display) {
        self.mark(key, State::Read);
        if !self.refusals.iter().any(|refusal| refusal.key == key) {
            self.refusals.push(self.remark(key, reason));
        }
    }

    /// Says how training here differs from what the key, or its default, asks for.
    pub fn differs(&mut self, key: &str, difference: impl Display) {
        self.differences.push(self.remark(key, difference));
    }

    /// Lists the key, if the file has it. Its value is never shown, since it may be a secret.
    pub fn no_effect(&mut self, key: &str, reason: impl Display) {
        self.mark(key, State::Read);
        if self.has(key) && !self.without_effect.iter().any(|listed| listed.key == key) {
            self.without_effect.push(self.remark(key, reason));
        }
    }

    /// Puts the remarks in the order of the file.
    pub fn sort(&mut self) {
        for remarks in [&mut self.refusals, &mut self.differences, &mut self.without_effect] {
            remarks.sort_by_key(|remark| remark.position);
        }
    }
}

pub fn number_of(value: &Value) -> Option<f64> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
    number.filter(|number| number.is_finite())
}

pub fn flag_of(value: &Value) -> Option<bool> {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_lowercase);
    match text.as_str() {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}
