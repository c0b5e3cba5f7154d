//! Reads the value of one column, or says what is wrong with it.

use std::borrow::Cow;

use serde_json::Value;

use super::python::parse_literal;
use crate::data::source::Columns;
use crate::error::{Error, Result};

/// A float holds this many digits exactly. One that shows more was a longer number in the file.
const EXACT_DIGITS: usize = 15;

pub fn wrong_value(name: &str, value: Option<&Value>, wanted: &str) -> Error {
    let found = match value {
        None => "is missing".to_owned(),
        Some(Value::Array(_)) => "is a list of something else".to_owned(),
        Some(Value::Object(_)) => "is an object".to_owned(),
        Some(other) => format!("is {:.40}", other.to_string()),
    };
    Error::input(format!("`{name}` must be {wanted}, but {found}"), "fix or remove the row")
}

pub fn as_text(name: &str, value: Option<&Value>) -> Result<String> {
    match value {
        Some(Value::String(text)) => Ok(text.clone()),
        Some(value @ (Value::Number(_) | Value::Bool(_))) => Ok(value.to_string()),
        other => Err(wrong_value(name, other, "text")),
    }
}

/// A number, also where a table has it as text.
pub fn as_number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|number| !number.is_nan())
}

/// A truth value, also as 0 or 1, and as a table's text.
pub fn as_flag(value: &Value) -> Option<bool> {
    let word = value.as_str().unwrap_or_default().trim();
    let is = |wanted: &str| word.eq_ignore_ascii_case(wanted);
    if value == true || as_number(value) == Some(1.0) || is("true") || is("yes") {
        Some(true)
    } else if value == false || as_number(value) == Some(0.0) || is("false") || is("no") {
        Some(false)
    } else {
        None
    }
}

pub fn text(columns: &Columns, name: &str) -> Result<String> {
    as_text(name, columns.get(name))
}

/// The column's value, unless it is missing, null or empty text.
pub fn present<'a>(columns: &'a Columns, name: &str) -> Option<&'a Value> {
    columns.get(name).filter(|value| !value.is_null() && *value != "")
}

/// A table's cell holds a list or an object as text: as JSON, or as Python prints it.
pub fn unwrapped(value: &Value) -> Cow<'_, Value> {
    let text = value.as_str().filter(|text| text.trim_start().starts_with(['[', '{']));
    let parsed = text.and_then(|text| serde_json::from_str(text).ok().or_else(|| parse_literal(text)));
    parsed.map_or(Cow::Borrowed(value), Cow::Owned)
}

/// Refuses a whole number that was too large to be read with all of its digits.
pub fn check_numbers(value: &Value) -> Result<()> {
    let has_lost_digits = |number: f64| {
        let digits =
            format!("{number:e}").chars().take_while(|c| *c != 'e').filter(char::is_ascii_digit).count();
        number.abs() >= i64::MAX as f64 && digits > EXACT_DIGITS
    };
    match value {
        Value::Array(items) => items.iter().try_for_each(check_numbers),
        Value::Object(entries) => entries.values().try_for_each(check_numbers),
        Value::Number(number) if number.is_f64() && number.as_f64().is_some_and(has_lost_digits) => {
            Err(Error::input(
                format!("a number of about {number} has too many digits to keep"),
                "give it as text",
            ))
        }
        _ => Ok(()),
    }
}
