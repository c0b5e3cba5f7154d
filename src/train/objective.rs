//! The loss of supervised fine-tuning: the mean cross-entropy of the trained tokens.

use serde::{Deserialize, Serialize};

use crate::adapter::Adapter;
use crate::data::{Batch, Example, micro_batches};
use crate::error::{Error, Result};
use crate::model::{Model, Pass};
use crate::ops::{self, Value};

/// Turns final hidden states into a loss.
pub trait Objective: Sync {
    /// A row's share of what the summed loss is divided by.
    fn weight(&self, example: &Example) -> usize;

    /// The batch's summed loss and, given a `gradient_scale`, that multiple of its gradient by `hidden`.
    fn loss(
        &self,
        model: &Model,
        batch: &Batch,
        hidden: &Value,
        gradient_scale: Option<f32>,
    ) -> Result<(f64, Option<Value>)>;
}

pub struct NextToken;

impl Objective for NextToken {
    fn weight(&self, example: &Example) -> usize {
        example.targets().count()
    }

    fn loss(
        &self,
        model: &Model,
        batch: &Batch,
        hidden: &Value,
        gradient_scale: Option<f32>,
    ) -> Result<(f64, Option<Value>)> {
        let log_probs = model
            .place
            .run(|| ops::target_log_probs(hidden, &model.head, &batch.targets, gradient_scale.is_some()))?;
        let scaled = |(gradients, scale): (Value, f32)| {
            ops::scale_rows(&gradients, &vec![-scale; batch.targets.len()])
        };
        let gradient = log_probs.gradients.zip(gradient_scale).map(scaled).transpose()?;
        Ok((-log_probs.values.into_iter().map(f64::from).sum::<f64>(), gradient))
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
    examples: &[Example],
    batch_size: usize,
) -> Result<Evaluation> {
    let (rows, mut total): (Vec<usize>, f64) = ((0..examples.len()).collect(), 0.0);
    for rows in micro_batches(examples, &rows, batch_size) {
        let batch = Batch::new(examples, rows, None);
        total += objective.loss(model, &batch, &Pass::new(model, adapter, &batch.input)?.infer()?, None)?.0;
        model.place.trim();
        if !total.is_finite() {
            let cause = format!(
                "the evaluation loss is not finite, in the batch from {}",
                examples[rows[0]].location
            );
            return Err(Error::failure(cause).with_hint("the weights are damaged, or training has diverged"));
        }
    }
    let eval_loss = total / examples.iter().map(|example| objective.weight(example)).sum::<usize>() as f64;
    Ok(Evaluation { eval_loss, eval_perplexity: eval_loss.exp().min(f64::MAX) })
}
