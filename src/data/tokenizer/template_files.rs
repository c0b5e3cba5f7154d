//! Finds a model's chat templates where transformers looks for them.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use crate::error::{Error, Result};
use crate::files::{damaged, read_text};
use crate::hub::ModelFiles;

pub const TEMPLATE_FILE: &str = "chat_template.jinja";
const TEMPLATE_FOLDER: &str = "additional_chat_templates";
/// The name of the template that serves unless another is asked for.
pub const DEFAULT: &str = "default";
/// The name of the template that serves a chat with tools.
pub const TOOL_USE: &str = "tool_use";

/// The text of each template, by its name.
pub type NamedSources = BTreeMap<String, String>;

/// Any template in a file of its own hides all those of `config`, which is `tokenizer_config.json`.
pub fn of_model(model: &ModelFiles, config: &Value, is_encoder: bool) -> Result<NamedSources> {
    let mut sources = NamedSources::new();
    // transformers moves all templates out of `config` when it saves them as files.
    if !is_encoder && config["chat_template"].is_null() {
        model.fetch_before(&format!("{TEMPLATE_FOLDER}/{TOOL_USE}.jinja"), TEMPLATE_FILE)?;
    }
    // An encoder has no chats, so a mirror that cannot say whether it has a template must not stop it.
    let default = if is_encoder { model.local(TEMPLATE_FILE) } else { model.optional(TEMPLATE_FILE)? };
    if let Some(path) = default {
        sources = read(&path)?;
    }
    for file in model.local_names_in(TEMPLATE_FOLDER)? {
        if let Some(name) = file.strip_suffix(".jinja") {
            let path = model.required(&format!("{TEMPLATE_FOLDER}/{file}"))?;
            sources.insert(name.to_owned(), read_text(&path)?);
        }
    }
    if sources.is_empty() {
        sources = stored(config);
    }
    Ok(sources)
}

/// Reads a Jinja file, or a JSON file such as `tokenizer_config.json`.
pub fn read(path: &Path) -> Result<NamedSources> {
    let text = read_text(path)?;
    let settings = match serde_json::from_str::<Value>(&text) {
        Ok(settings) => settings,
        Err(cause) if path.extension().is_some_and(|extension| extension == "json") => {
            return Err(damaged(path, cause));
        }
        Err(_) => return Ok([(DEFAULT.to_owned(), text)].into()),
    };
    let sources = stored(&settings);
    if sources.is_empty() {
        let cause = format!("{} is JSON, and has no `chat_template`", path.display());
        return Err(Error::input(cause, format!("give a Jinja file, such as a model's {TEMPLATE_FILE}")));
    }
    Ok(sources)
}

/// The `chat_template` of a `tokenizer_config.json`: one template, or several with their names.
pub fn stored(config: &Value) -> NamedSources {
    let entry = |name: Option<&str>, text: &Value| Some((name?.to_owned(), text.as_str()?.to_owned()));
    match &config["chat_template"] {
        Value::Array(list) => {
            list.iter().filter_map(|one| entry(one["name"].as_str(), &one["template"])).collect()
        }
        Value::Object(named) => named.iter().filter_map(|(name, text)| entry(Some(name), text)).collect(),
        one => entry(Some(DEFAULT), one).into_iter().collect(),
    }
}
