//! The tokenizer's files as other programs must read them, to prompt as training did and to stop where it did.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value, json};

use crate::data::tokenizer::{CONFIG_FILE, GENERATION_FILE, TEMPLATE_FILE, TextFile, with_prelude};
use crate::data::{Prompting, Tokenizer};
use crate::error::{Error, Result};
use crate::files::{self, json_text};

const CHANGED_FILES: [&str; 3] = [TEMPLATE_FILE, CONFIG_FILE, GENERATION_FILE];

type Settings = Map<String, Value>;

/// A tokenizer's files for an adapter's folder. `generates` is false for a classifier.
pub(super) fn adapter_files<'a>(
    tokenizer: &'a Tokenizer,
    prompting: &Prompting,
    generates: bool,
) -> Result<Vec<TextFile<'a>>> {
    let mut files = BTreeMap::from_iter(tokenizer.files(prompting.chat)?);
    for name in CHANGED_FILES {
        let own = files.get(name).map(|contents| encoding_rs::UTF_8.decode(contents).0);
        if let Some(text) = served_text(name, own.as_deref(), tokenizer, prompting, generates)? {
            files.insert(name, text.into_bytes().into());
        }
    }
    Ok(files.into_iter().collect())
}

/// Writes a tokenizer's files into a merged model's `folder`.
pub fn save_for_merge(
    folder: &Path,
    tokenizer: &Tokenizer,
    prompting: &Prompting,
    generates: bool,
) -> Result<()> {
    tokenizer.save(folder, prompting.chat)?;
    for name in CHANGED_FILES {
        let path = folder.join(name);
        let own = if path.is_file() { Some(files::read_text(&path)?) } else { None };
        if let Some(text) = served_text(name, own.as_deref(), tokenizer, prompting, generates)? {
            files::write(&path, text)?;
        }
    }
    Ok(())
}

/// The text that the file `name` must have, unless the tokenizer's `own` serves as it is.
fn served_text(
    name: &str,
    own: Option<&str>,
    tokenizer: &Tokenizer,
    prompting: &Prompting,
    generates: bool,
) -> Result<Option<String>> {
    match (name, own) {
        (TEMPLATE_FILE, Some(source)) => Ok(Some(with_prelude(source, prompting))),
        (CONFIG_FILE, Some(text)) => {
            let original = parse(text)?;
            let config = with_preludes(original.clone(), prompting);
            if config == original { Ok(None) } else { json_text(&config).map(Some) }
        }
        (GENERATION_FILE, _) if generates => {
            let original = parse(own.unwrap_or("{}"))?;
            json_text(&with_stop_tokens(original, tokenizer)).map(Some)
        }
        _ => Ok(None),
    }
}

/// One of several templates, with the run's defaults. Only the default one may have had tools written as text.
pub fn named_template(name: &str, source: &str, prompting: &Prompting) -> String {
    let tools_as_text = prompting.tools_as_text && name == "default";
    with_prelude(source, &Prompting { tools_as_text, ..prompting.clone() })
}

/// The tokenizer has read these files already, so they are valid.
fn parse(text: &str) -> Result<Settings> {
    let settings: Value = serde_json::from_str(text).map_err(Error::failure)?;
    Ok(settings.as_object().cloned().unwrap_or_default())
}

/// llama.cpp's converter prefers the config's templates to those in files.
fn with_preludes(mut config: Settings, prompting: &Prompting) -> Settings {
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
