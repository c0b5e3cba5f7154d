//! Compares answers with references as JSON.

use std::collections::BTreeMap;

use serde_json::Value;

pub fn parse(text: &str) -> Option<Value> {
    serde_json::from_str(text.trim()).ok()
}

/// The order of keys does not count, and 1 is 1.0.
pub fn are_equal(first: &Value, second: &Value) -> bool {
    share_of_fields(first, second) == 1.0
}

/// Of the fields that either has, the share that both have with one value. Nested ones count each by itself.
pub fn share_of_fields(first: &Value, second: &Value) -> f64 {
    let [first, second] = [first, second].map(|value| {
        let mut fields = BTreeMap::new();
        add_fields(String::new(), value, &mut fields);
        fields
    });
    let common = Vec::from_iter(first.iter().filter_map(|(path, value)| Some((*value, *second.get(path)?))));
    let equal = common.iter().filter(|(first, second)| are_equal_scalars(first, second)).count();
    equal as f64 / (first.len() + second.len() - common.len()) as f64
}

fn are_equal_scalars(first: &Value, second: &Value) -> bool {
    // Large integers would be equal as floats.
    first == second || ((first.is_f64() || second.is_f64()) && first.as_f64() == second.as_f64())
}

/// An empty object or list is a field too.
fn add_fields<'v>(path: String, value: &'v Value, fields: &mut BTreeMap<String, &'v Value>) {
    match value {
        Value::Object(entries) if !entries.is_empty() => {
            entries.iter().for_each(|(key, value)| add_fields(format!("{path}{key:?}"), value, fields));
        }
        Value::Array(items) if !items.is_empty() => {
            items.iter().enumerate().for_each(|(at, item)| add_fields(format!("{path}[{at}]"), item, fields));
        }
        _ => drop(fields.insert(path, value)),
    }
}
