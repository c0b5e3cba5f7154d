//! Contents to tokens and labels. Labels are chosen by position, never by token id.

use std::collections::BTreeSet;
use std::ops::Range;

use super::excerpt::TurnFinder;
use super::load::Tokenizer;
use super::split::Split;
use crate::config::TrainOn;
use crate::data::example::Example;
use crate::data::layout::{Chat, Content, is_muted};
use crate::error::Result;

/// A row before its length is limited.
#[derive(Debug, Default)]
pub struct Encoded {
    pub tokens: Vec<u32>,
    pub labels: Vec<u32>,
    /// In a chat, the number of tokens up to the end of each answer.
    pub turn_ends: Vec<usize>,
    /// The tokens before the first answer that is trained, whether or not they are trained too.
    pub prompt_len: usize,
    /// The messages that have weight 0.
    pub(super) muted: Vec<Range<usize>>,
}

impl Encoded {
    fn untrained(tokens: Vec<u32>) -> Self {
        Self { labels: vec![Example::UNTRAINED; tokens.len()], tokens, ..Self::default() }
    }

    pub fn train(&mut self, span: Range<usize>) {
        self.labels[span.clone()].copy_from_slice(&self.tokens[span]);
    }

    fn train_prompts_too(&mut self) {
        self.train(0..self.tokens.len());
        for span in &self.muted {
            self.labels[span.clone()].fill(Example::UNTRAINED);
        }
    }
}

impl Tokenizer {
    /// What must go before `tokens` for there to be exactly one BOS.
    fn missing_bos(&self, tokens: &[u32]) -> &[u32] {
        if tokens.starts_with(&self.leading) { &[] } else { &self.leading }
    }

    pub fn encode(&self, content: &Content, train_on: TrainOn) -> Result<Encoded> {
        let mut encoded = match content {
            Content::Tokens { tokens, labels } => {
                Encoded { tokens: tokens.clone(), labels: labels.clone(), ..Encoded::default() }
            }
            Content::Plain { prompt, completion } => self.encode_plain(prompt, completion)?,
            Content::Chat(chat) => self.encode_chat(chat, train_on)?,
        };
        encoded.prompt_len = encoded.labels.iter().take_while(|label| **label == Example::UNTRAINED).count();
        if train_on == TrainOn::All && !matches!(content, Content::Tokens { .. }) {
            encoded.train_prompts_too();
        }
        Ok(encoded)
    }

    /// Both sides get one `prompt_len`, so that the length limits cut their prompts alike.
    pub fn encode_pair(&self, sides: &[Content; 2], train_on: TrainOn) -> Result<[Encoded; 2]> {
        let chosen = self.encode(&sides[0], train_on)?;
        let rejected = self.encode(&sides[1], train_on)?;
        let equal = chosen.tokens.iter().zip(&rejected.tokens).take_while(|(a, b)| a == b).count();
        let prompt_len = equal.min(chosen.prompt_len).min(rejected.prompt_len);
        let mut encoded = [chosen, rejected];
        for (side, content) in encoded.iter_mut().zip(sides) {
            // Where a token of one side straddles the prompt's end, both are scored from there.
            if matches!(content, Content::Plain { .. }) {
                side.train(prompt_len..side.prompt_len);
            }
            side.prompt_len = prompt_len;
        }
        Ok(encoded)
    }

