//! One step's passes through the model, which leave its gradients in the adapter.

use super::Job;
use crate::data::{Batch, Example, micro_batches};
use crate::error::{Error, Result};
use crate::model::{Keep, Model, Pass};
use crate::ops::Value;
use crate::random::Key;

/// How a step is run. None of this changes its update, beyond rounding.
#[derive(Debug, Clone, Copy)]
pub struct Method {
    pub keep: Keep,
    /// Micro-batches of more tokens are split.
    pub max_tokens: Option<usize>,
    /// What the gradients are multiplied by.
    pub loss_scale: f64,
}

/// A step's loss, still on its device.
pub struct PendingLoss<'a> {
    job: &'a Job,
    scores: Vec<Value>,
    scale: f64,
}

impl PendingLoss<'_> {
    /// Waits for the device.
    pub fn read(self) -> Result<f64> {
        self.scores.iter().map(|scores| Ok(self.job.objective().loss(&scores.to_vec()?) * self.scale)).sum()
    }
}

impl Job {
    /// The recipe's way, where memory is not short.
    pub(super) fn method(&self) -> Method {
        let keep = match (self.recipe.train.gradient_checkpointing, self.recipe.train.activation_offloading) {
            (false, _) => Keep::Everything,
            (true, false) => Keep::Inputs,
            (true, true) => Keep::InputsOnHost,
        };
        Method { keep, max_tokens: None, loss_scale: 1.0 }
    }

    /// Adds the gradient of a step's loss to the adapter's. The loss is normalized over the whole step,
    /// so that how the step is split changes only rounding.
    pub(super) fn accumulate_gradients(
        &self,
        model: &Model,
        step: usize,
        (examples, rows): (&[Example], &[usize]),
        method: Method,
    ) -> Result<PendingLoss<'_>> {
        let (settings, objective) = (&self.recipe.train, self.objective());
        let scale = 1.0 / rows.iter().map(|row| objective.weight(&examples[*row])).sum::<usize>() as f64;
        let has_dropout = self.adapter.settings.dropout > 0.0 || model.architecture.attention_dropout > 0.0;
        let dropout = has_dropout.then(|| Key::new(settings.seed).named("dropout").with(step as u64));
        let mut loss = PendingLoss { job: self, scores: Vec::new(), scale };
        for rows in micro_batches(examples, rows, settings.per_device_train_batch_size, method.max_tokens) {
            let batch = Batch::new(examples, rows, dropout);
            let pass = Pass::new(model, Some(&self.adapter), &batch.input)?;
            let (hidden, trace) = pass.trace(method.keep)?;
            let (scores, gradient) =
                objective.score(model, &batch, hidden, Some((scale * method.loss_scale) as f32))?;
            trace.backward(gradient.ok_or_else(|| Error::failure("the objective gave no gradient"))?)?;
            model.place.trim();
            loss.scores.push(scores);
        }
        Ok(loss)
    }
}
