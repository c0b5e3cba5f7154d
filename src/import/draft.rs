//! The recipe as it is put together: each setting with the key or the default that it comes from.

use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::keys::{Keys, flag_of};
use crate::config::Task;

/// Each row is the other trainer's key, ours, and that trainer's default as TOML, or "" if it has none.
pub type Copies = &'static [(&'static str, &'static str, &'static str)];

pub struct Setting {
    pub key: &'static str,
    pub value: Value,
    /// The other trainer's key.
    pub from: String,
}

/// A table of `data.train` or `data.eval`.
pub struct Source {
    pub table: Table,
    /// The other trainer's key for its path.
    pub from: String,
    /// The keys that it comes from, for the recipe's comment.
    pub origin: String,
}

impl Source {
    pub fn new(table: Table, from: &str) -> Self {
        let item = from.rsplit_once('.').map_or(from, |(item, _)| item);
        Self { table, from: from.to_owned(), origin: item.to_owned() }
    }
}

pub struct Draft {
    /// The other trainer's file.
    pub file: PathBuf,
    pub task: Task,
    pub settings: Vec<Setting>,
    pub train: Vec<Source>,
    pub eval: Vec<Source>,
    /// A chat template to write beside the recipe, and the key that asks for it.
    pub chat_template: Option<(String, String)>,
}

impl Draft {
    pub fn new(file: &Path) -> Self {
        Self {
            file: file.to_owned(),
            task: Task::Sft,
            settings: Vec::new(),
            train: Vec::new(),
            eval: Vec::new(),
            chat_template: None,
        }
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.settings.iter().find(|setting| setting.key == key).map(|setting| &setting.value)
    }

    pub fn set(&mut self, key: &'static str, value: impl Into<Value>, from: &str) {
        self.settings.retain(|setting| setting.key != key);
        self.settings.push(Setting { key, value: value.into(), from: from.to_owned() });
    }

    /// Leaves out columns and keys of messages that `peft` would read unasked, and the other trainer does not.
    pub fn ignore<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) {
        const KEY: &str = "data.ignored_keys";
        let mut ignored = self.get(KEY).and_then(Value::as_array).cloned().unwrap_or_default();
        for name in names.into_iter().map(Value::from) {
            if !ignored.contains(&name) {
                ignored.push(name);
            }
        }
        if !ignored.is_empty() {
            self.set(KEY, ignored, "what the config does not name");
        }
    }

    pub fn set_task(&mut self, task: Task, from: &str) {
        self.task = task;
        self.set("train.task", Value::try_from(task).expect("a task is written as its name"), from);
    }

    pub fn has_eval(&self) -> bool {
        !self.eval.is_empty() || self.get("data.eval_fraction").is_some()
    }

    /// Copies keys that mean the same here. A setting that is made already stays.
    pub fn copy_all(&mut self, keys: &mut Keys, copies: Copies) {
        for (theirs, ours, default) in copies {
            if self.get(ours).is_none() {
                self.copy(keys, theirs, ours, default);
            }
        }
    }

    pub fn copy(&mut self, keys: &mut Keys, theirs: &str, ours: &'static str, default: &str) {
        let default: Option<Value> = default.parse().ok();
        let given = if let Some(Value::Boolean(_)) = default {
            keys.flag(theirs).map(Value::Boolean)
        } else {
            take_value(keys, theirs)
        };
        if let Some(value) = given.or(default) {
            self.set(ours, value, theirs);
        }
    }

    /// Holds out a share of the training rows, which the other trainers choose without regard to prompts.
    pub fn hold_out(&mut self, keys: &mut Keys, key: &str) {
        let Some(share) = keys.number(key) else { return };
        if share == 0.0 {
            keys.no_effect(key, "no rows are held out");
        } else if share >= 1.0 {
            keys.refuse(key, "is a number of rows, and `peft` holds out a share; give one, such as 0.05");
        } else {
            self.set("data.eval_fraction", share, key);
            self.set("data.hold_out_by", "row", key);
        }
    }
}

pub fn take_value(keys: &mut Keys, key: &str) -> Option<Value> {
    let mut given = keys.take(key)?;
    // Python reads these words as truth values, and a template would take any text for true.
    for entry in given.as_object_mut().into_iter().flat_map(|entries| entries.values_mut()) {
        let is_word = entry.as_str().is_some_and(|text| text.chars().all(char::is_alphabetic));
        if let Some(flag) = flag_of(entry).filter(|_| is_word) {
            *entry = flag.into();
        }
    }
    let value = Value::try_from(given).ok();
    if value.is_none() {
        keys.refuse(key, "holds an empty value, or a number that is too large");
    }
    value
}
