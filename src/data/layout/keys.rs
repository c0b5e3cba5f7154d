//! The entries of a message, a part or a call, which are taken one by one so that none is overlooked.

use serde_json::{Map, Value};

use crate::error::{Error, Result};

/// APIs write these about a message or a part, and they are never shown to a model.
const BOOKKEEPING: [&str; 19] = [
    "id",
    "index",
    "model",
    "created",
    "created_at",
    "timestamp",
    "usage",
    "logprobs",
    "finish_reason",
    "stop_reason",
    "stop_sequence",
    "phase",
    "cache_control",
    "prompt_cache_breakpoint",
    "signature",
    "thought_signature",
    "thinking_signature",
    "encrypted_content",
    "extra_content",
];

/// Whether two names are alike but for letter case and separators, as `tool_use`, `tool-use` and `toolUse` are.
pub fn is_same_name(a: &str, b: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        let is_letter = |c: &char| !c.is_whitespace() && !matches!(c, '_' | '-' | '\u{feff}');
        name.chars().filter(is_letter).map(|c| c.to_ascii_lowercase())
    }
    letters(a).eq(letters(b))
}

pub fn is_among(name: &str, names: &[&str]) -> bool {
    names.iter().any(|other| is_same_name(name, other))
}

/// Tables and SDKs write such values for what is not there.
pub fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

/// Whether an entry says nothing that a model could learn or be told.
fn is_bookkeeping(key: &str, value: &Value) -> bool {
    let is_usual = match key {
        "type" => value == "message",
        "status" => value == "completed" || value == "success",
        "caller" => value["type"] == "direct",
        "eot" | "closed" => value == true,
        "ipython" | "prefix" | "is_error" => value == false,
        _ => false,
    };
    is_usual || is_empty(value) || is_among(key, &BOOKKEEPING)
}

/// The names in `data.ignored_keys`.
#[derive(Default)]
pub struct Ignored(pub Vec<String>);

impl Ignored {
    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|ignored| is_same_name(ignored, name))
    }
}

/// The remedy that has a key, a column or a kind of part left out.
pub fn ignoring(name: &str) -> String {
    format!("add {} to `data.ignored_keys`", Value::from(name))
}

/// The error for two spellings of one thing that differ. `second` is the one that could be left out.
pub fn disagreement(first: &str, second: &str) -> Error {
    let key = second.rsplit('.').next().unwrap_or(second);
    let cause = format!("`{first}` and `{second}` stand for the same thing, but differ");
    Error::input(cause, format!("keep one of them, or {}", ignoring(key)))
}

/// An entry, with its place in the row, such as `messages[1].content`.
pub struct Entry {
    pub place: String,
    pub value: Value,
}

impl Entry {
    pub fn key(&self) -> &str {
        self.place.rsplit('.').next().unwrap_or_default()
    }
}

/// The entries of an object that are not taken yet. Nulls count as missing, because tables fill them in.
pub struct Keys {
    pub place: String,
    entries: Map<String, Value>,
}

impl Keys {
    pub fn new(place: String, mut entries: Map<String, Value>) -> Self {
        entries.retain(|_, value| !value.is_null());
        Self { place, entries }
    }

    pub fn remove_ignored(&mut self, ignored: &Ignored) {
        self.entries.retain(|key, _| !ignored.has(key));
    }

    pub fn get(&self, names: &[&str]) -> Option<&Value> {
        self.entries.iter().find(|(key, _)| is_among(key, names)).map(|(_, value)| value)
    }

    pub fn position(&self, key: &str) -> Option<usize> {
        self.entries.keys().position(|own| own == key)
    }

    pub fn find_key(&self, is_wanted: impl Fn(&str) -> bool) -> Option<&str> {
        self.entries.keys().map(String::as_str).find(|key| is_wanted(key))
    }

    /// The first key that is more than bookkeeping.
    pub fn first_key(&self) -> Option<&str> {
        let found = self.entries.iter().find(|(key, value)| !is_bookkeeping(key, value));
        found.map(|(key, _)| key.as_str())
    }

    /// Takes every entry that has one of the `names`, in the order of the names.
    pub fn take_all(&mut self, names: &[&str]) -> Vec<Entry> {
        let mut taken = Vec::new();
        for name in names {
            while let Some(key) = self.entries.keys().find(|key| is_same_name(key, name)).cloned() {
                let value = self.entries.shift_remove(&key).unwrap_or_default();
                taken.push(Entry { place: format!("{}.{key}", self.place), value });
            }
        }
        taken
    }

    /// Takes the one thing that the `names` are spellings of.
    pub fn take(&mut self, names: &[&str]) -> Result<Option<Entry>> {
        let mut found: Option<Entry> = None;
        for entry in self.take_all(names) {
            match &found {
                Some(first) if is_empty(&entry.value) || entry.value == first.value => {}
                Some(first) if !is_empty(&first.value) => {
                    return Err(disagreement(&first.place, &entry.place));
                }
                _ => found = Some(entry),
            }
        }
        Ok(found)
    }

    /// The entries that nobody has taken, without the bookkeeping.
    pub fn rest(mut self) -> Map<String, Value> {
        self.entries.retain(|key, value| !is_bookkeeping(key, value));
        self.entries
    }

    /// Refuses an entry that nobody has taken.
    pub fn finish(mut self, ignored: &Ignored) -> Result<()> {
        self.remove_ignored(ignored);
        let Some(key) = self.first_key() else { return Ok(()) };
        let cause = format!("`{}` has the key `{key}`, which would be lost", self.place);
        Err(Error::input(cause, format!("remove it, or {}", ignoring(key))))
    }
}
