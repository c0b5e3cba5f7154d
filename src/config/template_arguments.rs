//! `data.chat_template_kwargs`, whose entries are the chat template's and not the recipe's.
//!
//! They bypass figment, which would sort their keys, and a template may write a table in its order.

use serde_json::{Map, Value as Json};
use toml::Value;

use super::data::{RESERVED_TEMPLATE_ARGUMENTS, TEMPLATE_ARGUMENTS_KEY};
use super::setting::Setting;
use crate::error::{Error, Result};

/// The arguments that `settings` come to. A table replaces those before it, and a single entry is added to them.
pub fn merge(settings: &[Setting]) -> Result<Map<String, Json>> {
    let mut arguments = Map::new();
    for setting in settings {
        let Some(name) = &setting.entry else {
            arguments = table_of(setting)?;
            continue;
        };
        if name.is_empty() || name.contains('.') {
            let cause = format!("`{TEMPLATE_ARGUMENTS_KEY}.{name}` does not name one argument");
            let hint = format!("write `{TEMPLATE_ARGUMENTS_KEY}.NAME=VALUE`, where the value may be a table");
            return Err(Error::input(cause, hint).at(&setting.origin));
        }
        arguments.insert(name.clone(), argument(name, &setting.value, setting)?);
    }
    Ok(arguments)
}

fn table_of(setting: &Setting) -> Result<Map<String, Json>> {
    // vLLM and llama.cpp take the table as JSON, which people paste.
    let from_json = setting.value.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok());
    let Value::Table(table) = from_json.as_ref().unwrap_or(&setting.value) else {
        let cause = format!("`{TEMPLATE_ARGUMENTS_KEY}` cannot be {}", setting.value);
        return Err(
            Error::input(cause, "give a table, such as { enable_thinking = false }").at(&setting.origin)
        );
    };
    table.iter().map(|(name, value)| Ok((name.clone(), argument(name, value, setting)?))).collect()
}

fn argument(name: &str, value: &Value, setting: &Setting) -> Result<Json> {
    let refusal = |cause: &str, hint: &str| {
        Error::input(format!("`{TEMPLATE_ARGUMENTS_KEY}.{name}` {cause}"), hint).at(&setting.origin)
    };
    if RESERVED_TEMPLATE_ARGUMENTS.contains(&name) {
        return Err(refusal("is given to the chat template already", "remove it"));
    }
    // A template takes any text for true, also Python's `False`.
    if let Some(flag) = value.as_str().and_then(|text| text.to_lowercase().parse::<bool>().ok()) {
        return Ok(flag.into());
    }
    to_json(value).ok_or_else(|| refusal(&format!("cannot be {value}"), "give a finite number"))
}

/// Returns `None` for a number that JSON cannot hold.
fn to_json(value: &Value) -> Option<Json> {
    Some(match value {
        Value::String(text) => text.as_str().into(),
        Value::Integer(whole) => (*whole).into(),
        Value::Float(number) => serde_json::Number::from_f64(*number)?.into(),
        Value::Boolean(flag) => (*flag).into(),
        Value::Datetime(date) => date.to_string().into(),
        Value::Array(items) => items.iter().map(to_json).collect::<Option<Vec<_>>>()?.into(),
        Value::Table(entries) => {
            let entry = |(name, value): (&String, &Value)| Some((name.clone(), to_json(value)?));
            entries.iter().map(entry).collect::<Option<Map<_, _>>>()?.into()
        }
    })
}
