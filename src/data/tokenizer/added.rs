//! Tokens that a recipe adds to a model's tokenizer.

use std::path::Path;

use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::TOKENIZER_FILE;
use crate::data::Tokenizer;
use crate::error::{Error, Result};
use crate::files;

impl Tokenizer {
    /// Makes each of `tokens` a special token with one id, and returns how many rows a table needs for them.
    pub fn add(&mut self, tokens: &[String]) -> Result<usize> {
        let refuse = |token: &str, cause: &str| {
            Error::input(
                format!("the token {} {cause}", json!(token)),
                "list distinct texts, such as \"<tool>\"",
            )
        };
        for (index, token) in tokens.iter().enumerate() {
            if token.is_empty() || tokens[..index].contains(token) {
                return Err(refuse(token, "is empty, or is listed twice"));
            }
        }
        let special = tokens.iter().map(|token| AddedToken::from(token, true));
        self.inner
            .add_special_tokens(special)
            .map_err(|cause| Error::failure(format!("cannot add tokens: {cause}")))?;
        for token in tokens {
            self.added.push(self.inner.token_to_id(token).ok_or_else(|| refuse(token, "cannot be added"))?);
        }
        Ok(self.added.iter().max().map_or(0, |last| *last as usize + 1))
    }

    /// Brings the copies of the model's files in `folder` up to date.
    pub fn save_added(&self, folder: &Path) -> Result<()> {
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
