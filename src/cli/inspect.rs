//! `peft preview` and `peft eval`: looking at data and at results.

use std::path::Path;

use serde_json::json;

use super::args::RecipeArgs;
use super::console::print;
use crate::adapter;
use crate::config::Recipe;
use crate::data::{Example, Loader, Tokenizer};
use crate::error::Result;
use crate::model::{Base, Model};
use crate::train::bundle::Bundle;
use crate::train::team::Table;
use crate::train::{evaluate, objective_of};

fn open_base(recipe: &Recipe) -> Result<(Base, Tokenizer)> {
    recipe.check()?;
    let base = Base::open(recipe)?;
    let tokenizer = Tokenizer::load(&base.files, recipe.data.chat_template.as_deref())?;
    Ok((base, tokenizer))
}

pub fn preview(recipe: &Recipe, rows: usize, as_json: bool) -> Result<()> {
    let (base, tokenizer) = open_base(recipe)?;
    adapter::Settings::from_recipe(&recipe.lora)
        .check_targets(&base.architecture.modules())
        .map_err(|error| error.at(recipe.place_of("lora.target_modules")))?;
    let [train, _] = Loader::new(recipe, &tokenizer, &base.architecture)?.both()?;
    for example in train.examples.iter().take(rows) {
        if as_json {
            let label = |label: &u32| if *label == Example::UNTRAINED { -100 } else { i64::from(*label) };
            let labels: Vec<i64> = example.labels.iter().map(label).collect();
            print(format_args!("{}\n", json!({ "input_ids": example.tokens, "labels": labels })))?;
        } else {
            let (tokens, trained) = (example.tokens.len(), example.targets().count());
            let text = marked(example, &tokenizer)?;
            print(format_args!(
                "── {}: {tokens} tokens, {trained} trained (in ⟦ ⟧)\n{text}\n",
                example.location
            ))?;
        }
    }
    Ok(())
}

fn marked(example: &Example, tokenizer: &Tokenizer) -> Result<String> {
    let (mut text, mut shown, mut end) = (String::new(), 0, 0);
    for run in example.labels.chunk_by(|a, b| (*a == Example::UNTRAINED) == (*b == Example::UNTRAINED)) {
        // A run is decoded with all before it: alone, it could lose its leading space.
        end += run.len();
        let so_far = tokenizer.decode(&example.tokens[..end])?;
        let part = &so_far[so_far.floor_char_boundary(shown)..];
        text += &if run[0] == Example::UNTRAINED { part.to_owned() } else { format!("⟦{part}⟧") };
        shown = so_far.len();
    }
    Ok(text)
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
