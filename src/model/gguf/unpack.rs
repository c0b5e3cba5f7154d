//! Gives a GGUF file the small files of a transformers model, so that all else can treat it as one.

use std::path::{Path, PathBuf};

use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

use super::{config, tokenizer};
use crate::error::{Error, Result};
use crate::files::{self, gguf::GgufFile};
use crate::hub::CONFIG;

/// Writes the config and the tokenizer's files, unless they are there already, and returns their folder. Its name
/// is a hash of their contents.
pub fn unpack(file: &GgufFile) -> Result<PathBuf> {
    let mut config = config::of(file)?;
    let tokenizer = tokenizer::of(file)?;
    // transformers would take the family's usual ids, which may be other tokens.
    for (key, id) in tokenizer.ids.as_object().into_iter().flatten() {
        config[key] = id.clone();
    }
    let all = [
        (CONFIG, config),
        ("tokenizer.json", tokenizer.definition),
        ("tokenizer_config.json", tokenizer.config),
        ("generation_config.json", tokenizer.ids),
    ];
    let all = all.map(|(name, contents): (_, Value)| (name, contents.to_string()));
    let mut hash = Xxh3::new();
    all.iter().for_each(|(_, text)| hash.update(text.as_bytes()));
    let folder = files::data_cache().join("gguf").join(format!("{:032x}", hash.digest128()));
    let elsewhere =
        |error: Error| error.with_hint("free some space there, or name another folder in PEFT_CACHE");
    for (name, text) in all {
        store(&folder.join(name), &text).map_err(elsewhere)?;
    }
    Ok(folder)
}

fn store(path: &Path, text: &str) -> Result<()> {
    if std::fs::read(path).is_ok_and(|stored| stored == text.as_bytes()) {
        return Ok(());
    }
    path.parent().map_or(Ok(()), files::create_folder)?;
    files::write(path, text)
}
