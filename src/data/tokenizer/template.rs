//! Renders conversations, and finds the assistant's turns in the text of any template.
//!
//! A shorter conversation need not render as a prefix of a longer one. So an answer is found by
//! rendering the whole conversation again with a mark in its place, and seeing what changed.

use std::ops::Range;

use jiff::civil::Date;
use serde_json::{Map, Value, json};

use crate::data::jinja::Template;
use crate::data::layout::{Chat, common_len, turn};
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

/// These are private-use characters, which templates neither strip nor look for.
const MARK: &str = "\u{f8f0}\u{f8f1}\u{f8f2}";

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
        let mut template = Self { source, template, specials, has_tools: false };
        template.has_tools = template.writes_tools();
        Ok(template)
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

    fn writes_tools(&self) -> bool {
        let call = json!({ "name": "f", "description": "d", "arguments": {} });
        let tool =
            json!({ "name": "f", "description": "d", "parameters": { "type": "object", "properties": {} } });
        let mut chat = Chat::probe("");
        // Mistral's templates ask for an id of nine characters.
        chat.messages[1]["tool_calls"] = json!([{ "id": "123456789", "type": "function", "function": call }]);
        chat.variables.insert("tools".to_owned(), json!([{ "type": "function", "function": tool }]));
        let Ok(text) = self.render(&chat, &chat.messages, false) else { return false };
        self.check_call(&chat, &text, 1).is_ok() && self.check_tool_list(&chat, &text).is_ok()
    }

    /// Refuses a conversation whose `text` would be the same without the tool calls of message `index`.
    pub fn check_call(&self, chat: &Chat, text: &str, index: usize) -> Result<()> {
        let mut without = chat.clone();
        without.messages[index].as_object_mut().and_then(|message| message.shift_remove("tool_calls"));
        self.check_differs(&without, text, &format!("the `tool_calls` of message {}", index + 1))
    }

    /// Refuses a conversation whose `text` would be the same without its tools.
    pub fn check_tool_list(&self, chat: &Chat, text: &str) -> Result<()> {
        if chat.tools().is_none() {
            return Ok(());
        }
        let mut without = chat.clone();
        without.variables.remove("tools");
        self.check_differs(&without, text, "this row's `tools`")
    }

    fn check_differs(&self, without: &Chat, text: &str, what: &str) -> Result<()> {
        match self.render(without, &without.messages, false) {
            Ok(same) if same == text => Err(Error::input(
                format!("the chat template ignores {what}"),
                "give a template that has tools in `data.chat_template`, or take them out of the data",
            )),
            _ => Ok(()),
        }
    }
}
