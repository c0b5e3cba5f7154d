//! The one token that ends an answer under a template.

use serde_json::Value;

use super::probe::{MARK, Prober, SHORT_ID, calls, question, result, tools};
use crate::data::layout::{common_len, turn};

/// The texts of a tokenizer's tokens that can end an answer.
pub struct Vocabulary {
    /// Those that the model's files call an end of text.
    pub end_tokens: Vec<String>,
    pub added_tokens: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Ending {
    /// The model's end tokens, and those with which the template ends an answer or a call.
    pub stops: Vec<String>,
    /// Whether the template writes one of them after an answer.
    pub is_written: bool,
    /// The plain text that it writes after an answer, without white space at its end.
    pub closer: String,
    /// Where it writes no end token, all that it writes after a chat's last answer.
    tail: String,
    /// Where the next turn's header is an end token, as in GLM, the one after an answer and the one after a call.
    header_after_answer: Option<String>,
    header_after_call: Option<String>,
}

/// The first of `tokens` in `text`, with its position. Of two at one position, it is the longer.
fn first_of<'a>(tokens: &'a [String], text: &str) -> Option<(usize, &'a String)> {
    let found = tokens.iter().filter_map(|token| Some((text.find(token.as_str())?, token)));
    found.min_by_key(|(at, token)| (*at, usize::MAX - token.len()))
}

fn starting<'a>(tokens: &'a [String], text: &str) -> Option<&'a String> {
    tokens.iter().find(|token| text.trim_start().starts_with(token.as_str()))
}

/// Splits a text before the `ends` that are typed at its end, and returns the first of them. It may be empty.
pub fn split_off_end<'t>(text: &'t str, ends: &[String]) -> (&'t str, &'t str) {
    let mut rest = text;
    let mut first = "";
    while let Some(before) = ends.iter().find_map(|end| rest.trim_end().strip_suffix(end.as_str())) {
        first = &rest.trim_end()[before.len()..];
        rest = before;
    }
    (rest, first)
}

impl Ending {
    pub(super) fn of(prober: Prober, has_tools: bool, vocabulary: &Vocabulary) -> Self {
        let Vocabulary { end_tokens, added_tokens } = vocabulary;
        let after_answer = |messages: &[Value], prompting| {
            let text = prober.render(messages, prompting).unwrap_or_default();
            text.split_once(MARK).map_or(String::new(), |(_, after)| after.to_owned())
        };
        let chat = [question(), turn("assistant", MARK), question()];
        let tail = after_answer(&chat[..2], false);
        let in_history = after_answer(&chat, true);
        // Some templates put EOS after a whole chat, behind the token that ends its last turn.
        let always = &tail[..common_len(tail.chars(), in_history.chars())];
        let special = [&end_tokens[..], added_tokens].concat();
        let found = first_of(end_tokens, always).or_else(|| first_of(&special, &tail));

        let mut ending = Self { stops: end_tokens.clone(), ..Self::default() };
        tail[..found.map_or(tail.len(), |(at, _)| at)].trim_end().clone_into(&mut ending.closer);
        match found {
            Some((at, token)) if ending.closer.is_empty() || at + token.len() <= always.len() => {
                ending.is_written = true;
                ending.stops.push(token.clone());
            }
            _ => {
                ending.header_after_answer = starting(end_tokens, &in_history).cloned();
                ending.tail = tail;
            }
        }
        if has_tools {
            ending.find_end_of_calls(prober, vocabulary);
        }
        ending
    }

    /// Some templates end a call with a token of its own, at which the model hands over to the tool.
    fn find_end_of_calls(&mut self, prober: Prober, vocabulary: &Vocabulary) -> Option<()> {
        let render = |messages: &[Value], prompting| prober.render_with(&tools(), messages, prompting);
        let prompt = render(&[question()], true)?;
        let calling = |count| {
            let text = render(&[question(), calls(count, Some(SHORT_ID))], false)?;
            Some(text[common_len(text.chars(), prompt.chars())..].to_owned())
        };
        let call = calling(1)?;
        if first_of(&self.stops, &call).is_some() {
            return None;
        }
        let answered =
            render(&[question(), calls(1, Some(SHORT_ID)), result(Some(SHORT_ID))], true).unwrap_or_default();
        let next = answered.split_once(call.trim()).map_or("", |(_, next)| next);
        self.header_after_call = starting(&vocabulary.end_tokens, next).cloned();

        let last = vocabulary.added_tokens.iter().find(|token| call.trim_end().ends_with(token.as_str()))?;
        // A token that follows each of several calls does not end the turn.
        let ends_turn = calling(2).is_none_or(|both| both.matches(last.as_str()).count() == 1);
        if ends_turn && self.header_after_call.is_none() {
            self.stops.push(last.clone());
        }
        Some(())
    }

    /// The first end token in `text`.
    pub fn stop_in(&self, text: &str) -> Option<&str> {
        first_of(&self.stops, text).map(|(_, token)| token.as_str())
    }

    /// Splits what the template wrote for an answer into the answer and its end token. `None` stands for EOS.
    ///
    /// No server stops at a closer that is plain text, so an end token takes its place.
    pub(super) fn split<'t>(&self, text: &'t str, is_call: bool) -> (&'t str, Option<&String>) {
        let without_tail = text.strip_suffix(self.tail.as_str()).filter(|_| !self.tail.is_empty());
        let text = without_tail.unwrap_or(text);
        if let Some((at, token)) = first_of(&self.stops, text) {
            return (&text[..at], Some(token));
        }
        let header = if is_call { &self.header_after_call } else { &self.header_after_answer };
        (without_tail.unwrap_or(text.trim_end()), header.as_ref())
    }
}
