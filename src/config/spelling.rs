//! Recipes as people type and save them: other spellings of values, Windows paths, and what breaks TOML.

use std::path::Path;

use toml::Value;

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

/// A value as a number, also if it is quoted.
pub fn number(value: &Value) -> Option<f64> {
    match value {
        Value::Float(number) => Some(*number),
        Value::Integer(whole) => Some(*whole as f64),
        Value::String(text) => text.trim().parse().ok(),
        _ => None,
    }
}

pub fn are_equal(a: &Value, b: &Value) -> bool {
    a == b || number(a).is_some_and(|a| number(b) == Some(a))
}

pub fn has_drive(path: &str) -> bool {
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
        Value::Table(source) => source.get_mut("path").map_or(Ok(()), normalize_paths),
        _ => Ok(()),
    }
}

/// Why the TOML parser stopped at `offset`. The line's own text shows which habit is the likely cause.
pub fn explain_syntax(parser_says: &str, text: &str, offset: usize) -> Error {
    let line = text.lines().nth(line_at(text, offset) - 1).unwrap_or_default();
    let general =
        "a recipe is TOML: text goes in quotes (single ones if it has backslashes), and a key stands once";
    // A line that is valid alone clashes with another, as a repeated key does.
    if line.parse::<toml::Table>().is_ok() {
        return Error::input(parser_says, general);
    }
    let before = text.get(..offset).unwrap_or(text).rsplit('\n').next().unwrap_or_default();
    if ends_in_escape(before) {
        return Error::input("in double quotes, a backslash starts an escape", BACKSLASH_HINT);
    }
    if let Some(quote) = line.chars().find(|c| "“”„‘’".contains(*c)) {
        let cause = format!("{parser_says}; the line has the curly quote {quote}");
        return Error::input(cause, "put text in straight quotes: \"");
    }
    let is_hidden = |c: &char| !c.is_ascii() && (c.is_whitespace() || ['\u{200b}', '\u{feff}'].contains(c));
    if let Some(hidden) = line.chars().find(is_hidden) {
        let cause = format!("{parser_says}; the line has the invisible character U+{:04X}", hidden as u32);
        return Error::input(cause, "type the line again");
    }
    if line.starts_with("```") {
        return Error::input(
            "this is the fence of a Markdown code block",
            "delete it, and the one at the end",
        );
    }
    let (key, value) = line.split_once('=').unwrap_or((line, ""));
    if value.is_empty() && (key.contains(':') || key.trim() == "{") {
        let hint = "a recipe is TOML: `key = value` under `[section]`; `peft import FILE` writes one from a YAML \
                    file of Axolotl, LLaMA-Factory or TRL";
        return Error::input("this looks like YAML or JSON", hint);
    }
    match value.split('#').next().unwrap_or_default().trim().trim_end_matches(',') {
        word @ ("True" | "False" | "TRUE" | "FALSE") => {
            Error::input(format!("`{word}` is not TOML"), "write `true` or `false`")
        }
        word @ ("None" | "null") => {
            Error::input(format!("`{word}` is not TOML"), "delete the line to leave the key unset")
        }
        _ => Error::input(parser_says, general),
    }
}

/// Whether text ends just after a backslash, or inside the digits of an escape such as `\u00e9`.
fn ends_in_escape(text: &str) -> bool {
    let Some((_, rest)) = text.rsplit_once('\\') else { return false };
    match rest.strip_prefix(['u', 'U', 'x']) {
        Some(digits) => digits.chars().all(|c| c.is_ascii_hexdigit()),
        None => rest.is_empty(),
    }
}
