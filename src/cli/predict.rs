//! `peft predict`

use std::path::Path;

use serde_json::{Map, Value};

use super::console::print;
use crate::data::{Classes, InputRow, Loader};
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
    let (mut input_rows, examples) = Loader::new(recipe, tokenizer, &base.architecture)?
        .with_classes(classes.clone())
        .for_prediction(input)?;
    let longest = examples.longest();
    let (model, adapter) = Model::for_inference(recipe, base, adapter.as_ref(), longest)?;
    let known = Classes::new(classes, false);
    let rows: Vec<usize> = (0..examples.len()).collect();
    in_fitting_batches(&model, &examples, &rows, recipe.train.per_device_eval_batch_size, |rows| {
        let logits = classify::logits(&model, adapter.as_ref(), &examples, rows)?;
        for logits in logits.chunks(classes.len()) {
            let row = next_with_text(&mut input_rows)?;
            if !logits.iter().all(|logit| logit.is_finite()) {
                let hint = "check the model's and the adapter's weights";
                return Err(Error::input("the model's output is not finite", hint).at(&row.location));
            }
            let (best, shares) = classify::probabilities(logits);
            let shares: Map<_, _> = classes.iter().cloned().zip(shares.into_iter().map(Into::into)).collect();
            print_line(&row, known.label(best), shares.into())?;
        }
        Ok(())
    })
}

/// The next row that has an example. The blank rows before it get their lines here.
fn next_with_text(rows: impl Iterator<Item = Result<InputRow>>) -> Result<InputRow> {
    for row in rows {
        let row = row?;
        if !row.is_blank {
            return Ok(row);
        }
        print_line(&row, Value::Null, Value::Null)?;
    }
    Err(Error::input("--input has changed while it was read", "run the command again"))
}

fn print_line(row: &InputRow, label: Value, probabilities: Value) -> Result<()> {
    let mut line = row.line();
    line["label"] = label;
    line["probabilities"] = probabilities;
    print(format_args!("{line}\n"))
}
