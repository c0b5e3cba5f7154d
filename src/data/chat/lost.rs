//! Finds what a template leaves out of a chat.
//!
//! Each text of a copy of the chat is put between two numbered tags. A text has reached the model if both tags
//! show in what was rendered, with no fewer letters between them.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::abilities::{END_THINK, THINK};
use super::conversation::Conversation;
use super::fit::split_at_reasoning;
use crate::data::layout::{Chat, REASONING};
use crate::error::{Error, Result, quoted};

/// Tags are digits, which neither escaping nor a change of case alters.
const TAG: &str = "7310582946";
const NUMBER_DIGITS: usize = 7;
/// These keys say how a message is to be read, and need not show in the text.
const STRUCTURE: [&str; 3] = ["role", "weight", "tool_call_id"];
const OTHER_TEMPLATE: &str = "give a template that has a place for it in `data.chat_template`";

#[derive(Clone, PartialEq, Eq)]
enum Kind {
    Content,
    Reasoning,
    Call(usize),
    Key(String),
    Tool(usize),
}

/// One text that the user wrote.
struct Piece {
    kind: Kind,
    /// A tool belongs to no message.
    message: Option<usize>,
    letters: usize,
}

#[derive(Default)]
struct Tagger {
    pieces: Vec<Piece>,
    message: Option<usize>,
}

fn letters(text: &str) -> usize {
    text.chars().filter(|c| c.is_alphanumeric()).count()
}

impl Tagger {
    fn tagged(&mut self, kind: Kind, text: &str) -> String {
        let core = text.trim();
        if core.is_empty() {
            return text.to_owned();
        }
        let tag = format!("{TAG}{:0NUMBER_DIGITS$}", self.pieces.len());
        self.pieces.push(Piece { kind, message: self.message, letters: letters(core) });
        let start = text.len() - text.trim_start().len();
        format!("{}{tag}{core}{tag}{}", &text[..start], &text[start + core.len()..])
    }

    fn tag(&mut self, kind: Kind, value: Option<&mut Value>) {
        if let Some(Value::String(text)) = value {
            *text = self.tagged(kind, text);
        }
    }

    fn tag_answer(&mut self, content: &str) -> String {
        let Some((block, rest)) = split_at_reasoning(content) else {
            return self.tagged(Kind::Content, content);
        };
        let end = block.rfind(END_THINK).unwrap_or(block.len());
        let start = block.trim_start().strip_prefix(THINK).map_or(0, |inside| block.len() - inside.len());
        let reasoning = self.tagged(Kind::Reasoning, &block[start..end]);
        format!("{}{reasoning}{}{}", &block[..start], &block[end..], self.tagged(Kind::Content, rest))
    }

    fn tag_calls(&mut self, calls: &mut [Value]) {
        for (number, call) in calls.iter_mut().enumerate() {
            self.tag(Kind::Call(number), call.pointer_mut("/function/name"));
            match call.pointer_mut("/function/arguments") {
                Some(Value::Object(arguments)) if !arguments.is_empty() => {
                    let name = self.tagged(Kind::Call(number), "a");
                    arguments.insert(name, self.tagged(Kind::Call(number), "a").into());
                }
                other => self.tag(Kind::Call(number), other),
            }
        }
    }

    fn tag_message(&mut self, message: &mut Value) {
        let role = message["role"].as_str().unwrap_or_default().to_owned();
        for (key, value) in message.as_object_mut().into_iter().flatten() {
            match (key.as_str(), value) {
                ("content", Value::String(text)) if role == "assistant" => *text = self.tag_answer(text),
                ("content", value) => self.tag(Kind::Content, Some(value)),
                (REASONING, value) => self.tag(Kind::Reasoning, Some(value)),
                ("tool_calls", Value::Array(calls)) => self.tag_calls(calls),
                // A result's name repeats its call's.
                ("name", _) if role == "tool" || role == "ipython" => {}
                (key, _) if STRUCTURE.contains(&key) => {}
                (key, value) => self.tag(Kind::Key(key.to_owned()), Some(value)),
            }
        }
        // A system message may hold switches that the template reads and removes, such as `/no_think`.
        if role == "system" {
            let own = self.pieces.iter_mut().rev().take_while(|piece| piece.message == self.message);
            own.for_each(|piece| piece.letters = 0);
        }
    }

    fn tag_tool(&mut self, number: usize, tool: &mut Value) {
        let kind = || Kind::Tool(number);
        if tool.is_string() {
            return self.tag(kind(), Some(tool));
        }
        let function = if tool["function"].is_object() { &mut tool["function"] } else { tool };
        self.tag(kind(), function.get_mut("name"));
        self.tag(kind(), function.get_mut("description"));
        if let Some(Value::Object(properties)) = function.pointer_mut("/parameters/properties")
            && !properties.is_empty()
        {
            properties.insert(self.tagged(kind(), "a"), json!({ "type": "string", "description": "d" }));
        }
    }

    fn tag_chat(&mut self, mut chat: Chat) -> Chat {
        if let Some(Value::Array(tools)) = chat.variables.get_mut("tools") {
            for (number, tool) in tools.iter_mut().enumerate() {
                self.tag_tool(number, tool);
            }
        }
        for (index, message) in chat.messages.iter_mut().enumerate() {
            self.message = Some(index);
            self.tag_message(message);
        }
        chat
    }

