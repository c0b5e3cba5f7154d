//! One row of JSON to its columns.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;

use super::row::{Columns, FORMATS, as_utf8};
use crate::error::{Error, Result};

/// In the columns for which `is_text` holds, a number keeps its spelling, as text.
pub fn parse(bytes: &[u8], is_text: impl Fn(&str) -> bool) -> Result<Columns> {
    let text = as_utf8(bytes)?;
    if let Some(kind) = annotation(bytes) {
        return Err(Error::input(format!("this line is {kind}, which is not valid JSON"), "delete it"));
    }
    let Value::Object(mut columns) = serde_json::from_str(text).map_err(|cause| invalid(bytes, &cause))?
    else {
        return Err(Error::input("this row is not an object", FORMATS));
    };
    // As a float, `1.50` would lose its zero, and a long number its last digits.
    if columns.values().any(Value::is_f64) {
        let spelt: BTreeMap<String, &RawValue> =
            serde_json::from_str(text).map_err(|cause| invalid(bytes, &cause))?;
        for (name, value) in &mut columns {
            if value.is_f64() && is_text(name) {
                *value = spelt[name].get().into();
            }
        }
    }
    Ok(columns)
}

/// Names the kind of line, if it is one that people put between rows.
pub fn annotation(line: &[u8]) -> Option<&'static str> {
    if line.starts_with(b"```") {
        Some("a Markdown fence")
    } else if line.starts_with(b"#") || line.starts_with(b"//") {
        Some("a comment")
    } else {
        None
    }
}

/// Says what is wrong with the row that `text` starts with, which is known to be broken.
pub fn syntax_error(text: &[u8]) -> Error {
    match serde_json::from_slice::<Value>(text) {
        Err(cause) => invalid(text, &cause),
        Ok(_) => Error::input("this row is not valid JSON", FORMATS),
    }
}

fn invalid(text: &[u8], cause: &serde_json::Error) -> Error {
    if serde_json::from_slice::<IgnoredAny>(text).is_ok() {
        // The syntax is right, but the row is nested too deeply, or has a value such as half of a character.
        return Error::input(format!("cannot read this JSON: {cause} of the row"), "fix or remove the row");
    }
    if cause.is_eof() {
        let hint = "complete or remove it; if it is the last, the file may have been copied in part";
        return Error::input("this row is cut short, and so is not valid JSON", hint);
    }
    let hint =
        format!("fix the row, in which text needs double quotes and `\\n` for a line break; {FORMATS}");
    Error::input(format!("this is not valid JSON: {cause} of the row"), hint)
}
