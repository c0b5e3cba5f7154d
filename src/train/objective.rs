//! The loss of supervised fine-tuning: the mean cross-entropy of the trained tokens.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::team::Team;
use crate::adapter::Adapter;
use crate::data::{Batch, Example, deal, micro_batches};
use crate::error::{Error, Result};
use crate::model::{Model, Pass};
use crate::ops::{self, Value};

/// Turns final hidden states into a loss.
pub trait Objective: Sync {
    /// A row's share of what the summed loss is divided by.
    fn weight(&self, example: &Example) -> usize;

    /// The batch's scores and, given a `gradient_scale`, that multiple of its summed loss's gradient by
    /// `hidden`. It does not wait for the device.
    fn score(
        &self,
        model: &Model,
        batch: &Batch,
        hidden: Value,
        gradient_scale: Option<f32>,
    ) -> Result<(Value, Option<Value>)>;

    /// The summed loss of a batch with these scores.
    fn loss(&self, scores: &[f32]) -> f64;
}

pub struct NextToken;

impl Objective for NextToken {
    fn weight(&self, example: &Example) -> usize {
        example.targets().count()
    }

    fn score(
        &self,
        model: &Model,
        batch: &Batch,
        hidden: Value,
        gradient_scale: Option<f32>,
    ) -> Result<(Value, Option<Value>)> {
        let log_probs = hidden
            .place()
            .run(|| ops::target_log_probs(&hidden, &model.head, &batch.targets, gradient_scale.is_some()))?;
        let scaled = |(gradients, scale): (Value, f32)| {
            ops::scale_rows(&gradients, &vec![-scale; batch.targets.len()])
        };
        let gradient = log_probs.gradients.zip(gradient_scale).map(scaled).transpose()?;
        Ok((log_probs.values, gradient))
    }

    fn loss(&self, log_probs: &[f32]) -> f64 {
        -log_probs.iter().copied().map(f64::from).sum::<f64>()
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Evaluation {
    pub eval_loss: f64,
    pub eval_perplexity: f64,
}

/// The loss over all of `examples` at once, so that `batch_size` changes only rounding.
pub fn evaluate(
    objective: &dyn Objective,
    model: &Model,
    adapter: Option<&Adapter>,
    (examples, batch_size): (&[Example], usize),
    team: &dyn Team,
) -> Result<Evaluation> {
    let all: Vec<usize> = (0..examples.len()).collect();
    let (rows, mut total) = (deal(examples, &all, team.size()).swap_remove(team.rank()), 0.0);
    let score = |rows| {
        let batch = Batch::new(examples, rows, None);
        objective.score(model, &batch, Pass::new(model, adapter, &batch.input)?.infer()?, None)?.0.to_vec()
    };
    let mut batches = VecDeque::from(micro_batches(examples, &rows, batch_size, None));
    while let Some(rows) = batches.pop_front() {
        match score(rows) {
            Err(error) if error.is_out_of_memory() && rows.len() > 1 => {
                model.placement.settle();
                rows.rchunks(rows.len().div_ceil(2)).for_each(|half| batches.push_front(half));
            }
            Err(error) if error.is_out_of_memory() => {
                let row = &examples[rows[0]];
                return Err(error
                    .at(&row.location)
                    .with_hint(format!("set `data.max_length` below {}", row.tokens.len())));
            }
            scores => total += objective.loss(&scores?),
        }
        model.placement.trim();
        if !total.is_finite() {
            let cause = format!(
                "the evaluation loss is not finite, in the batch from {}",
                examples[rows[0]].location
            );
            return Err(Error::failure(cause).with_hint("the weights are damaged, or training has diverged"));
        }
    }
    let eval_loss =
        team.total(total)? / examples.iter().map(|example| objective.weight(example)).sum::<usize>() as f64;
    Ok(Evaluation { eval_loss, eval_perplexity: eval_loss.exp().min(f64::MAX) })
}
