//! What an adapter was trained from.

use crate::config::Recipe;
use crate::data::{Dataset, Tokenizer};
use crate::model::Base;

/// The inputs of a run, which its folder records beside the adapter.
#[derive(Clone, Copy)]
pub struct Provenance<'a> {
    pub recipe: &'a Recipe,
    pub base: &'a Base,
    pub tokenizer: &'a Tokenizer,
    pub train: &'a Dataset,
    pub eval: &'a Dataset,
}
