//! What another program needs to know of a tokenizer, to split text and to prompt as training did.

use super::load::Tokenizer;
use crate::data::layout::{Chat, turn};
use crate::error::Result;

impl Tokenizer {
    /// This includes the tokens that the recipe adds.
    pub fn definition(&self) -> &tokenizers::Tokenizer {
        &self.inner
    }

    /// What it puts before a text that is no chat.
    pub fn leading_tokens(&self) -> &[u32] {
        &self.leading
    }

    /// The ids of `model.additional_tokens`.
    pub fn recipes_tokens(&self) -> &[u32] {
        &self.added
    }

    /// The id that a name such as `bos_token` has in the chat template.
    pub fn special(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(self.chat_template().ok()?.specials.get(name)?.as_str()?)
    }

    pub fn template_source(&self) -> Result<&str> {
        Ok(&self.chat_template()?.source)
    }

    /// The text that asks for the answer to `turns`, each a role and a content.
    pub fn render_prompt(&self, turns: &[(&str, &str)]) -> Result<String> {
        let chat = Chat::new(turns.iter().map(|(role, content)| turn(role, content)).collect());
        self.chat_template()?.render(&chat, &chat.messages, true)
    }
}
