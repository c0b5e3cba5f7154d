//! Arrow gives each object the keys of all objects in its place, with null for those that were not its own. The
//! nulls stay when such a data set is saved as JSON.

use serde_json::Value;

use crate::data::source::Columns;

/// A schema may well have null as the value of these.
const NULLABLE_KEYS: [&str; 2] = ["default", "const"];

/// Whether a row with these `messages` has nulls that no person or API would write.
pub fn is_padded(messages: &[Value], columns: &Columns) -> bool {
    let has_null_calls =
        |message: &Value| message["role"] == "user" && message.get("tool_calls") == Some(&Value::Null);
    messages.iter().any(has_null_calls) || columns.get("tools").is_some_and(is_padded_schema)
}

/// Whether the definitions of tools have a null that means nothing in a schema.
pub fn is_padded_schema(schema: &Value) -> bool {
    match schema {
        Value::Array(items) => items.iter().any(is_padded_schema),
        Value::Object(entries) => entries
            .iter()
            .filter(|(key, _)| !NULLABLE_KEYS.contains(&key.as_str()))
            .any(|(_, value)| value.is_null() || is_padded_schema(value)),
        _ => false,
    }
}

/// Removes the null entries of every object. A list's nulls are its own.
pub fn remove_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        Value::Object(entries) => {
            entries.retain(|_, entry| !entry.is_null());
            entries.values_mut().for_each(remove_nulls);
        }
        _ => {}
    }
}
