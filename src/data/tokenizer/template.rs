//! Renders conversations, and finds the assistant's turns in the text of any template.
//!
//! A shorter conversation need not render as a prefix of a longer one. So an answer is found by
//! rendering the whole conversation again with a mark in its place, and seeing what changed.

use std::ops::Range;

use jiff::civil::Date;
use serde_json::{Map, Value};

use crate::data::jinja::Template;
use crate::data::layout::reader::turn;
use crate::error::{Error, Result};

/// For a model that has no template. It uses only ordinary text, BOS and EOS.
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

/// Private-use characters, which templates neither strip nor look for.
const MARK: &str = "\u{f8f0}\u{f8f1}\u{f8f2}";

#[derive(Debug, Clone)]
pub struct Chat {
    pub messages: Vec<Value>,
    /// The turns before this one are a prompt, and never trained as answers.
    pub context_turns: usize,
    /// More for the template: `tools`, and `chat_template_kwargs`.
    pub variables: Map<String, Value>,
}

impl Chat {
    pub fn new(messages: Vec<Value>) -> Self {
        Self { messages, context_turns: 0, variables: Map::new() }
    }

    pub fn system(&self) -> Option<&str> {
        self.messages.first().filter(|first| first["role"] == "system")?["content"].as_str()
    }

    /// A question and `answer`, by which to learn a template's habits.
    pub fn probe(answer: &str) -> Self {
        Self::new(vec![turn("user", "a"), turn("assistant", answer)])
    }

    /// Adds a system turn, unless there is one.
    pub fn default_system(&mut self, content: &str) {
        if self.system().is_none() && !content.is_empty() {
            self.messages.insert(0, turn("system", content));
            self.context_turns += 1;
        }
    }
}

pub struct ChatTemplate {
    pub source: String,
    template: Template,
    /// `bos_token`, `eos_token` and their like.
    pub specials: Map<String, Value>,
    pub has_tools: bool,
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
        let template = Self { source, template, specials, has_tools: false };
        Ok(Self { has_tools: template.writes_tools(), ..template })
    }

    /// With `prompting`, the text ends where the assistant is to go on.
    pub fn render(&self, chat: &Chat, messages: &[Value], prompting: bool) -> Result<String> {
        let mut variables = self.specials.clone();
        variables.extend(["tools", "documents"].map(|name| (name.to_owned(), Value::Null)));
        variables.extend(chat.variables.clone());
        variables.insert("messages".to_owned(), messages.into());
        variables.insert("add_generation_prompt".to_owned(), prompting.into());
        self.template.render(&variables).map_err(|cause| {
            let hint = "change the conversation, or give another template in `data.chat_template`";
            Error::input(format!("the chat template refuses this conversation: {cause}"), hint)
        })
    }

    /// What it writes after an answer, short of EOS and of white space at the end.
    pub fn closing(&self) -> String {
        let round = Chat::probe(MARK);
        let text = self.render(&round, &round.messages, false).unwrap_or_default();
        let after = text.split_once(MARK).map_or("", |(_, after)| after);
        let eos = self.specials.get("eos_token").and_then(Value::as_str);
        eos.and_then(|eos| after.split(eos).next()).unwrap_or(after).trim_end().to_owned()
    }

    /// Where the content of message `index` lies in `text`, the whole conversation.
    pub fn content(&self, chat: &Chat, text: &str, index: usize) -> Result<Range<usize>> {
        let mut marked = chat.messages.clone();
        marked[index] = turn(chat.messages[index]["role"].as_str().unwrap_or_default(), MARK);
        let marked = self.render(chat, &marked, false)?;
        let Some((before, after)) = marked.split_once(MARK) else {
            let cause = format!("the chat template leaves out message {} of this conversation", index + 1);
            return Err(Error::input(cause, "give another template in `data.chat_template`"));
        };
        let start = common_len(text.chars(), before.chars());
        Ok(start..text.len() - common_len(text[start..].chars().rev(), after.chars().rev()))
    }

    /// Where the assistant's turn `index` lies in `text`, the whole conversation: from the end of its
    /// header to the end of its content. `earliest` is where the previous answer ended.
    pub fn locate(&self, chat: &Chat, text: &str, index: usize, earliest: usize) -> Result<Range<usize>> {
        let Range { start: content_start, end } = self.content(chat, text, index)?;
        if index == 0 {
            return Ok(content_start..end);
        }
        // What the template writes between its generation prompt and the content is the model's to say.
        let prompt = self.render(chat, &chat.messages[..index], true)?;
        let start = if text[..content_start].starts_with(&prompt) {
            prompt.len()
        } else {
            let unprompted = self.render(chat, &chat.messages[..index], false)?;
            let header = &prompt[common_len(prompt.chars(), unprompted.chars())..];
            let found = text.get(earliest..content_start).and_then(|lead| lead.rfind(header));
            found.map_or(content_start, |at| earliest + at + header.len())
        };
        Ok(start..end)
    }
}

/// The length in bytes of what two runs of characters start with in common.
pub fn common_len(a: impl Iterator<Item = char>, b: impl Iterator<Item = char>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum()
}
