//! Tokenized data, which the jobs that agree on it share.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::json;

use crate::config::Recipe;
use crate::data::{Dataset, Frame, Loader, Prompting, RowReader, Tokenizer};
use crate::error::Result;
use crate::model::Base;
use crate::run::bundle;
use crate::run::inherit::{inherit, prompting_of};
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
    /// Completes the recipe with what it inherits, its date and its lengths, and gives `base` the rows of added tokens.
    pub(super) fn read(&self, recipe: &mut Recipe, base: &mut Base) -> Result<Corpus> {
        let double_quant = recipe.model.double_quant;
        let inheritance = inherit(recipe)?;
        if recipe.model.double_quant != double_quant {
            *base = Base::open(recipe)?;
            base.settle(&mut recipe.model);
        }
        recipe.data = Loader::resolve_lengths(recipe, &base.architecture)?;
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let asked = identity(recipe);
        if let Some(corpus) = known.get(&asked) {
            recipe.data.template_date = corpus.tokenizer.template_date();
            base.architecture.vocabulary = corpus.vocabulary;
            return Ok(corpus.clone());
        }
        if let Some(sentence) = inheritance {
            tracing::info!("{sentence}");
        }
        let tokenizer = Arc::new(load_tokenizer(recipe, base, recipe.lora.init_from.as_deref())?);
        recipe.data.template_date = tokenizer.template_date();
        let [mut train, eval] = bundle::loader(recipe, base, &tokenizer)?.both()?;
        complete_prompting(&mut train.prompting, recipe)?;
        let corpus = Corpus { tokenizer, train, eval, vocabulary: base.architecture.vocabulary };
        // The recipe now has its date, and a sweep asks again with that recipe.
        known.insert(identity(recipe), corpus.clone());
        known.insert(asked, corpus.clone());
        Ok(corpus)
    }
}

/// Adds to the `prompting` of the training rows what only the recipe and the run before it can say.
fn complete_prompting(prompting: &mut Prompting, recipe: &Recipe) -> Result<()> {
    let data = &recipe.data;
    if data.as_chat != Some(true) {
        if !prompting.chat && recipe.train.task.writes_text() {
            prompting.frame = Frame::of(recipe)?;
        }
        return Ok(());
    }
    // Plain text and tokens have no prompt, and so do not change how a model is prompted.
    if !prompting.chat {
        prompting.chat = true;
        prompting.system = RowReader::new(recipe, false)?.constant_system()?;
        prompting.chat_template_kwargs = data.chat_template_kwargs.clone();
    }
    if let Some(folder) = recipe.lora.init_from.as_ref().filter(|_| data.chat_template.is_none()) {
        prompting.tools_as_text |= prompting_of(folder)?.is_some_and(|earlier| earlier.tools_as_text);
    }
    Ok(())
}

/// The settings that the tokenizer and the rows depend on.
fn identity(Recipe { model, lora, data, train, score, .. }: &Recipe) -> String {
    let tokenizer =
        json!([model.name_or_path, model.revision, model.gguf_file, model.additional_tokens, lora.init_from]);
    let held_out_by = data.eval_fraction.map(|_| train.seed);
    let packing = train.packing.then_some(train.shuffle);
    let questions = json!([score.has_graders(), score.reference]);
    json!([tokenizer, data, train.task, train.row_kind(), held_out_by, packing, questions]).to_string()
}
