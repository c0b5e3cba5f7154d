//! The tables of the recipe's reference page, which the schema takes its descriptions from.

use std::sync::LazyLock;

use fancy_regex::Regex;

const PAGE: &str = include_str!("../../docs/recipe.md");

static LINK: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\[([^\[\]]+)\]\([^)]+\)").expect("a valid pattern"));

/// What a table says of one key. A key that means something else in each task has several.
pub struct Row {
    pub key: String,
    /// It is empty for a key of all tasks.
    pub tasks: &'static str,
    pub default: &'static str,
    meaning: &'static str,
}

impl Row {
    pub fn description(&self) -> String {
        let mut sentences = Vec::new();
        if !self.tasks.is_empty() {
            sentences.push(format!("For {}", self.tasks));
        }
        sentences.push(self.meaning.to_owned());
        if !self.default.is_empty() {
            sentences.push(format!("Default: {}", self.default));
        }
        LINK.replace_all(&sentences.join(". "), "$1").into_owned() + "."
    }
}

pub fn rows() -> Vec<Row> {
    let mut rows = Vec::new();
    let mut section = None;
    let mut names = Vec::new();
    for line in PAGE.lines() {
        if let Some(heading) = line.strip_prefix("## ") {
            section = heading.strip_prefix("`[").and_then(|rest| rest.strip_suffix("]`"));
        }
        let cells = Vec::from_iter(line.split('|').map(str::trim));
        let (first, tasks, default, meaning) = match cells[..] {
            ["", first, default, meaning, ""] => (first, "", default, meaning),
            ["", first, tasks, default, meaning, ""] => (first, tasks, default, meaning),
            _ => continue,
        };
        let Some(section) = section.filter(|_| first.is_empty() || first.starts_with('`')) else { continue };
        // A row with no key goes on with that of the row above.
        if !first.is_empty() {
            names = first.split(", ").map(|name| name.trim_matches('`')).collect();
        }
        let defaults = Vec::from_iter(default.split(", "));
        for (index, name) in names.iter().enumerate() {
            let default = if defaults.len() == names.len() { defaults[index] } else { default };
            rows.push(Row { key: format!("{section}.{name}"), tasks, default, meaning });
        }
    }
    rows
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::{Value, json};

    use super::*;
    use crate::config::task::KEYS_OF_TASKS;
    use crate::config::{Layers, Recipe, Task};

    /// The defaults of these are worked out from the model, the data or other keys, and are given in words.
    const IN_WORDS: [&str; 4] =
        ["model.name_or_path", "data.train", "train.learning_rate", "train.num_train_epochs"];

    fn entries_with(settings: &[String]) -> std::collections::BTreeMap<String, Value> {
        let mut layers = Layers::default();
        for setting in settings {
            layers.set(setting).unwrap();
        }
        layers.resolve().unwrap().entries()
    }

    fn tasks_of(row: &Row) -> Vec<&str> {
        row.tasks.split(", ").map(|name| name.trim_matches('`')).filter(|name| !name.is_empty()).collect()
    }

    #[test]
    fn the_reference_has_every_key_and_no_other() {
        let documented: BTreeSet<_> =
            rows().into_iter().map(|row| row.key).filter(|key| !key.starts_with("sweep.")).collect();
        assert_eq!(documented, Recipe::default().entries().into_keys().collect());
    }

    #[test]
    fn the_reference_has_the_real_defaults() {
        let mut compared = 0;
        for row in rows().iter().filter(|row| !row.key.starts_with("sweep.")) {
            let task = format!("train.task={}", tasks_of(row).first().unwrap_or(&"sft"));
            let real = entries_with(std::slice::from_ref(&task)).remove(&row.key).unwrap();
            let code = row.default.strip_prefix('`').and_then(|rest| rest.split('`').next());
            match code.filter(|code| code.parse::<toml::Value>().is_ok()) {
                // An unset key has the default that its reader gives it, which other tests hold.
                _ if real.is_null() || IN_WORDS.contains(&row.key.as_str()) => {}
                Some(code) => {
                    let when_set = entries_with(&[task, format!("{}={code}", row.key)]).remove(&row.key);
                    assert_eq!(when_set, Some(real), "{}", row.key);
                    compared += 1;
                }
                None if row.key == "train.beta" => assert_eq!(real, json!(Recipe::default().train.lmbda)),
                None => panic!("{} has the default {real}, which the page does not give", row.key),
            }
        }
        assert!(compared > 80, "{compared}");
    }

    #[test]
    fn the_reference_names_the_tasks_of_each_key() {
        let rows = rows();
        for (key, tasks) in KEYS_OF_TASKS.iter().filter(|(key, _)| key.starts_with("train.")) {
            let named = rows.iter().filter(|row| row.key == *key).flat_map(tasks_of);
            let named: BTreeSet<_> = named.map(|name| format!("\"{name}\"")).collect();
            assert_eq!(named, tasks.iter().map(Task::to_string).collect(), "{key}");
        }
    }
}
