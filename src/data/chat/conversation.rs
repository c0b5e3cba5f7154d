//! One chat under one template, ready to be rendered many times, whole or in part.

use std::ops::Range;

use serde_json::Value;

use super::ending::Ending;
use super::probe::MARK;
use super::template::{ChatTemplate, refusal};
use crate::data::jinja::{ChatRenderer, Message};
use crate::data::layout::{Chat, common_len};
use crate::error::Result;

pub struct Conversation<'a> {
    pub(super) template: &'a ChatTemplate,
    pub ending: &'a Ending,
    pub chat: Chat,
    renderer: ChatRenderer<'a>,
    messages: Vec<Message>,
}

impl<'a> Conversation<'a> {
    /// `chat` has been fitted to the template.
    pub fn new(template: &'a ChatTemplate, ending: &'a Ending, chat: Chat) -> Self {
        let messages = chat.messages.iter().map(|message| Message::new(&template.spell(message))).collect();
        Self { template, ending, renderer: template.renderer(&chat), messages, chat }
    }

    /// The messages at `indices`, and then those of `more`.
    pub(super) fn render(&self, indices: &[usize], more: &[&Value], prompting: bool) -> Result<String> {
        let own = indices.iter().map(|index| self.messages[*index].clone());
        let more = more.iter().map(|message| Message::new(&self.template.spell(message)));
        self.renderer.render(own.chain(more).collect(), prompting).map_err(refusal)
    }

    /// The first `count` messages. With `prompting`, that is what serving sends for the next.
    pub fn text(&self, count: usize, prompting: bool) -> Result<String> {
        self.renderer.render(self.messages[..count].to_vec(), prompting).map_err(refusal)
    }

    /// Where the content of message `index` lies in [`Self::text`] of the same arguments, if it is there.
    pub fn content_in(&self, count: usize, prompting: bool, index: usize) -> Result<Option<Range<usize>>> {
        let text = self.text(count, prompting)?;
        let mut message = self.chat.messages[index].clone();
        message["content"] = MARK.into();
        let mut messages = self.messages[..count].to_vec();
        messages[index] = Message::new(&message);
        let marked = self.renderer.render(messages, prompting).map_err(refusal)?;
        Ok(marked.split_once(MARK).map(|(before, after)| {
            let start = common_len(text.chars(), before.chars());
            start..text.len() - common_len(text[start..].chars().rev(), after.chars().rev())
        }))
    }

    /// The messages that stand for all before `index`, where those before `from` have been seen already.
    ///
    /// They are the chat's opening, the last question before `from`, and all from there on. Templates treat the
    /// first two in ways of their own, and this order keeps their roles in turn.
    pub(super) fn excerpt(&self, from: usize, index: usize) -> Vec<usize> {
        let is_question = |at: &usize| self.chat.messages[*at]["role"] == "user";
        let opening = (0..from).find(is_question).unwrap_or(from);
        (0..opening).chain((0..from).rfind(is_question)).chain(from..index).collect()
    }
}
