//! `peft predict`

use std::io::{self, IsTerminal};
use std::path::Path;

use serde_json::{Map, Value, json};
use tempfile::NamedTempFile;

use super::args::SourceArgs;
use super::console::print;
use crate::config::Task;
use crate::data::{Batch, Classes, InputRow, Loader, WordSpans};
use crate::error::{Error, Result};
use crate::model::{Model, Pass};
use crate::run::bundle::Bundle;
use crate::run::metrics::joined;
use crate::train::task::entities::entities;
use crate::train::task::{classify, in_fitting_batches, sigmoid};

const STANDARD_INPUT: &str = "standard input";

pub fn run(source: &SourceArgs, input: Option<&Path>) -> Result<()> {
    let name = input.unwrap_or(Path::new(STANDARD_INPUT));
    let bundle = Bundle::open_with_data(&source.from, name, source.overrides(&["model.", "data."])?)?;
    tracing::info!("predicting with {}", bundle.subject());
    if bundle.task.writes_text() {
        let hint = "give a run whose `train.task` was one such as \"classify\"; `peft generate` talks to a language model";
        return Err(Error::input("--from is not a classifier", hint));
    }
    if let Some(input) = input {
        return predict(&bundle, input);
    }
    let rows = standard_input_as_file()?;
    predict(&bundle, rows.path()).map_err(|error| error.with_path_replaced(rows.path(), name))
}

/// The rows are read twice. A `.txt` file may hold lines of text, JSON, or a table.
fn standard_input_as_file() -> Result<NamedTempFile> {
    if io::stdin().is_terminal() {
        tracing::info!("type a text on each line, and end the input with Ctrl-D; or give --input FILE");
    }
    let unwritable = |cause| Error::unwritable(&std::env::temp_dir(), cause);
    let mut file = tempfile::Builder::new().prefix("input-").suffix(".txt").tempfile().map_err(unwritable)?;
    io::copy(&mut io::stdin(), &mut file).map_err(unwritable)?;
    Ok(file)
}

fn predict(bundle: &Bundle, input: &Path) -> Result<()> {
    let Bundle { recipe, base, tokenizer, adapter, task, classes, .. } = bundle;
    let mut loader = Loader::new(recipe, tokenizer, &base.architecture)?.with_classes(classes.clone());
    let (mut input_rows, examples) = loader.for_prediction(input)?;
    let (model, adapter) = Model::for_inference(recipe, base, adapter.as_ref(), examples.longest())?;

    let width = model.architecture.output_width();
    let known = Classes::new(classes, false);
    // The windows of one row may lie in several batches.
    let mut of_row = Vec::new();
    let rows = Vec::from_iter(0..examples.len());
    in_fitting_batches(&model, &examples, &rows, recipe.train.per_device_eval_batch_size, |rows| {
        let batch = Batch::for_head(&model.architecture, &examples, rows, None);
        let outputs = Pass::new(&model, adapter.as_ref(), &batch.input)?.infer()?.to_vec()?;
        for member in &batch.members {
            of_row.extend(&outputs[member.outputs.start * width..member.outputs.end * width]);
            if member.row + 1 < examples.len() && examples.entry(member.row + 1).continues {
                continue;
            }
            let outputs: Vec<f32> = std::mem::take(&mut of_row);
            let row = next_with_text(&mut input_rows, *task)?;
            if !outputs.iter().all(|output| output.is_finite()) {
                let hint = "check the model's and the adapter's weights";
                return Err(Error::input("the model's output is not finite", hint).at(&row.location));
            }
            let results = match task {
                Task::Classify => of_classes(&outputs, classes, &known),
                Task::MultiLabel => of_tags(&outputs, classes, &known),
                Task::TokenClassify => of_words(&outputs, classes, &loader.word_spans(&row)?),
                Task::Embed => vec![of_embedding(outputs, bundle)],
                _ => vec![json!(f64::from(outputs[0]))],
            };
            print_line(&row, *task, results)?;
        }
        Ok(())
    })
}

/// The keys that a line has besides its row's.
fn result_keys(task: Task) -> &'static [&'static str] {
    match task {
        Task::Classify => &["label", "probabilities"],
        Task::MultiLabel => &["labels", "probabilities"],
        Task::TokenClassify => &["entities", "words", "tags"],
        Task::Embed => &["embedding"],
        _ => &["score"],
    }
}

fn by_class(classes: &[String], shares: Vec<f64>) -> Value {
    classes.iter().cloned().zip(shares).collect()
}

fn of_classes(logits: &[f32], classes: &[String], known: &Classes) -> Vec<Value> {
    let (best, shares) = classify::probabilities(logits);
    vec![known.label(best), by_class(classes, shares)]
}

fn of_tags(logits: &[f32], classes: &[String], known: &Classes) -> Vec<Value> {
    let found = (0..logits.len()).filter(|tag| logits[*tag] > 0.0).map(|tag| known.label(tag));
    vec![found.collect(), by_class(classes, logits.iter().map(|logit| sigmoid(f64::from(*logit))).collect())]
}

/// Offsets count characters, as Python's slices do.
fn of_words(logits: &[f32], classes: &[String], words: &WordSpans) -> Vec<Value> {
    let best = logits.chunks(classes.len()).map(classify::probabilities);
    let (tags, shares): (Vec<&str>, Vec<f64>) =
        best.map(|(tag, shares)| (classes[tag].as_str(), shares[tag])).unzip();
    let mut found = Vec::new();
    let mut last_byte = 0;
    let mut last_character = 0;
    for entity in entities(tags.iter().copied()) {
        let bytes = words.spans[entity.words.start].start..words.spans[entity.words.end - 1].end;
        let text = &words.text[bytes.clone()];
        let start = last_character + words.text[last_byte..bytes.start].chars().count();
        last_byte = bytes.end;
        last_character = start + text.chars().count();
        found.push(json!({
            "label": entity.kind,
            "text": text,
            "start": start,
            "end": last_character,
            "first_word": entity.words.start,
            "last_word": entity.words.end - 1,
            "score": shares[entity.words.clone()].iter().sum::<f64>() / entity.words.len() as f64,
        }));
    }
    vec![found.into(), words.words().into(), tags.into()]
}

fn of_embedding(vector: Vec<f32>, bundle: &Bundle) -> Value {
    let mut divisor = 1.0;
    if bundle.base.architecture.sentences.as_ref().is_some_and(|sentences| sentences.normalizes) {
        divisor =
            vector.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
    }
    vector.into_iter().map(|value| f64::from(value) / divisor).collect()
}

/// The next row that has an example. The blank rows before it get their lines here.
fn next_with_text(rows: impl Iterator<Item = Result<InputRow>>, task: Task) -> Result<InputRow> {
    for row in rows {
        let row = row?;
        if !row.is_blank {
            return Ok(row);
        }
        print_line(&row, task, vec![Value::Null; result_keys(task).len()])?;
    }
    Err(Error::input("--input has changed while it was read", "run the command again"))
}

fn print_line(row: &InputRow, task: Task, results: Vec<Value>) -> Result<()> {
    let results = Map::from_iter(result_keys(task).iter().map(|key| (*key).to_owned()).zip(results));
    print(format_args!("{}\n", joined(row.line(), results.into())))
}
