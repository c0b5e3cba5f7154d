//! One whose answers are shown: the adapter, or the base beside it.

use crate::adapter::Adapter;
use crate::data::Tokenizer;
use crate::generate::{Request, Sampling};

pub struct Voice<'a> {
    pub adapter: Option<&'a Adapter>,
    pub tokenizer: &'a Tokenizer,
    pub limit: usize,
    pub stops: &'a [String],
    pub heading: &'static str,
    /// What its keys start with in JSON.
    pub prefix: &'static str,
}

impl<'a> Voice<'a> {
    pub fn request(&self, prompt: &[u32], sampling: Sampling) -> Request<'a> {
        Request {
            adapter: self.adapter,
            tokenizer: self.tokenizer,
            prompt: prompt.to_vec(),
            sampling,
            limit: self.limit,
            stops: self.stops.to_vec(),
        }
    }
}
