//! Tokens that a recipe adds to a model's tokenizer.

use serde_json::json;
use tokenizers::AddedToken;

use super::load::Tokenizer;
use crate::error::{Error, Result};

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
        self.is_changed |= !tokens.is_empty();
        for token in tokens {
            self.added.push(self.inner.token_to_id(token).ok_or_else(|| refuse(token, "cannot be added"))?);
        }
        Ok(self.added.iter().max().map_or(0, |last| *last as usize + 1))
    }
}
