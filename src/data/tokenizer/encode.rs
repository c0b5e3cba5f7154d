//! Contents to tokens and labels. Labels are chosen by position, never by token id.

use std::ops::Range;

use super::load::Tokenizer;
use crate::config::TrainOn;
use crate::data::chat::split_off_end;
use crate::data::check::Finding;
use crate::data::example::{Branch, Example, common_tokens};
use crate::data::layout::Content;
use crate::error::Result;

/// A row before its length is limited.
#[derive(Debug, Default)]
pub struct Encoded {
    pub tokens: Vec<u32>,
    pub labels: Vec<u32>,
    pub branches: Vec<Branch>,
    /// In a chat, the number of tokens up to the end of each answer that is trained.
    pub turn_ends: Vec<usize>,
    /// The tokens before the first answer that is trained, whether or not they are trained too.
    pub prompt_len: usize,
    /// What a chat was found to have.
    pub findings: Vec<Finding>,
}

impl Encoded {
    pub fn untrained(tokens: Vec<u32>) -> Self {
        Self {
            labels: vec![Example::UNTRAINED; tokens.len()],
            prompt_len: tokens.len(),
            tokens,
            ..Self::default()
        }
    }

    pub fn train(&mut self, span: Range<usize>) {
        self.labels[span.clone()].copy_from_slice(&self.tokens[span]);
    }

    /// Of a chat with several sequences, this counts their common start once.
    pub fn token_count(&self) -> usize {
        self.tokens.len() + self.branches.iter().map(|branch| branch.tokens.len()).sum::<usize>()
    }

    /// The tokens of its longest sequence.
    pub fn longest(&self) -> usize {
        self.branches.iter().map(Branch::end).fold(self.tokens.len(), usize::max)
    }
}

impl Tokenizer {
    /// What must go before `tokens` for there to be exactly one BOS.
    fn missing_bos(&self, tokens: &[u32]) -> &[u32] {
        if tokens.starts_with(&self.leading) { &[] } else { &self.leading }
    }

    pub fn encode(&self, content: &Content, train_on: TrainOn) -> Result<Encoded> {
        match content {
            Content::Tokens { tokens, labels } => {
                let prompt_len = labels.iter().take_while(|label| **label == Example::UNTRAINED).count();
                Ok(Encoded {
                    tokens: tokens.clone(),
                    labels: labels.clone(),
                    prompt_len,
                    ..Encoded::default()
                })
            }
            Content::Plain { prompt, completion } => self.encode_plain(prompt, completion, train_on),
            Content::Chat(chat) => self.encode_chat(chat, train_on),
        }
    }

    /// Both sides get one `prompt_len`, so that the length limits cut their prompts alike.
    pub fn encode_pair(&self, sides: &[Content; 2], train_on: TrainOn) -> Result<[Encoded; 2]> {
        let chosen = self.encode(&sides[0], train_on)?;
        let rejected = self.encode(&sides[1], train_on)?;
        let equal = common_tokens(&chosen.tokens, &rejected.tokens);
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

    fn encode_plain(&self, prompt: &str, completion: &str, train_on: TrainOn) -> Result<Encoded> {
        let (completion, typed_end) = split_off_end(completion, &self.end_texts());
        let split = self.split(&[prompt, completion, typed_end].concat())?;
        if split.tokens.is_empty() {
            return Ok(Encoded::default());
        }
        let start = self.missing_bos(&split.tokens);
        let mut tokens = [start, &split.tokens].concat();
        let eos = self.eos.clone()?;
        if typed_end.is_empty() || !tokens.last().is_some_and(|last| self.end_tokens.contains(last)) {
            tokens.push(eos);
        }
        let mut encoded = Encoded::untrained(tokens);
        encoded.prompt_len = if prompt.is_empty() { 0 } else { start.len() + split.token_at(prompt.len()) };
        let first = if train_on == TrainOn::All { 0 } else { encoded.prompt_len };
        encoded.train(first..encoded.tokens.len());
        Ok(encoded)
    }

    /// An answer without the end token that its row may have typed.
    pub fn without_typed_end<'t>(&self, answer: &'t str) -> &'t str {
        split_off_end(answer, &self.end_texts()).0
    }

    pub fn plain_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let tokens = self.before_answer(text)?;
        Ok([self.missing_bos(&tokens), &tokens].concat())
    }

    /// In training, a space at the end of a prompt joins the answer's first word.
    fn before_answer(&self, prompt: &str) -> Result<Vec<u32>> {
        if !prompt.ends_with(' ') {
            return Ok(self.split(prompt)?.tokens);
        }
        let split = self.split(&format!("{prompt}a"))?;
        Ok(split.tokens[..split.token_at(prompt.len())].to_vec())
    }
}
