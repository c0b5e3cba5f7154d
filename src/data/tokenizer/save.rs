//! A tokenizer's files, for an adapter or a merged model. They give training's ids both to transformers and to a
//! program that reads only `tokenizer.json`.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use tokenizers::ModelWrapper;

use super::class::{self, Class, GENERIC_NAME};
use super::declared::SpecialTokens;
use super::load::Tokenizer;
use super::sources::{CONFIG_FILE, TOKENIZER_FILE, contents_of};
use super::template_files::{self, DEFAULT, TEMPLATE_FILE};
use crate::error::Result;
use crate::files::{self, json_text, read_json};

const SENTENCEPIECE_FILE: &str = "tokenizer.model";

/// A file's name and its contents.
pub type TextFile<'a> = (&'static str, Cow<'a, [u8]>);

impl Tokenizer {
    /// An adapter's files. With `chats`, the default template is among them, because whoever uses the result needs it.
    pub fn files(&self, chats: bool) -> Result<Vec<TextFile<'_>>> {
        self.files_with(self.saved_config(), chats)
    }

    /// Writes a merged model's files, with what llama.cpp's converter reads.
    pub fn save(&self, folder: &Path, chats: bool) -> Result<()> {
        let mut config = self.saved_config();
        let imposed = class::imposed_name(&self.sources.model_config);
        // The converter goes by the name of the class where transformers disregards it.
        if imposed.is_some()
            && let Some(path) = self.base.local(CONFIG_FILE)
            && let name @ Value::String(_) = &read_json::<Value>(&path)?["tokenizer_class"]
        {
            config["tokenizer_class"] = name.clone();
        }
        if let Some(imposed) = imposed
            && Class::named(imposed).is_some_and(|class| !class.suits(&self.inner))
        {
            tracing::warn!(
                "`AutoTokenizer` loads this type of model with {imposed}, which garbles text with this vocabulary; \
                 use `{GENERIC_NAME}.from_pretrained`"
            );
        }
        if let Some(path) = self.sentencepiece_file() {
            files::write(&folder.join(SENTENCEPIECE_FILE), contents_of(&path)?)?;
        }
        for (name, contents) in self.files_with(config, chats)? {
            files::write(&folder.join(name), contents)?;
        }
        Ok(())
    }

    fn is_sentencepiece(&self) -> bool {
        matches!(self.inner.get_model(), ModelWrapper::BPE(bpe) if bpe.byte_fallback)
    }

    /// The base's `tokenizer.model`. The merged model is whole without it, so a failed download does not stop it.
    fn sentencepiece_file(&self) -> Option<PathBuf> {
        if !self.is_sentencepiece() {
            return None;
        }
        self.base.optional(SENTENCEPIECE_FILE).unwrap_or_else(|error| {
            tracing::warn!("llama.cpp's converter may need {SENTENCEPIECE_FILE}, which is left out: {error}");
            None
        })
    }

    fn files_with(&self, config: Value, chats: bool) -> Result<Vec<TextFile<'_>>> {
        let mut files = BTreeMap::from_iter(self.source_files());
        if self.is_changed {
            files.insert(TOKENIZER_FILE, json_text(&self.inner)?.into_bytes().into());
        }
        if config != self.sources.config {
            files.insert(CONFIG_FILE, json_text(&config)?.into_bytes().into());
        }
        if self.named_templates().next().is_none() && (chats || self.has_chat_template) {
            files.insert(TEMPLATE_FILE, self.template_sources[DEFAULT].as_bytes().into());
        }
        Ok(files.into_iter().collect())
    }

    fn saved_config(&self) -> Value {
        let mut entries = self.sources.config.as_object().cloned().unwrap_or_default();
        // transformers records where the files lay, which is private, and of no use elsewhere.
        let names_path = |key: &str| key.ends_with("_file") || key.ends_with("name_or_path");
        let is_absolute = |value: &Value| value.as_str().is_some_and(|text| Path::new(text).is_absolute());
        entries.retain(|key, value| !names_path(key) || !is_absolute(value));
        // These name files that were not used, and are not saved.
        entries.shift_remove("auto_map");
        entries.shift_remove("fast_tokenizer_files");
        self.put_templates_in(&mut entries);

        let mut config = Value::Object(entries);
        // An adapter's folder has no `config.json`, by which transformers would pick the class.
        config["tokenizer_class"] = self.class_name.as_str().into();
        // llama.cpp's converter finds the tokens that `tokenizer.model` lacks only in the config.
        if config["added_tokens_decoder"].is_object() || self.is_sentencepiece() {
            self.list_added_tokens(&mut config);
        }
        self.name_special_tokens(&mut config);
        config
    }

    /// Where the config lists the added tokens, transformers goes by it.
    fn list_added_tokens(&self, config: &mut Value) {
        config["added_tokens_decoder"] = json!(BTreeMap::from_iter(self.inner.get_added_tokens_decoder()));
    }

    /// Adds those of the template's variables that transformers would not find.
    fn name_special_tokens(&self, config: &mut Value) {
        let class = Class::named(&self.class_name).unwrap_or(Class::Generic);
        let found = SpecialTokens::read(class, config, &self.sources.special_map);
        for (name, text) in &self.named_tokens {
            if found.text_of(name) != text.as_str() {
                config[name] = text.clone();
            }
        }
    }

    /// Several templates are listed in the config, where every version of transformers finds them, and which keeps
    /// the folder flat. One that has been replaced is removed, because llama.cpp's converter would prefer it.
    fn put_templates_in(&self, config: &mut Map<String, Value>) {
        if self.named_templates().next().is_some() {
            let entry = |(name, source)| json!({ "name": name, "template": source });
            config.insert("chat_template".to_owned(), self.template_sources.iter().map(entry).collect());
        } else if template_files::stored(&self.sources.config) != self.template_sources {
            config.shift_remove("chat_template");
        }
    }
}
