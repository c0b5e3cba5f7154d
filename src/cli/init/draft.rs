//! A recipe that is being put together, with a comment for each setting.

use std::fmt;

use serde::Serialize;
use toml::Value;

use crate::config::{Layers, Recipe, SECTIONS};
use crate::error::Result;

const HEADER: &str = "\
# `peft preview` shows the rows as the model will see them, and `peft train` trains.
# Any key can also be given on the command line, as in --set lora.r=8
";
/// These show at a glance what the recipe trains.
const SUMMARY_SECTIONS: [&str; 2] = ["data.", "score."];
const SUMMARY_KEYS: [&str; 2] = ["model.name_or_path", "train.task"];

struct Line {
    key: String,
    value: Value,
    comment: String,
}

#[derive(Default)]
pub struct Draft(Vec<Line>);

impl Draft {
    /// Replaces any earlier value of `key`, and its comment, which may no longer be true.
    pub fn set(&mut self, key: &str, value: impl Serialize, comment: &str) {
        // TOML has no null, and an unset key needs no line.
        let Ok(value) = Value::try_from(value) else { return };
        match self.0.iter_mut().find(|line| line.key == key) {
            Some(line) if line.value == value => {}
            Some(line) => *line = Line { key: key.to_owned(), value, comment: comment.to_owned() },
            None => self.0.push(Line { key: key.to_owned(), value, comment: comment.to_owned() }),
        }
    }

    pub fn recipe(&self) -> Result<Recipe> {
        let mut layers = Layers::default();
        for Line { key, value, .. } in &self.0 {
            layers.push_text(key.clone(), "the new recipe".to_owned(), &value.to_string());
        }
        layers.resolve()
    }

    /// The choices that the user should look over.
    pub fn summary(&self) -> String {
        let is_shown = |line: &&Line| {
            SUMMARY_KEYS.contains(&line.key.as_str())
                || SUMMARY_SECTIONS.iter().any(|start| line.key.starts_with(start))
        };
        let shown = |line: &Line| format!("  {} = {}\n", line.key, on_one_line(&line.value));
        self.0.iter().filter(is_shown).map(shown).collect()
    }
}

/// The library writes a text with line breaks on several lines, where a comment could not follow its start.
fn on_one_line(value: &Value) -> String {
    match value {
        Value::String(text) if text.contains('\n') => serde_json::Value::from(text.as_str()).to_string(),
        other => other.to_string(),
    }
}

impl fmt::Display for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(HEADER)?;
        for section in SECTIONS {
            let name_of = |line: &Line| Some(line.key.strip_prefix(section)?.strip_prefix('.')?.to_owned());
            let lines = Vec::from_iter(self.0.iter().filter_map(|line| Some((name_of(line)?, line))));
            if !lines.is_empty() {
                writeln!(f, "\n[{section}]")?;
            }
            for (name, Line { value, comment, .. }) in lines {
                write!(f, "{name} = {}", on_one_line(value))?;
                if !comment.is_empty() {
                    write!(f, "  # {comment}")?;
                }
                writeln!(f)?;
            }
        }
        Ok(())
    }
}
