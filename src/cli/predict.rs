//! `peft predict`

use std::path::Path;

use serde_json::{Map, json};

use super::console::print;
use crate::data::Loader;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::run::bundle::Bundle;
use crate::train::task::{classify, in_fitting_batches};

pub fn run(Bundle { recipe, base, tokenizer, adapter, classes, .. }: &Bundle, input: &Path) -> Result<()> {
    if classes.is_empty() {
        let hint =
            "give a run whose `train.task` was \"classify\"; `peft generate` talks to a language model";
        return Err(Error::input("--from is not a classifier", hint));
    }
    let examples = Loader::new(recipe, tokenizer, &base.architecture)?
        .with_classes(classes.clone())
        .for_prediction(input)?;
    let longest = examples.longest();
    let (model, adapter) = Model::for_inference(recipe, base, adapter.as_ref(), longest)?;
    let rows: Vec<usize> = (0..examples.len()).collect();
    in_fitting_batches(&model, &examples, &rows, recipe.train.per_device_eval_batch_size, |rows| {
        let logits = classify::logits(&model, adapter.as_ref(), &examples, rows)?;
        logits.chunks(classes.len()).zip(rows).try_for_each(|(logits, row)| {
            if !logits.iter().all(|logit| logit.is_finite()) {
                let error = Error::input(
                    "the model's output is not finite",
                    "check the model's and the adapter's weights",
                );
                return Err(error.at(&examples.get(*row).location));
            }
            let (best, shares) = classify::probabilities(logits);
            let shares: Map<_, _> = classes.iter().cloned().zip(shares.into_iter().map(Into::into)).collect();
            // Labels that were numbers stay numbers.
            let are_numbers = classes.iter().enumerate().all(|(index, name)| *name == index.to_string());
            let label = if are_numbers { json!(best) } else { json!(classes[best]) };
            print(format_args!("{}\n", json!({ "label": label, "probabilities": shares })))
        })
    })
}
