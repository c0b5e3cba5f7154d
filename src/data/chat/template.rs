//! A chat template, compiled, with what it was found to hold.

use std::sync::OnceLock;

use jiff::civil::Date;
use serde_json::{Map, Value};

use super::abilities::Abilities;
use super::ending::{Ending, Vocabulary};
use super::probe::Prober;
use crate::data::jinja::{ChatRenderer, Template};
use crate::data::layout::Chat;
use crate::error::{Error, Result};

/// This is for a model that has no template. It uses only ordinary text, BOS and EOS.
pub const DEFAULT_TEMPLATE: &str = "\
{%- set headings = {'system': 'System', 'user': 'Instruction', 'assistant': 'Response'} %}
{{- bos_token if add_bos_token }}
{%- for message in messages %}
{%- if message.role not in headings or message.tool_calls %}
{{- raise_exception('this template has only system, user and assistant turns') }}
{%- endif %}
{{- '### ' + headings[message.role] + ':\\n' + message.content }}
{{- eos_token if message.role == 'assistant' else '\\n\\n' }}
{%- endfor %}
{{- '### Response:\\n' if add_generation_prompt }}";

pub struct ChatTemplate {
    pub source: String,
    template: Template,
    /// `bos_token`, `eos_token` and their like.
    pub specials: Map<String, Value>,
    pub has_tools: bool,
    pub(super) abilities: Abilities,
    ending: OnceLock<Ending>,
}

impl ChatTemplate {
    /// `today` is the date that it is told.
    pub fn new(source: String, specials: Map<String, Value>, today: Date) -> Result<Self> {
        let template = Template::for_chats(&source, today).map_err(|cause| {
            Error::input(
                format!("the chat template is not valid: {cause}"),
                "give a working one in `data.chat_template`",
            )
        })?;
        let abilities = Abilities::of(&source, Prober { template: &template, specials: &specials });
        let has_tools = abilities.has_tools;
        Ok(Self { source, template, specials, has_tools, abilities, ending: OnceLock::new() })
    }

    /// With `prompting`, the text ends where the assistant is to go on.
    pub fn render(&self, chat: &Chat, messages: &[Value], prompting: bool) -> Result<String> {
        self.renderer(chat).render_json(messages, prompting).map_err(refusal)
    }

    pub(super) fn renderer(&self, chat: &Chat) -> ChatRenderer<'_> {
        ChatRenderer::new(&self.template, &self.specials, &chat.variables)
    }

    /// The pieces of its source that are not comments.
    fn code(&self) -> impl Iterator<Item = &str> {
        self.source.split("{#").map(|piece| piece.split_once("#}").map_or(piece, |(_, code)| code))
    }

    /// Whether its code has `name` as a word, as it must to read an argument of that name.
    pub fn mentions(&self, name: &str) -> bool {
        self.code().flat_map(|code| code.split(|c: char| !is_of_name(c))).any(|word| word == name)
    }

    /// Whether its code has `name` as an attribute or in quotes, as it must to read a message's key.
    pub(super) fn mentions_key(&self, name: &str) -> bool {
        let is_key = |code: &str, at: usize| {
            code[..at].ends_with(['.', '"', '\'']) && !code[at + name.len()..].starts_with(is_of_name)
        };
        self.code().any(|code| code.match_indices(name).any(|(at, _)| is_key(code, at)))
    }

    /// How it ends an answer. A template belongs to one tokenizer, so `vocabulary` is asked for only once.
    pub fn ending(&self, vocabulary: impl FnOnce() -> Vocabulary) -> &Ending {
        let prober = Prober { template: &self.template, specials: &self.specials };
        self.ending.get_or_init(|| Ending::of(prober, self.has_tools, &vocabulary()))
    }
}

fn is_of_name(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

pub(super) fn refusal(cause: String) -> Error {
    let hint =
        "change the conversation or any `data.system`, or give another template in `data.chat_template`";
    Error::input(format!("the chat template refuses this conversation: {cause}"), hint)
}
