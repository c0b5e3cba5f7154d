//! Tokenized data, which the jobs that agree on it share.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::json;

use crate::config::Recipe;
use crate::data::{Dataset, Loader, Tokenizer};
use crate::error::Result;
use crate::model::Base;
use crate::run::bundle;
use crate::run::load::load_tokenizer;

#[derive(Clone)]
pub struct Corpus {
    pub tokenizer: Arc<Tokenizer>,
    pub train: Dataset,
    pub eval: Dataset,
    /// The rows that the base's tables need for this tokenizer.
    vocabulary: usize,
}

#[derive(Default)]
pub struct Corpora(Mutex<BTreeMap<String, Corpus>>);

impl Corpora {
    /// Pins the recipe's date and lengths, and gives `base` the rows of added tokens.
    pub(super) fn read(&self, recipe: &mut Recipe, base: &mut Base) -> Result<Corpus> {
        recipe.data = Loader::resolve_lengths(recipe, &base.architecture)?;
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let asked = identity(recipe);
        if let Some(corpus) = known.get(&asked) {
            recipe.data.template_date = corpus.tokenizer.template_date();
            base.architecture.vocabulary = corpus.vocabulary;
            return Ok(corpus.clone());
        }
        let tokenizer = Arc::new(load_tokenizer(recipe, base, recipe.lora.init_from.as_deref())?);
        recipe.data.template_date = tokenizer.template_date();
        let [train, eval] = bundle::loader(recipe, base, &tokenizer)?.both()?;
        let corpus = Corpus { tokenizer, train, eval, vocabulary: base.architecture.vocabulary };
        // The recipe now has its date, and a sweep asks again with that recipe.
        known.insert(identity(recipe), corpus.clone());
        known.insert(asked, corpus.clone());
        Ok(corpus)
    }
}

/// The settings that the tokenizer and the rows depend on.
fn identity(Recipe { model, lora, data, train, .. }: &Recipe) -> String {
    let tokenizer = json!([model.name_or_path, model.revision, model.additional_tokens, lora.init_from]);
    let held_out_by = data.eval_fraction.map(|_| train.seed);
    let packing = train.packing.then_some(train.shuffle);
    json!([tokenizer, data, train.task, held_out_by, packing]).to_string()
}
