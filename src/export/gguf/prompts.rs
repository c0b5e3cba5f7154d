//! Makes other programs begin a prompt with the tokens that training began it with.

use super::container::Metadata;
use super::splitting::{Prefix, Splitting};
use super::template::{self, Frame};
use crate::data::tokenizer::with_prelude;
use crate::data::{Prompting, Tokenizer};
use crate::error::{Error, Result};
use crate::run::served::named_template;

/// For a run whose rows were no chats.
const RAW_JINJA: &str = "{% for message in messages %}{{ message['content'] }}{% endfor %}";
const RAW_GO: &str = "{{ .Prompt }}";

pub struct Prompts {
    /// Whether the program is to put BOS before each prompt.
    adds_bos: bool,
    /// Whether it is to put a space before text: at the start, and after each special token.
    adds_spaces: bool,
    jinja: String,
    /// Further templates with their names. llama.cpp takes `tool_use` for a request that has tools.
    named: Vec<(String, String)>,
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
            return Ok(Self {
                adds_bos: bos.is_some(),
                adds_spaces: prefix != Prefix::Never,
                jinja: RAW_JINJA.to_owned(),
                named: Vec::new(),
                go: RAW_GO.to_owned(),
            });
        }
        // A chat has only the BOS that its template writes.
        let arguments = &prompting.chat_template_kwargs;
        let opening = tokenizer.render_prompt(&[("user", "a")], arguments)?;
        let bos = bos.filter(|bos| opening.starts_with(bos));
        // llama.cpp cannot put a space at the start alone, so the templates do.
        let needs_space =
            prefix == Prefix::AtStart && !opening.starts_with(' ') && !starts_with_added(tokenizer, &opening);
        let (space, jinja_space) = if needs_space { (" ", "{{ ' ' }}") } else { ("", "") };
        let render = |turns: &[template::Turn]| {
            let text = tokenizer.render_prompt(turns, arguments)?;
            Ok(format!("{space}{}", bos.as_ref().and_then(|bos| text.strip_prefix(bos)).unwrap_or(&text)))
        };
        let frame = Frame::derive(&render)?;
        if let Some(case) = frame.first_difference(&render) {
            tracing::warn!("the Modelfile's template gives another prompt than the chat template for {case}");
        }
        let start = format!("{jinja_space}{}", thinking_as_trained(tokenizer, prompting));
        let mut named = Vec::new();
        for (name, source) in tokenizer.named_templates() {
            named.push((key_of(name), format!("{start}{}", named_template(name, source, prompting))));
        }
        // llama.cpp refuses a file that has a key twice.
        named.sort();
        named.dedup_by(|later, earlier| later.0 == earlier.0);
        Ok(Self {
            adds_bos: bos.is_some(),
            adds_spaces: prefix == Prefix::Always,
            jinja: format!("{start}{}", with_prelude(tokenizer.template_source()?, prompting)),
            named,
            go: frame.to_go(prompting.system.as_deref()),
        })
    }

    pub fn describe_template(&self, metadata: &mut Metadata) {
        metadata.set("tokenizer.chat_template", self.jinja.as_str());
        for (name, source) in &self.named {
            metadata.set(format!("tokenizer.chat_template.{name}"), source.as_str());
        }
        if !self.named.is_empty() {
            let names: Vec<_> = self.named.iter().map(|(name, _)| name.as_str()).collect();
            metadata.set("tokenizer.chat_templates", names);
        }
    }

    pub fn describe(&self, metadata: &mut Metadata) {
        metadata.set("tokenizer.ggml.add_bos_token", self.adds_bos);
        metadata.set("tokenizer.ggml.add_eos_token", false);
        metadata.set("tokenizer.ggml.add_space_prefix", self.adds_spaces);
        self.describe_template(metadata);
    }
}

/// llama.cpp and Ollama always pass `enable_thinking`, so a template cannot tell their default from a client's wish.
fn thinking_as_trained(tokenizer: &Tokenizer, prompting: &Prompting) -> String {
    let Some(thinks) = tokenizer.trained_thinking(prompting) else { return String::new() };
    format!(
        "{{%- if not override_thinking %}}\n    {{%- set enable_thinking = {thinks} %}}\n{{%- endif %}}\n"
    )
}

/// A template's name as llama.cpp's converter puts it in a key.
fn key_of(name: &str) -> String {
    name.replace(|one: char| !one.is_ascii_alphanumeric(), "_")
}

fn starts_with_added(tokenizer: &Tokenizer, text: &str) -> bool {
    tokenizer.definition().get_added_tokens_decoder().values().any(|token| text.starts_with(&token.content))
}
