//! Makes other programs begin a prompt with the tokens that training began it with.

use super::container::Metadata;
use super::splitting::{Prefix, Splitting};
use super::template::{self, Frame};
use crate::data::{Prompting, Tokenizer};
use crate::error::{Error, Result};

/// For a run whose rows were no chats.
const RAW_JINJA: &str = "{% for message in messages %}{{ message['content'] }}{% endfor %}";
const RAW_GO: &str = "{{ .Prompt }}";

pub struct Prompts {
    /// Whether the program is to put BOS before each prompt.
    adds_bos: bool,
    /// Whether it is to put a space before text: at the start, and after each special token.
    adds_spaces: bool,
    jinja: String,
    /// Ollama's template.
    pub go: String,
}

impl Prompts {
    /// `splitting` is `None` where another file has the tokenizer, with that tokenizer's own habits.
    pub fn new(tokenizer: &Tokenizer, prompting: &Prompting, splitting: Option<Splitting>) -> Result<Self> {
        let bos = match tokenizer.leading_tokens() {
            [] => None,
            [bos] => tokenizer.definition().id_to_token(*bos),
            _ => {
                let cause = "the tokenizer puts several tokens before a text, and llama.cpp can put one";
                return Err(Error::input(cause, "use `peft merge --format safetensors`"));
            }
        };
        let prefix = if let Some(Splitting::Pieces(prefix)) = splitting { prefix } else { Prefix::Never };
        if !prompting.chat {
            let (adds_bos, adds_spaces) = (bos.is_some(), prefix != Prefix::Never);
            return Ok(Self { adds_bos, adds_spaces, jinja: RAW_JINJA.to_owned(), go: RAW_GO.to_owned() });
        }
        // A chat has only the BOS that its template writes.
        let opening = tokenizer.render_prompt(&[("user", "a")])?;
        let bos = bos.filter(|bos| opening.starts_with(bos));
        // llama.cpp cannot put a space at the start alone, so the templates do.
        let needs_space =
            prefix == Prefix::AtStart && !opening.starts_with(' ') && !starts_with_added(tokenizer, &opening);
        let (space, jinja_space) = if needs_space { (" ", "{{ ' ' }}") } else { ("", "") };
        let render = |turns: &[template::Turn]| {
            let text = tokenizer.render_prompt(turns)?;
            Ok(format!("{space}{}", bos.as_ref().and_then(|bos| text.strip_prefix(bos)).unwrap_or(&text)))
        };
        let frame = Frame::derive(&render)?;
        if let Some(case) = frame.first_difference(&render) {
            tracing::warn!("the Modelfile's template gives another prompt than the chat template for {case}");
        }
        Ok(Self {
            adds_bos: bos.is_some(),
            adds_spaces: prefix == Prefix::Always,
            jinja: format!("{jinja_space}{}", tokenizer.template_source()?),
            go: frame.to_go(prompting.system.as_deref()),
        })
    }

    pub fn describe_template(&self, metadata: &mut Metadata) {
        metadata.set("tokenizer.chat_template", self.jinja.as_str());
    }

    pub fn describe(&self, metadata: &mut Metadata) {
        metadata.set("tokenizer.ggml.add_bos_token", self.adds_bos);
        metadata.set("tokenizer.ggml.add_eos_token", false);
        metadata.set("tokenizer.ggml.add_space_prefix", self.adds_spaces);
        self.describe_template(metadata);
    }
}

fn starts_with_added(tokenizer: &Tokenizer, text: &str) -> bool {
    tokenizer.definition().get_added_tokens_decoder().values().any(|token| text.starts_with(&token.content))
}
