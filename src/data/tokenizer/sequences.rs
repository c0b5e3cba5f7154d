//! A chat's exchanges to sequences of tokens, which are held as where they leave the chat's last one.
//!
//! So neither time nor memory grows with the square of a chat's length.

use super::encode::Encoded;
use super::load::Tokenizer;
use super::split::Split;
use crate::data::chat::Exchange;
use crate::data::example::{Branch, Example, common_tokens};
use crate::error::Result;

/// The text of a chat's last sequence.
pub struct Trunk {
    pub text: String,
    pub split: Split,
}

/// As many of the trunk's tokens as a text starts with, and then its own.
#[derive(Clone)]
pub struct Tokens<'a> {
    trunk: &'a [u32],
    shared: usize,
    own: Vec<u32>,
}

impl<'a> Tokens<'a> {
    fn new(trunk: &'a [u32], shared: usize, own: &[u32]) -> Self {
        let more = common_tokens(&trunk[shared..], own);
        Self { trunk, shared: shared + more, own: own[more..].to_vec() }
    }

    pub fn len(&self) -> usize {
        self.shared + self.own.len()
    }

    pub fn starting_at(&self, start: usize) -> Vec<u32> {
        let in_trunk = &self.trunk[start.min(self.shared)..self.shared];
        [in_trunk, &self.own[start.saturating_sub(self.shared)..]].concat()
    }

    /// The length of the prefix that the two share.
    pub fn common(&self, other: &Self) -> usize {
        if self.shared == other.shared {
            self.shared + common_tokens(&self.own, &other.own)
        } else {
            self.shared.min(other.shared)
        }
    }
}

/// A prompt's tokens, and then its answer's.
pub struct Sequence<'a> {
    pub tokens: Tokens<'a>,
    pub prompt_len: usize,
}

impl Tokenizer {
    /// The id and the text of the token that ends an answer.
    pub(super) fn end_of(&self, exchange: &Exchange) -> Result<(u32, String)> {
        let written = exchange.answer.end.as_ref().and_then(|end| self.inner.token_to_id(end));
        let id = written.map_or(self.eos.clone(), Ok)?;
        Ok((id, self.inner.id_to_token(id).unwrap_or_default()))
    }

    pub(super) fn sequences<'a>(
        &self,
        trunk: &'a Trunk,
        exchanges: &[Exchange],
    ) -> Result<Vec<Sequence<'a>>> {
        let tokens_of = |text: &str| -> Result<Tokens<'a>> {
            let (shared, own) = self.split_like(text, &trunk.text, &trunk.split)?;
            Ok(Tokens::new(&trunk.split.tokens, shared, &own))
        };
        let mut sequences = Vec::new();
        let mut text = String::new();
        for exchange in exchanges {
            exchange.update(&mut text);
            let prompt = tokens_of(&text)?;
            let prompt_len = prompt.len();
            let (end, end_text) = self.end_of(exchange)?;
            text.push_str(&exchange.answer.text);
            text.push_str(&end_text);
            let mut tokens = tokens_of(&text)?;
            // A token may straddle the prompt's end, but the model can only go on from the prompt's own tokens.
            if tokens.common(&prompt) < prompt_len || tokens.starting_at(prompt_len).last() != Some(&end) {
                let own = [prompt.own, self.continuation(&exchange.answer.text)?, vec![end]].concat();
                tokens = Tokens::new(prompt.trunk, prompt.shared, &own);
            }
            sequences.push(Sequence { tokens, prompt_len });
        }
        Ok(sequences)
    }
}

/// The tokens of the row itself: all of the trunk, unless the last sequence leaves it.
pub fn main_tokens<'a>(trunk: &'a Trunk, sequences: &[Sequence<'a>]) -> Tokens<'a> {
    match sequences.last() {
        Some(last) if !last.tokens.own.is_empty() => last.tokens.clone(),
        _ => Tokens::new(&trunk.split.tokens, trunk.split.tokens.len(), &[]),
    }
}

/// Trains each answer in `main`, if that starts with the answer's own sequence, and else in a branch.
pub fn join(main: &Tokens, sequences: &[Sequence]) -> Encoded {
    let mut encoded = Encoded::untrained(main.starting_at(0));
    // The sequence with which the latest branch ends.
    let mut latest: Option<&Tokens> = None;
    for Sequence { tokens, prompt_len } in sequences {
        encoded.prompt_len = encoded.prompt_len.min(*prompt_len);
        let common = tokens.common(main);
        if common == tokens.len() {
            encoded.train(*prompt_len..common);
            encoded.turn_ends.push(common);
            continue;
        }
        // An answer that follows the latest branch, as after a tool's result, goes on with it.
        let goes_on = latest.is_some_and(|latest| tokens.common(latest).min(*prompt_len) == latest.len());
        let fresh = Branch { shared: common.min(*prompt_len), ..Branch::default() };
        let mut branch = encoded.branches.pop_if(|_| goes_on).unwrap_or(fresh);
        branch.tokens = tokens.starting_at(branch.shared);
        branch.labels.resize(prompt_len - branch.shared, Example::UNTRAINED);
        branch.labels.extend(tokens.starting_at(*prompt_len));
        encoded.branches.push(branch);
        latest = Some(tokens);
    }
    encoded
}
