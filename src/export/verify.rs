//! Compares a merged model, read back from its files, with the model as it was trained.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::config::{Layers, Recipe, Task};
use crate::data::{Batch, Examples};
use crate::error::Result;
use crate::files::tensors::Tensors;
use crate::generate::likeliest;
use crate::model::{Base, Input, layered};
use crate::run::bundle::{self, Bundle};

/// Rows are taken until they have this many tokens, and so many of their positions are compared.
const TOKENS: usize = 1024;
const POSITIONS: usize = 256;
/// Rounding to 8 or 16 bits stays well within these.
const POOR_DIVERGENCE: f64 = 0.02;
const POOR_AGREEMENT: f64 = 0.9;
const POOR_ERROR: f64 = 0.1;
/// For an adapter whose data is not at hand.
const STAND_IN: &str = "A baker sells 48 rolls on Monday, and half as many on Tuesday. How many is that in all? \
    Explain each step in plain words, then write a short Python function that checks the sum, and end with a line of \
    JSON such as {\"total\": 72}. Réponds aussi en français, s'il te plaît.";

/// What was written.
pub enum ReadBack<'a> {
    Folder(&'a Path),
    /// The merged tensors of the bundle's architecture.
    Tensors(Arc<dyn Tensors>),
}

pub struct Agreement {
    difference: Difference,
    positions: usize,
    /// Whether they are of the run's own rows.
    is_of_rows: bool,
}

enum Difference {
    OfSoftmax {
        /// The mean of KL(trained ‖ merged), in nats.
        divergence: f64,
        /// The share of positions at which the likeliest token, or label, is the same.
        same_top: f64,
    },
    /// The norm of the outputs' difference, as a share of their own. It is for outputs that no softmax follows.
    Relative(f64),
}

impl Difference {
    fn of_softmax(trained: &[f32], merged: &[f32], width: usize) -> Self {
        let mut divergence = 0.0;
        let mut same = 0;
        for (trained, merged) in trained.chunks(width).zip(merged.chunks(width)) {
            same += usize::from(likeliest(trained) == likeliest(merged));
            let [trained, merged] = [trained, merged].map(log_softmax);
            divergence += trained.iter().zip(&merged).map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
        }
        let positions = (trained.len() / width) as f64;
        Self::OfSoftmax { divergence: divergence / positions, same_top: same as f64 / positions }
    }

    fn relative(trained: &[f32], merged: &[f32]) -> Self {
        let difference: f64 = trained.iter().zip(merged).map(|(a, b)| f64::from(a - b).powi(2)).sum();
        let own: f64 = trained.iter().map(|value| f64::from(*value).powi(2)).sum();
        Self::Relative((difference / own.max(f64::MIN_POSITIVE)).sqrt())
    }
}

impl Agreement {
    /// Not where it is NaN.
    pub fn is_good(&self) -> bool {
        match self.difference {
            Difference::OfSoftmax { divergence, same_top } => {
                divergence <= POOR_DIVERGENCE && same_top >= POOR_AGREEMENT
            }
            Difference::Relative(error) => error <= POOR_ERROR,
        }
    }
}

impl fmt::Display for Agreement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { difference, positions, is_of_rows } = self;
        match difference {
            Difference::OfSoftmax { divergence, same_top } => {
                write!(f, "KL divergence {divergence:.1e}, top-token agreement {:.1}%", 100.0 * same_top)?;
            }
            Difference::Relative(error) => write!(f, "relative error {error:.1e}")?,
        }
        let text = if *is_of_rows { "the run's rows" } else { "a built-in text" };
        write!(f, ", at {positions} positions of {text}")
    }
}

fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let peak = logits.iter().fold(f64::MIN, |peak, logit| peak.max(f64::from(*logit)));
    let total = logits.iter().map(|logit| (f64::from(*logit) - peak).exp()).sum::<f64>().ln() + peak;
    logits.iter().map(|logit| f64::from(*logit) - total).collect()
}

/// `None` for a model of pages whose run's rows are not at hand.
pub fn against(bundle: &Bundle, written: ReadBack) -> Result<Option<Agreement>> {
    let (base, shape) = (&bundle.base, &bundle.base.architecture);
    let rows = bundle.run_recipe().and_then(|recipe| first_rows(bundle, &recipe));
    let input = match &rows {
        Some(rows) => input_of(base, rows),
        None if shape.pages.is_some() => return Ok(None),
        None => Batch::of_tokens(shape, bundle.tokenizer.prompt(&bundle.prompting, STAND_IN)?).input,
    };
    let trained = layered::logits(base, Arc::new(base.weights()?.files), bundle.adapter.as_ref(), &input)?;
    let merged = match written {
        ReadBack::Folder(folder) => {
            let Bundle { base, adapter, .. } = Bundle::open(folder, Layers::default(), Layers::default())?;
            layered::logits(&base, Arc::new(base.weights()?.files), adapter.as_ref(), &input)?
        }
        ReadBack::Tensors(tensors) => {
            layered::logits(&Base::open(&bundle.recipe)?.once_merged(shape), tensors, None, &input)?
        }
    };
    let width = shape.output_width();
    let difference = match bundle.task {
        Task::Reward | Task::Regress | Task::MultiLabel | Task::Embed => {
            Difference::relative(&trained, &merged)
        }
        _ => Difference::of_softmax(&trained, &merged, width),
    };
    Ok(Some(Agreement { difference, positions: trained.len() / width, is_of_rows: rows.is_some() }))
}

fn first_rows(bundle: &Bundle, recipe: &Recipe) -> Option<Examples> {
    bundle::loader(recipe, &bundle.base, &bundle.tokenizer).ok()?.first_rows()
}

fn input_of(base: &Base, examples: &Examples) -> Input {
    let (shape, all) = (&base.architecture, Vec::from_iter(0..examples.len()));
    let rows = &all
        [..(1..all.len()).find(|count| examples.token_count(&all[..*count]) >= TOKENS).unwrap_or(all.len())];
    if !shape.writes_text() {
        return Batch::for_head(shape, examples, rows, None).input;
    }
    let first = examples.get(0);
    if first.target_count() == 0 {
        return Batch::of_tokens(shape, first.tokens[..first.tokens.len().min(POSITIONS)].to_vec()).input;
    }
    let mut input = Batch::of_texts(examples, rows, None, false).input;
    input.outputs.truncate(POSITIONS);
    input
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_divergence_is_that_of_the_definition_and_nan_is_poor() {
        let logits = |shares: [f32; 4]| shares.map(|share| share.ln() + 3.0);
        let is_good = |difference| Agreement { difference, positions: 1, is_of_rows: true }.is_good();
        let found =
            Difference::of_softmax(&logits([0.75, 0.25, 0.9, 0.1]), &logits([0.25, 0.75, 0.9, 0.1]), 2);
        let Difference::OfSoftmax { divergence, same_top } = found else { unreachable!() };
        assert!((divergence - 0.5 * 3f64.ln() / 2.0).abs() < 1e-6 && same_top == 0.5 && !is_good(found));
        assert!(is_good(Difference::of_softmax(&[1.0, 2.0], &[2.0, 3.0], 2)));
        assert!(!is_good(Difference::of_softmax(&[1.0, 2.0], &[1.0, f32::NAN], 2)));

        assert!(is_good(Difference::relative(&[3.0, 4.0], &[3.0, 4.4])));
        assert!(!is_good(Difference::relative(&[3.0, 4.0], &[3.0, 4.6])));
        assert!(!is_good(Difference::relative(&[3.0, 4.0], &[3.0, f32::NAN])));
    }
}
