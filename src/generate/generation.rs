//! Decoding with a cache of keys and values.

use super::kv_cache::KvCache;
use super::sampling::Sampling;
use crate::adapter::Adapter;
use crate::error::{Error, Result};
use crate::model::{Architecture, Input, Model, Pass};
use peft_kernels::Segment;

/// The endless continuation of a prompt, a token at a time.
pub struct Generation<'a> {
    model: &'a Model,
    adapter: Option<&'a Adapter>,
    cache: KvCache,
    /// How many of the tokens are in the cache.
    cached: usize,
    /// The prompt and what has followed. There are more than `cached`.
    tokens: Vec<u32>,
}

impl Architecture {
    pub fn check_prompt(&self, prompt: &[u32]) -> Result<()> {
        if prompt.is_empty() {
            return Err(Error::input("the prompt is empty", "give some text"));
        }
        let limit = self.context_length();
        if prompt.len() > limit {
            let cause = format!("the prompt has {} tokens, and the model {limit} positions", prompt.len());
            return Err(Error::input(cause, "shorten it"));
        }
        if let Some(id) = prompt.iter().find(|id| **id as usize >= self.vocabulary) {
            let cause = format!("the prompt has the token id {id}, which is beyond the model's vocabulary");
            return Err(Error::input(cause, "use the tokenizer that belongs to the model"));
        }
        Ok(())
    }
}

impl<'a> Generation<'a> {
    pub fn new(model: &'a Model, adapter: Option<&'a Adapter>, prompt: &[u32]) -> Result<Self> {
        model.architecture.check_prompt(prompt)?;
        Ok(Self { model, adapter, cache: KvCache::new(0), cached: 0, tokens: prompt.to_vec() })
    }

    /// Whether the model has a position for the next token.
    pub fn has_room(&self) -> bool {
        self.tokens.len() <= self.model.architecture.context_length()
    }

    pub fn draw(&mut self, sampling: Sampling) -> Result<u32> {
        let token = sampling.choose(&self.next_logits()?) as u32;
        self.push(token);
        Ok(token)
    }

    /// Goes on with `token`, after [`Self::next_logits`].
    pub fn push(&mut self, token: u32) {
        self.cached = self.tokens.len();
        self.tokens.push(token);
    }

    pub fn next_logits(&mut self) -> Result<Vec<f32>> {
        // Where LongRoPE changes its frequencies, all keys change.
        let changes_rope =
            self.model.architecture.ropes.iter().any(|rope| rope.long_from() == Some(self.tokens.len()));
        if self.cached == 0 || changes_rope {
            self.cache = KvCache::new(self.model.architecture.blocks());
            self.cached = 0;
        }
        let cached = self.cached;
        let count = self.tokens.len() - cached;
        let input = Input {
            tokens: self.tokens[cached..].to_vec(),
            row_lengths: vec![self.tokens.len() as u32; count],
            positions: (cached as u32..).take(count).collect(),
            segments: vec![Segment { queries: 0..count, keys: cached..cached + count, parent: 0..cached }],
            outputs: vec![count as u32 - 1],
            ..Input::default()
        };
        let pass = Pass::new(self.model, self.adapter, &input)?.continuing(&self.cache);
        let logits = pass.logits(&pass.infer()?)?;
        if logits.iter().any(|logit| !logit.is_finite()) {
            return Err(Error::input(
                "the model's output is not finite",
                "check the model's and the adapter's weights",
            ));
        }
        Ok(logits)
    }
}
