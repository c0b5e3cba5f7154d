//! Recipes as people type and save them: other spellings of values, Windows paths, and what breaks TOML.

use std::path::Path;

use toml::Value;

use super::Recipe;
use crate::error::{Error, Result};
use crate::files::{expand_home, line_at};

const BACKSLASH_HINT: &str = "put a Windows path in single quotes, or write it with `/`";

/// What else a value may mean, where its key cannot take it as it is: `"2e-4"`, `"NF4"`, `1e3`.
pub fn other_readings(value: &Value) -> Vec<Value> {
    let whole = |number: f64| (number.fract() == 0.0 && number.abs() < 1e15).then(|| (number as i64).into());
    match value {
        Value::Float(number) => whole(*number).into_iter().collect(),
        Value::String(text) => {
            let text = text.trim().to_lowercase();
            let number = text.parse::<f64>().ok();
            let readings =
                [text.parse().ok(), number.map(Value::from), number.and_then(whole), Some(text.into())];
            readings.into_iter().flatten().collect()
        }
        _ => Vec::new(),
    }
}

fn has_drive(path: &str) -> bool {
    matches!(path.as_bytes(), [letter, b':', b'/' | b'\\', ..] if letter.is_ascii_alphabetic())
}

/// Expands `~`, and reads a backslash as Windows does, unless a file has it in its name.
pub fn normalize_paths(value: &mut Value) -> Result<()> {
    match value {
        Value::String(path) if path.contains(char::is_control) => {
            let cause =
                format!("{path:?} is no path: in double quotes, `\\n` is a line break and `\\t` a tab");
            Err(Error::input(cause, BACKSLASH_HINT))
        }
        Value::String(path) => {
            if !cfg!(windows) && !has_drive(path) && !Path::new(path).exists() {
                *path = path.replace('\\', "/");
            }
            *path = expand_home(Path::new(path)).to_string_lossy().into_owned();
            Ok(())
        }
        Value::Array(paths) => paths.iter_mut().try_for_each(normalize_paths),
        _ => Ok(()),
    }
}

impl Recipe {
    /// Other systems would make a folder of that name in the current one.
    pub(super) fn check_drive(&self) -> Result<()> {
        let folders = [
            ("train.output_dir", Some(&self.train.output_dir)),
            ("train.logging_dir", self.train.logging_dir.as_ref()),
        ];
        folders.into_iter().try_for_each(|(key, folder)| {
            let is_foreign = !cfg!(windows) && folder.is_some_and(|path| has_drive(&path.to_string_lossy()));
            self.require(!is_foreign, key, "a folder of this machine, which has no Windows drives")
        })
    }
}

/// Why the TOML parser stopped at `offset`, in the words of the habit that is the likely cause.
pub fn explain(parser_says: &str, text: &str, offset: usize) -> Error {
    let line = text.lines().nth(line_at(text, offset) - 1).unwrap_or_default();

    let (key, value) = line.split_once('=').unwrap_or((line, ""));
    let word = value.split('#').next().unwrap_or_default().trim().trim_end_matches(',');
    let is_hidden = |c: &char| !c.is_ascii() && (c.is_whitespace() || ['\u{200b}', '\u{feff}'].contains(c));
    let (cause, hint) = if parser_says.contains("escape") || parser_says.contains("unicode value") {
        ("in double quotes, a backslash starts an escape".to_owned(), BACKSLASH_HINT)
    } else if let Some(quote) =
        line.chars().find(|c| "“”„‘’".contains(*c)).filter(|_| !parser_says.contains("duplicate"))
    {
        (format!("{parser_says}; the line has the curly quote {quote}"), "put text in straight quotes: \"")
    } else if let Some(hidden) = line.chars().find(is_hidden) {
        (
            format!("{parser_says}; the line has the invisible character U+{:04X}", hidden as u32),
            "type the line again",
        )
    } else if line.starts_with("```") {
        ("this is the fence of a Markdown code block".to_owned(), "delete it, and the one at the end")
    } else if ["True", "False", "TRUE", "FALSE"].contains(&word) {
        (format!("`{word}` is not TOML"), "write `true` or `false`")
    } else if ["None", "null"].contains(&word) {
        (format!("`{word}` is not TOML"), "delete the line to leave the key unset")
    } else if value.is_empty() && (key.contains(':') || key.trim() == "{") {
        (
            "this looks like YAML or JSON".to_owned(),
            "a recipe is TOML: `key = value` under `[section]`; `peft init` writes one",
        )
    } else {
        let hint = "a recipe is TOML: text goes in quotes (single ones if it has backslashes), and a key stands once";
        (parser_says.to_owned(), hint)
    };
    Error::input(cause, hint)
}
