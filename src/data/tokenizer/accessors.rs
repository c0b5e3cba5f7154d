//! What another program needs to know of a tokenizer, to split text and to prompt as training did.

use serde_json::{Map, Value};

use super::load::Tokenizer;
use super::save::TextFile;
use crate::data::layout::{Chat, turn};
use crate::data::prompting::Prompting;
use crate::error::Result;

/// The template argument that llama.cpp and Ollama always pass, and as true unless they are told otherwise.
const THINKING: &str = "enable_thinking";

impl Tokenizer {
    /// This includes the tokens that the recipe adds.
    pub fn definition(&self) -> &tokenizers::Tokenizer {
        &self.inner
    }

    /// The files that it was loaded from, unchanged.
    pub fn source_files(&self) -> impl Iterator<Item = TextFile<'_>> {
        self.sources.files.iter().map(|(name, contents)| (*name, contents.into()))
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
    pub fn render_prompt(&self, turns: &[(&str, &str)], arguments: &Map<String, Value>) -> Result<String> {
        let mut chat = Chat::new(turns.iter().map(|(role, content)| turn(role, content)).collect());
        chat.variables.extend(arguments.clone());
        self.chat_template()?.render(&chat, &chat.messages, true)
    }

    /// The plain text that ends an answer, where the run's chat template writes such text.
    pub fn closer(&self, prompting: &Prompting) -> Option<String> {
        if !prompting.chat {
            return None;
        }
        self.ordinary_closing().filter(|closer| !closer.trim().is_empty())
    }

    /// The `enable_thinking` that gives training's prompt, where a server's own default might give another.
    pub fn trained_thinking(&self, prompting: &Prompting) -> Option<bool> {
        let trained = &prompting.chat_template_kwargs;
        if let Some(given) = trained.get(THINKING) {
            return given.as_bool();
        }
        let mut served = trained.clone();
        served.insert(THINKING.to_owned(), true.into());
        let render = |arguments| self.render_prompt(&[("user", "a")], arguments).ok();
        (render(trained) != render(&served)).then_some(false)
    }
}
