//! Reads the files that describe a model's tokenizer.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::template_files::TEMPLATE_FILE;
use crate::error::{Error, Result};
use crate::files::read_json;
use crate::hub::{CONFIG, ModelFiles};
use crate::model::{Architecture, Wrapper};

pub const TOKENIZER_FILE: &str = "tokenizer.json";
pub const VOCABULARY_FILE: &str = "vocab.txt";
pub const CONFIG_FILE: &str = "tokenizer_config.json";
const SPECIAL_TOKENS_FILE: &str = "special_tokens_map.json";
const ADDED_TOKENS_FILE: &str = "added_tokens.json";
pub const GENERATION_FILE: &str = "generation_config.json";
/// The tokenizer's files that an adapter's folder may hold.
pub const FILES: [&str; 6] =
    [TOKENIZER_FILE, VOCABULARY_FILE, CONFIG_FILE, SPECIAL_TOKENS_FILE, GENERATION_FILE, TEMPLATE_FILE];

/// A JSON file that the model lacks is null.
pub struct Sources {
    /// The path of `tokenizer.json`, or else of `vocab.txt`.
    pub path: PathBuf,
    /// The files as they were loaded. They may since have been moved or changed.
    pub files: Vec<(&'static str, Vec<u8>)>,
    /// `tokenizer_config.json`.
    pub config: Value,
    /// `special_tokens_map.json`.
    pub special_map: Value,
    /// `added_tokens.json`.
    pub added_tokens: Value,
    /// `generation_config.json`.
    pub generation: Value,
    /// The base's `config.json`.
    pub model_config: Value,
    pub is_encoder: bool,
}

impl Sources {
    /// Reads the files of `model`, which may be an adapter's. Those seldom say how `base` generates.
    pub fn read(base: &ModelFiles, model: &ModelFiles) -> Result<Self> {
        let model_config = json_at(base.local(CONFIG))?;
        let is_encoder = Architecture::parse(&model_config, Path::new(CONFIG)).is_ok_and(|base| !base.causal);
        let mut files = Vec::new();
        let mut keep = |name: &'static str, path: Option<PathBuf>| {
            if let Some(path) = &path {
                files.push((name, contents_of(path)?));
            }
            json_at(path)
        };

        let config = keep(CONFIG_FILE, model.optional(CONFIG_FILE)?)?;
        let lists_added_tokens = config["added_tokens_decoder"].is_object();
        if !lists_added_tokens {
            model.fetch_before(ADDED_TOKENS_FILE, TOKENIZER_FILE)?;
        }
        let (name, path) = model.first_of(&[TOKENIZER_FILE, VOCABULARY_FILE])?;
        let special_map = keep(SPECIAL_TOKENS_FILE, model.optional(SPECIAL_TOKENS_FILE)?)?;
        let generation_file = if is_encoder {
            // An encoder does not generate, so Python's cache does not say whether it has this file.
            model.local(GENERATION_FILE)
        } else {
            match model.optional(GENERATION_FILE)? {
                None if !std::ptr::eq(base, model) => base.optional(GENERATION_FILE)?,
                found => found,
            }
        };
        let generation = keep(GENERATION_FILE, generation_file)?;
        files.push((name, contents_of(&path)?));

        let needs_added_tokens = name == VOCABULARY_FILE || model.local(ADDED_TOKENS_FILE).is_some();
        let added_tokens = if needs_added_tokens && !lists_added_tokens {
            json_at(model.optional(ADDED_TOKENS_FILE)?)?
        } else {
            Value::Null
        };
        Ok(Self { path, files, config, special_map, added_tokens, generation, model_config, is_encoder })
    }

    /// The contents of `tokenizer.json`.
    pub fn definition(&self) -> Option<&[u8]> {
        self.files.iter().find(|(name, _)| *name == TOKENIZER_FILE).map(|(_, contents)| contents.as_slice())
    }

    /// The ids that `generation_config.json` and `config.json` give as `eos_token_id`, each as one or as a list.
    pub fn listed_end_tokens(&self) -> Vec<u32> {
        let mut ids = Vec::new();
        for file in [&self.generation, &self.model_config, &self.model_config[Wrapper::CONFIG_KEY]] {
            let listed = &file["eos_token_id"];
            let items = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
            ids.extend(items.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }
        ids
    }
}

fn json_at(path: Option<PathBuf>) -> Result<Value> {
    path.map_or(Ok(Value::Null), |path| read_json(&path))
}

pub fn contents_of(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|cause| Error::unreadable(path, cause))
}
