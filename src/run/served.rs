//! The tokenizer's files as other programs must read them, to prompt as training did and to stop where it did.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use crate::data::tokenizer::with_prelude;
use crate::data::{Prompting, Tokenizer};
use crate::error::{Error, Result};
use crate::files::json_text;

pub(super) const TEMPLATE_FILE: &str = "chat_template.jinja";
const CONFIG_FILE: &str = "tokenizer_config.json";
const GENERATION_FILE: &str = "generation_config.json";

type Settings = Map<String, Value>;

/// The files that take the place of the tokenizer's own, or join them. `generates` is false for a classifier.
pub fn changed_files(
    tokenizer: &Tokenizer,
    prompting: &Prompting,
    generates: bool,
) -> Result<Vec<(&'static str, String)>> {
    let own = BTreeMap::from_iter(tokenizer.files(prompting.chat)?);
    let mut changed = Vec::new();
    if let Some(contents) = own.get(TEMPLATE_FILE) {
        changed.push((TEMPLATE_FILE, with_prelude(&String::from_utf8_lossy(contents), prompting)));
    }
    if let Some(contents) = own.get(CONFIG_FILE) {
        let original = parse(contents)?;
        let config = served_config(original.clone(), prompting);
        if config != original {
            changed.push((CONFIG_FILE, json_text(&config)?));
        }
    }
    if generates {
        let original = own.get(GENERATION_FILE).map(|contents| parse(contents)).transpose()?;
        let settings = with_stop_tokens(original.unwrap_or_default(), tokenizer);
        changed.push((GENERATION_FILE, json_text(&settings)?));
    }
    Ok(changed)
}

/// One of several templates, with the run's defaults. Only the default one may have had tools written as text.
pub fn named_template(name: &str, source: &str, prompting: &Prompting) -> String {
    let tools_as_text = prompting.tools_as_text && name == "default";
    with_prelude(source, &Prompting { tools_as_text, ..prompting.clone() })
}

/// The tokenizer has read these files already, so they are valid.
fn parse(contents: &[u8]) -> Result<Settings> {
    let (text, ..) = encoding_rs::UTF_8.decode(contents);
    let settings: Value = serde_json::from_str(&text).map_err(Error::failure)?;
    Ok(settings.as_object().cloned().unwrap_or_default())
}

fn served_config(mut config: Settings, prompting: &Prompting) -> Settings {
    // It names Python files, which are not copied.
    config.shift_remove("auto_map");
    match config.get_mut("chat_template") {
        Some(Value::String(source)) => *source = with_prelude(source, prompting),
        Some(Value::Array(named)) => {
            for entry in named {
                let name = entry["name"].as_str().unwrap_or_default().to_owned();
                if let Some(Value::String(source)) = entry.get_mut("template") {
                    *source = named_template(&name, source, prompting);
                }
            }
        }
        _ => {}
    }
    config
}

/// Other programs stop only at these, and a base model's may not include the chat template's.
fn with_stop_tokens(mut settings: Settings, tokenizer: &Tokenizer) -> Settings {
    let mut stops = Vec::from_iter(tokenizer.stop_tokens());
    // The first is taken for EOS where the tokenizer names none, and for padding.
    stops.sort_by_key(|id| Some(*id) != tokenizer.special("eos_token"));
    settings.insert("eos_token_id".to_owned(), json!(stops));
    // With this, transformers would take the settings from config.json again.
    settings.shift_remove("_from_model_config");
    settings
}
