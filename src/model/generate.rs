//! Greedy decoding with a cache of keys and values.

use super::pass::Cache;
use super::{Input, Model, Pass};
use crate::adapter::Adapter;
use crate::error::{Error, Result};
use crate::kernels::Segment;
use crate::ops;

/// The endless continuation of a prompt, a token at a time.
pub struct Generation<'a> {
    model: &'a Model,
    adapter: Option<&'a Adapter>,
    cache: Cache,
    cached: usize,
    /// Tokens that the model has not seen yet; never empty.
    unseen: Vec<u32>,
}

impl<'a> Generation<'a> {
    pub fn new(model: &'a Model, adapter: Option<&'a Adapter>, prompt: &[u32]) -> Result<Self> {
        if prompt.is_empty() {
            return Err(Error::input("the prompt is empty", "give some text"));
        }
        if let Some(id) = prompt.iter().find(|id| **id as usize >= model.architecture.vocabulary) {
            let cause = format!("the prompt has the token id {id}, which is beyond the model's vocabulary");
            return Err(Error::input(cause, "use the tokenizer that belongs to the model"));
        }
        let cache = Cache(model.blocks.iter().map(|_| Default::default()).collect());
        Ok(Self { model, adapter, cache, cached: 0, unseen: prompt.to_vec() })
    }

    pub fn next_token(&mut self) -> Result<u32> {
        let (cached, count) = (self.cached, self.unseen.len());
        let input = Input {
            tokens: self.unseen.clone(),
            positions: (cached as u32..).take(count).collect(),
            segments: vec![Segment { queries: 0..count, keys: cached..cached + count, parent: 0..cached }],
            outputs: vec![count as u32 - 1],
            dropout_keys: Vec::new(),
        };
        let hidden = Pass::new(self.model, self.adapter, &input)?.continuing(&self.cache).infer()?;
        let logits = hidden.place().run(|| ops::logits(&hidden, &self.model.head))?;
        if logits.iter().any(|logit| !logit.is_finite()) {
            return Err(Error::input(
                "the model's output is not finite",
                "check the model's and the adapter's weights",
            ));
        }
        let best =
            (0..logits.len()).fold(0, |best, token| if logits[token] > logits[best] { token } else { best });
        (self.cached, self.unseen) = (cached + count, vec![best as u32]);
        Ok(best as u32)
    }
}
