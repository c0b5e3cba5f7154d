//! Writes a tokenizer's files beside an adapter or a merged model.

use std::path::Path;

use serde_json::{Value, json};

use super::load::{SETTINGS_FILES, TEMPLATE_FILE, TOKENIZER_FILE, Tokenizer};
use crate::error::Result;
use crate::files;

impl Tokenizer {
    /// With `chats`, the default template is saved too, because whoever uses the result needs it.
    pub fn save(&self, folder: &Path, chats: bool) -> Result<()> {
        for (name, path) in &self.sources {
            files::copy(path, &folder.join(name))?;
        }
        if self.sources[0].0 != TOKENIZER_FILE {
            files::write_json(&folder.join(TOKENIZER_FILE), &self.inner)?;
        }
        if let Some(config) = &self.completed_config {
            files::write_json(&folder.join(SETTINGS_FILES[0]), config)?;
        }
        self.save_added(folder)?;
        if let Ok(template) = self.chat_template()
            && (chats || self.has_chat_template)
        {
            files::write(&folder.join(TEMPLATE_FILE), &template.source)?;
        }
        Ok(())
    }

    /// Brings the copies of the model's files in `folder` up to date.
    fn save_added(&self, folder: &Path) -> Result<()> {
        if self.added.is_empty() {
            return Ok(());
        }
        files::write_json(&folder.join(TOKENIZER_FILE), &self.inner)?;
        // Where this file lists the added tokens, transformers goes by it.
        let path = folder.join("tokenizer_config.json");
        let mut config: Value = if path.is_file() { files::read_json(&path)? } else { Value::Null };
        let Some(Value::Object(listed)) = config.get_mut("added_tokens_decoder") else { return Ok(()) };
        let known = self.inner.get_added_tokens_decoder();
        listed.extend(self.added.iter().map(|id| (id.to_string(), json!(known.get(id)))));
        files::write_json(&path, &config)
    }
}
