//! A tokenizer's files, for an adapter or a merged model, and the fingerprint by which it is known again.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};
use xxhash_rust::xxh3::Xxh3;

use super::load::{SETTINGS_FILES, TOKENIZER_FILE, Tokenizer};
use super::template_files::{self, DEFAULT, TEMPLATE_FILE};
use crate::error::{Error, Result};
use crate::files::{self, json_text};

/// Its tokens show how text is normalized, split and merged. Stored adapters depend on it, so it never changes.
const PROBE: &str = "The 12,345 Caf\u{e9}s weren't unbelievably overpriced:\n\tx = f(y)  # \u{4e2d}\u{6587} \u{41c}\u{438}\u{440}";

/// A file's name and its contents.
pub type TextFile<'a> = (&'static str, Cow<'a, [u8]>);

impl Tokenizer {
    /// With `chats`, the default template is among them, because whoever uses the result needs it.
    pub fn files(&self, chats: bool) -> Result<Vec<TextFile<'_>>> {
        let mut files: BTreeMap<_, Cow<[u8]>> =
            self.sources.iter().map(|(name, contents)| (*name, contents.into())).collect();
        if !files.contains_key(TOKENIZER_FILE) || !self.added.is_empty() {
            files.insert(TOKENIZER_FILE, json_text(&self.inner)?.into_bytes().into());
        }
        if let Some(config) = self.changed_config() {
            files.insert(SETTINGS_FILES[0], json_text(&config)?.into_bytes().into());
        }
        if self.named_templates().next().is_none() && (chats || self.has_chat_template) {
            files.insert(TEMPLATE_FILE, self.template_sources[DEFAULT].as_bytes().into());
        }
        Ok(files.into_iter().collect())
    }

    pub fn save(&self, folder: &Path, chats: bool) -> Result<()> {
        for (name, contents) in self.files(chats)? {
            files::write(&folder.join(name), contents)?;
        }
        Ok(())
    }

    /// `tokenizer_config.json`, unless the model's own serves as it is.
    fn changed_config(&self) -> Option<Value> {
        let mut config = self.completed_config.clone().unwrap_or_else(|| self.config.clone());
        // Where this file lists the added tokens, transformers goes by it.
        if let Some(Value::Object(listed)) = config.get_mut("added_tokens_decoder") {
            let known = self.inner.get_added_tokens_decoder();
            listed.extend(self.added.iter().map(|id| (id.to_string(), json!(known.get(id)))));
        }
        self.put_templates_in(&mut config);
        // transformers records where the files lay, which is private, and of no use elsewhere.
        if let Value::Object(entries) = &mut config {
            let names_path = |key: &str| key.ends_with("_file") || key.ends_with("name_or_path");
            let is_absolute =
                |value: &Value| value.as_str().is_some_and(|text| Path::new(text).is_absolute());
            entries.retain(|key, value| !names_path(key) || !is_absolute(value));
        }
        (config != self.config).then_some(config)
    }

    /// Several templates are listed in `config`, where every version of transformers finds them, and which keeps the
    /// folder flat. One that has been replaced is removed, because llama.cpp's converter would prefer it.
    fn put_templates_in(&self, config: &mut Value) {
        if self.named_templates().next().is_some() {
            let entry = |(name, source)| json!({ "name": name, "template": source });
            config["chat_template"] = self.template_sources.iter().map(entry).collect();
        } else if template_files::stored(config) != self.template_sources
            && let Value::Object(entries) = config
        {
            entries.shift_remove("chat_template");
        }
    }

    pub fn token_count(&self) -> usize {
        self.inner.get_vocab_size(true)
    }

    /// A hash of the first `count` tokens and of how text is split. How the files are spelt does not change it.
    pub fn fingerprint(&self, count: usize) -> Result<u64> {
        let mut hash = Xxh3::new();
        for id in 0..count.min(self.token_count()) {
            hash.update(self.inner.id_to_token(id as u32).unwrap_or_default().as_bytes());
            hash.update(&[0]);
        }
        let probe = self.inner.encode(PROBE, true).map_err(Error::failure)?;
        for id in probe.get_ids() {
            hash.update(&id.to_le_bytes());
        }
        Ok(hash.digest())
    }
}
