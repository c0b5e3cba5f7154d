//! Contents to tokens and labels. Labels are chosen by position, never by token id.

use std::collections::BTreeSet;
use std::ops::Range;

use super::chat::Chat;
use super::layout::{Content, turn};
use super::{Example, Prompting, Tokenizer};
use crate::config::TrainOn;
use crate::error::{Error, Result};

/// A row before its length is limited.
#[derive(Debug, Default)]
pub struct Encoded {
    pub tokens: Vec<u32>,
    pub labels: Vec<u32>,
    /// In a chat, the number of tokens up to the end of each answer.
    pub turn_ends: Vec<usize>,
}

impl Encoded {
    fn untrained(tokens: Vec<u32>) -> Self {
        Self { labels: vec![Example::UNTRAINED; tokens.len()], tokens, turn_ends: Vec::new() }
    }

    fn train(&mut self, span: Range<usize>) {
        self.labels[span.clone()].copy_from_slice(&self.tokens[span]);
    }
}

/// A text's tokens, and the bytes that each covers.
struct Split {
    tokens: Vec<u32>,
    offsets: Vec<(usize, usize)>,
}

impl Split {
    /// The first token that reaches past `byte`. One that straddles a boundary thus joins the answer.
    fn token_at(&self, byte: usize) -> usize {
        self.offsets
            .iter()
            .position(|(start, end)| *end > byte || *start >= byte)
            .unwrap_or(self.tokens.len())
    }
}

impl Tokenizer {
    fn split(&self, text: &str) -> Result<Split> {
        let encoding = self.inner.encode(text, false);
        let encoding = encoding
            .map_err(|cause| Error::input(format!("cannot tokenize this: {cause}"), "mend the text"))?;
        Ok(Split { tokens: encoding.get_ids().to_vec(), offsets: encoding.get_offsets().to_vec() })
    }

    /// What must go before `tokens` for there to be exactly one BOS.
    fn missing_start(&self, tokens: &[u32]) -> &[u32] {
        if tokens.starts_with(&self.leading) { &[] } else { &self.leading }
    }

    pub(super) fn encode(&self, content: &Content, train_on: TrainOn) -> Result<Encoded> {
        let mut encoded = match content {
            Content::Tokens { tokens, labels } => {
                return Ok(Encoded { tokens: tokens.clone(), labels: labels.clone(), turn_ends: Vec::new() });
            }
            Content::Plain { prompt, completion } => self.encode_plain(prompt, completion)?,
            Content::Chat(chat) => self.encode_chat(chat, train_on)?,
        };
        if train_on == TrainOn::All {
            encoded.labels = encoded.tokens.clone();
        }
        Ok(encoded)
    }

    fn encode_plain(&self, prompt: &str, completion: &str) -> Result<Encoded> {
        let split = self.split(&format!("{prompt}{completion}"))?;
        if split.tokens.is_empty() {
            return Ok(Encoded::default());
        }
        let start = self.missing_start(&split.tokens);
        let mut tokens = [start, &split.tokens].concat();
        if completion.is_empty() || tokens.last() != Some(&self.eos) {
            tokens.push(self.eos);
        }
        let first = if prompt.is_empty() { 0 } else { start.len() + split.token_at(prompt.len()) };
        let mut encoded = Encoded::untrained(tokens);
        encoded.train(first..encoded.tokens.len());
        Ok(encoded)
    }

    fn encode_chat(&self, chat: &Chat, train_on: TrainOn) -> Result<Encoded> {
        if chat.messages.is_empty() {
            return Ok(Encoded::default());
        }
        let template = self.chat_template()?;
        let text = template.render(chat, &chat.messages, false)?;
        let split = self.split(&text)?;
        let mut encoded = Encoded::untrained(split.tokens.clone());
        let turns = chat.context_turns..chat.messages.len();
        let answers: Vec<usize> =
            turns.filter(|index| chat.messages[*index]["role"] == "assistant").collect();
        let mut earliest = 0;
        for &index in &answers {
            let bytes = template.locate(chat, &text, index, earliest)?;
            earliest = bytes.end;
            let end = match self.end_token_after(&text, &split, bytes.end) {
                Some(end_token) => end_token + 1,
                // Without an end token, the model would never learn to stop.
                None if index + 1 == chat.messages.len() => {
                    encoded.tokens.push(self.eos);
                    encoded.labels.push(Example::UNTRAINED);
                    encoded.tokens.len()
                }
                None => split.offsets.iter().take_while(|(start, _)| *start < bytes.end).count(),
            };
            encoded.turn_ends.push(end);
            let wanted = train_on != TrainOn::Last || answers.last() == Some(&index);
            if wanted && chat.messages[index]["weight"].as_f64() != Some(0.0) {
                encoded.train(split.token_at(bytes.start).min(end)..end);
            }
        }
        Ok(encoded)
    }

    /// The special token that closes a turn whose content ends at `byte`, with only white space between.
    fn end_token_after(&self, text: &str, split: &Split, byte: usize) -> Option<usize> {
        let index = split.token_at(text.len() - text[byte..].trim_start().len());
        let token = split.tokens.get(index)?;
        let is_added = self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(token);
        (is_added || self.end_tokens.contains(token)).then_some(index)
    }

    /// The tokens with which training would have begun the answer to `text`.
    pub fn prompt(&self, prompting: &Prompting, text: &str) -> Result<Vec<u32>> {
        if !prompting.chat {
            let tokens = self.split(text)?.tokens;
            return Ok([self.missing_start(&tokens), &tokens].concat());
        }
        let mut chat = Chat::new(vec![turn("user", text)]);
        chat.default_system(prompting.system.as_deref().unwrap_or_default());
        Ok(self.split(&self.chat_template()?.render(&chat, &chat.messages, true)?)?.tokens)
    }

    /// Where generation stops: at any end of text, and at the token that ends an answer in a chat.
    pub fn stop_tokens(&self) -> BTreeSet<u32> {
        let round = Chat::new(vec![turn("user", "a"), turn("assistant", "b")]);
        let encoded = self.encode_chat(&round, TrainOn::Assistant).unwrap_or_default();
        let end_of_turn = encoded.turn_ends.last().and_then(|end| encoded.tokens.get(end.checked_sub(1)?));
        self.end_tokens.iter().chain(end_of_turn).copied().collect()
    }
}