    fn encode_plain(&self, prompt: &str, completion: &str) -> Result<Encoded> {
        let split = self.split(&format!("{prompt}{completion}"))?;
        if split.tokens.is_empty() {
            return Ok(Encoded::default());
        }
        let start = self.missing_bos(&split.tokens);
        let mut tokens = [start, &split.tokens].concat();
        let eos = self.eos.clone()?;
        if completion.is_empty() || tokens.last() != Some(&eos) {
            tokens.push(eos);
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
        let mut finder = TurnFinder::new(template, chat, &text);
        finder.check_tools()?;
        let split = self.split(&text)?;
        let mut encoded = Encoded::untrained(split.tokens.clone());
        let last_answer = (0..chat.messages.len()).rfind(|index| chat.is_answer(*index));
        for (index, message) in chat.messages.iter().enumerate() {
            let is_muted = is_muted(message);
            if chat.is_answer(index) {
                let bytes = finder.answer(index)?;
                let end = match self.end_token_after(&text, &split, bytes.end) {
                    Some(end_token) => end_token + 1,
                    None if index + 1 == chat.messages.len() => {
                        self.end_with_eos(&text, &split, &mut encoded)?
                    }
                    None => self.end_of_closing(&text, &split, bytes.end, &template.closing()),
                };
                encoded.turn_ends.push(end);
                let span = split.token_at(bytes.start).min(end)..end;
                if is_muted {
                    encoded.muted.push(span);
                } else if train_on != TrainOn::Last || last_answer == Some(index) {
                    encoded.train(span);
                }
            } else if is_muted && train_on == TrainOn::All {
                let bytes = finder.content(index)?;
                let end_token = self.end_token_after(&text, &split, bytes.end);
                let end = end_token.map_or_else(|| split.tokens_before(bytes.end), |end_token| end_token + 1);
                encoded.muted.push(split.token_at(bytes.start).min(end)..end);
            }
        }
        Ok(encoded)
    }

    /// The number of tokens through the final EOS, which is added if need be: without one, the model would
    /// never learn to stop.
    fn end_with_eos(&self, text: &str, split: &Split, encoded: &mut Encoded) -> Result<usize> {
        let end = split.tokens_before(text.trim_end().len());
        if split.tokens[..end].last().is_some_and(|token| self.end_tokens.contains(token)) {
            return Ok(end);
        }
        encoded.tokens.push(self.eos.clone()?);
        encoded.labels.push(Example::UNTRAINED);
        Ok(encoded.tokens.len())
    }

    /// The number of tokens through the ordinary text `closing` at `byte`, and through an EOS after that.
    fn end_of_closing(&self, text: &str, split: &Split, byte: usize, closing: &str) -> usize {
        let end = byte + if text[byte..].starts_with(closing) { closing.len() } else { 0 };
        let eos =
            self.end_token_after(text, split, end).filter(|at| self.end_tokens.contains(&split.tokens[*at]));
        eos.map_or_else(|| split.tokens_before(end), |eos| eos + 1)
    }

    /// What the chat template writes after an answer, if that is not a special token.
    pub fn ordinary_closing(&self) -> Option<String> {
        let template = self.chat_template().ok()?;
        let round = Chat::probe("b");
        let text = template.render(&round, &round.messages, false).ok()?;
        let end = template.content(&round, &text, 1).ok()?.end;
        self.end_token_after(&text, &self.split(&text).ok()?, end).is_none().then(|| template.closing())
    }

    /// The special token that closes a turn whose content ends at `byte`, with only white space between.
    fn end_token_after(&self, text: &str, split: &Split, byte: usize) -> Option<usize> {
        let index = split.token_at(text.len() - text[byte..].trim_start().len());
        let token = split.tokens.get(index)?;
        let is_added = self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(token);
        (is_added || self.end_tokens.contains(token)).then_some(index)
    }

    pub fn plain_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let tokens = self.before_answer(text)?;
        Ok([self.missing_bos(&tokens), &tokens].concat())
    }

    pub fn chat_prompt(&self, chat: &Chat) -> Result<Vec<u32>> {
        self.before_answer(&self.chat_template()?.render(chat, &chat.messages, true)?)
    }

    /// In training, a space at the end of a prompt joins the answer's first word.
    fn before_answer(&self, prompt: &str) -> Result<Vec<u32>> {
        if !prompt.ends_with(' ') {
            return Ok(self.split(prompt)?.tokens);
        }
        let split = self.split(&format!("{prompt}a"))?;
        Ok(split.tokens[..split.token_at(prompt.len())].to_vec())
    }

    /// The added tokens that the chat template writes around turns, each with its text.
    pub fn template_tokens(&self) -> Vec<(u32, String)> {
        let tokens = self.encode_chat(&Chat::probe("b"), TrainOn::Assistant).unwrap_or_default().tokens;
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        BTreeSet::from_iter(tokens)
            .into_iter()
            .filter_map(|id| Some((id, added.get(&id)?.content.clone())))
            .collect()
    }

    /// Where generation stops: at any end of text, and at the token that ends an answer in a chat.
    pub fn stop_tokens(&self) -> BTreeSet<u32> {
        let encoded = self.encode_chat(&Chat::probe("b"), TrainOn::Assistant).unwrap_or_default();
        let end_of_turn = encoded.turn_ends.last().and_then(|end| encoded.tokens.get(end.checked_sub(1)?));
        self.end_tokens.iter().chain(end_of_turn).copied().collect()
    }
}