    /// The numbers of the pieces that are whole in `text`.
    fn whole_in(&self, text: &str) -> Vec<usize> {
        let parts = text.split(TAG).skip(1);
        let parts: Vec<(usize, &str)> = parts
            .filter_map(|part| Some((part.get(..NUMBER_DIGITS)?.parse().ok()?, &part[NUMBER_DIGITS..])))
            .collect();
        let is_whole = |pair: &&[(usize, &str)]| {
            let (number, between) = pair[0];
            pair[1].0 == number
                && self.pieces.get(number).is_some_and(|piece| letters(between) >= piece.letters)
        };
        parts.windows(2).filter(is_whole).map(|pair| pair[0].0).collect()
    }
}

/// Refuses a chat unless each of `answers` is whole after its prompt, and all before it is in some prompt.
///
/// A template may drop the reasoning of a turn that is not trained, as it does in serving. Returns whether it has.
pub fn check_nothing_is_lost(conversation: &Conversation, answers: &[usize]) -> Result<bool> {
    let Conversation { template, ending, chat, .. } = conversation;
    let Some(&last) = answers.last() else { return Ok(false) };
    let mut tagger = Tagger::default();
    let tagged = Conversation::new(template, ending, tagger.tag_chat(chat.clone()));
    let mut is_seen = vec![false; tagger.pieces.len()];
    let mut from = 0;
    for &index in answers {
        let exchange = |before: Vec<usize>| {
            let prompt = tagged.render(&before, &[], true)?;
            tagged.answer(&before, &prompt, index).map(|answer| (prompt, answer))
        };
        let (prompt, answer) =
            exchange(tagged.excerpt(from, index)).or_else(|_| exchange((0..index).collect()))?;
        // A trained answer counts only where it is trained, and not in a later prompt.
        let is_context = |number: &usize| {
            tagger.pieces[*number].message.is_none_or(|message| answers.binary_search(&message).is_err())
        };
        for number in
            tagger.whole_in(&prompt).into_iter().filter(is_context).chain(tagger.whole_in(&answer.text))
        {
            is_seen[number] = true;
        }
        from = index;
    }
    let unseen = tagger.pieces.iter().zip(is_seen).filter(|(_, is_seen)| !is_seen).map(|(piece, _)| piece);
    let lost: Vec<&Piece> = unseen.filter(|piece| piece.message <= Some(last)).collect();
    check_keys(conversation, last, &lost)?;
    let is_excused = |piece: &Piece| {
        let is_context = piece.message.is_some_and(|message| answers.binary_search(&message).is_err());
        piece.kind == Kind::Reasoning && is_context
    };
    match lost.iter().find(|piece| !is_excused(piece)) {
        Some(piece) => Err(explain(piece, conversation)),
        None => Ok(!lost.is_empty()),
    }
}

/// Refuses the keys of messages, up to `last`, that neither we nor the template know.
fn check_keys(conversation: &Conversation, last: usize, lost: &[&Piece]) -> Result<()> {
    let mut keys = BTreeSet::new();
    for piece in lost {
        if let Kind::Key(key) = &piece.kind {
            keys.insert(key.as_str());
        }
    }
    for (key, value) in conversation.chat.messages[..=last].iter().filter_map(Value::as_object).flatten() {
        let is_known = key == "tool_calls" || STRUCTURE.contains(&key.as_str());
        if !value.is_string() && !is_known && !conversation.template.mentions_key(key) {
            keys.insert(key);
        }
    }
    if keys.is_empty() {
        return Ok(());
    }
    let cause = format!("its messages have keys that the chat template does not read: {}", quoted(&keys));
    let hint = format!(
        "move their text into `content`; or, if they mean nothing for training, add under [data]:\n  ignored_keys = {}",
        json!(keys)
    );
    Err(Error::input(cause, hint))
}

fn explain(piece: &Piece, Conversation { template, chat, .. }: &Conversation) -> Error {
    let has_switch =
        template.mentions("enable_thinking") && chat.variables.get("enable_thinking") != Some(&json!(true));
    let message = piece.message.map_or(&Value::Null, |index| &chat.messages[index]);
    let role = message["role"].as_str().unwrap_or_default();
    let of_message = format!("{} ({role})", chat.name_of(piece.message.unwrap_or(0)));
    let (what, remedy) = match &piece.kind {
        Kind::Tool(number) => {
            (format!("some of tool {} in this row's `tools`", number + 1), "take it out of the data")
        }
        Kind::Call(0) => (format!("the `tool_calls` of {of_message}"), "take them out of the data"),
        Kind::Call(number) => (
            format!("call {} of {of_message}", number + 1),
            "give each call a turn of its own, followed by its result",
        ),
        Kind::Reasoning if has_switch => (
            format!("the reasoning of {of_message}"),
            "set `enable_thinking = true` in `data.chat_template_kwargs`",
        ),
        Kind::Reasoning if message[REASONING].is_string() => (
            format!("the reasoning of {of_message}"),
            "train a model that reasons, such as Qwen3; or start the answer's text with it, between <think> tags; \
             or leave it out with `data.ignored_keys = [\"reasoning_content\"]`",
        ),
        Kind::Reasoning => {
            (format!("text before the </think> of {of_message}"), "keep one <think> block, at its start")
        }
        _ if !message["tool_calls"].is_null() => {
            (format!("the text beside the calls of {of_message}"), "take that text out of the data")
        }
        _ => {
            (format!("some or all of {of_message}"), "move its text into a message that the template writes")
        }
    };
    Error::input(format!("the chat template leaves out {what}"), format!("{OTHER_TEMPLATE}; or {remedy}"))
}
