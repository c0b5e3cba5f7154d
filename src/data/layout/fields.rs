//! Reads the value of one column, or says what is wrong with it.

use serde_json::Value;

use crate::data::source::Columns;
use crate::error::{Error, Result};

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

pub fn text(columns: &Columns, name: &str) -> Result<String> {
    as_text(name, columns.get(name))
}

/// The column's value, unless it is missing, null or empty text.
pub fn present<'a>(columns: &'a Columns, name: &str) -> Option<&'a Value> {
    columns.get(name).filter(|value| !value.is_null() && *value != "")
}

/// A table's cell holds a list or an object as JSON.
pub fn unwrapped(value: &Value) -> Value {
    let parsed = value.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok());
    parsed.filter(|parsed| parsed.is_array() || parsed.is_object()).unwrap_or_else(|| value.clone())
}
