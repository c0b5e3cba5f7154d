//! `peft eval`: a model's or an adapter's metrics.

use std::path::Path;

use serde_json::json;

use super::args::RecipeArgs;
use super::console::print;
use crate::config::Recipe;
use crate::data::{Loader, Tokenizer};
use crate::error::Result;
use crate::model::{Base, Model};
use crate::train::bundle::Bundle;
use crate::train::team::Table;
use crate::train::{evaluate, objective_of};

pub(super) fn open_base(recipe: &Recipe) -> Result<(Base, Tokenizer)> {
    recipe.check()?;
    let base = Base::open(recipe)?;
    let tokenizer = Tokenizer::load(&base.files, recipe.data.chat_template.as_deref())?;
    Ok((base, tokenizer))
}

pub fn eval(arguments: &RecipeArgs, from: Option<&Path>, as_json: bool) -> Result<()> {
    let (recipe, base, tokenizer, adapter) = match from {
        Some(folder) => {
            let (file, later) = arguments.layers()?;
            let Bundle { recipe, base, tokenizer, adapter, .. } = Bundle::open(folder, file, later)?;
            recipe.check()?;
            (recipe, base, tokenizer, adapter)
        }
        None => {
            let recipe = arguments.recipe()?;
            let (base, tokenizer) = open_base(&recipe)?;
            (recipe, base, tokenizer, None)
        }
    };
    if !recipe.data.has_eval() {
        return Err(recipe.error("data.eval", "is missing", "set it, or `data.eval_fraction`"));
    }
    let examples = Loader::new(&recipe, &tokenizer, &base.architecture)?.eval()?.examples;
    let longest = examples.iter().map(|example| example.tokens.len()).max().unwrap_or(0);
    let (model, adapter) = Model::for_inference(&recipe, &base, adapter.as_ref(), longest)?;
    let rows = (&examples[..], recipe.train.per_device_eval_batch_size);
    let found = evaluate(objective_of(&recipe), &model, adapter.as_ref(), rows, &Table::new(1).member(0))?;
    match as_json {
        true => print(format_args!("{}\n", json!(found))),
        false => print(format_args!(
            "eval_loss {:.4}\neval_perplexity {:.2}\n",
            found.eval_loss, found.eval_perplexity
        )),
    }
}
