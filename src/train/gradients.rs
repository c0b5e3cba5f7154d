//! One step's passes through the model, which leave its gradients in the adapter.

use super::Replica;
use crate::data::{Batch, Example, micro_batches, token_count};
use crate::error::{Error, Result};
use crate::model::{Keep, Pass};
use crate::ops::Value;
use crate::random::Key;

/// With this many micro-batches for each device of a pipeline, filling and draining it costs under a fifth.
const BATCHES_A_DEVICE: usize = 4;
/// A pipeline does not split below this: each pass has to expand all the weights.
const MIN_PIPELINED_TOKENS: usize = 128;

/// How a step is run. None of this changes its update, beyond rounding.
#[derive(Debug, Clone, Copy)]
pub struct Method {
    pub keep: Keep,
    /// Micro-batches of more tokens are split.
    pub max_tokens: Option<usize>,
    /// How many micro-batches are under way at once.
    pub depth: usize,
}

/// What one replica does of a step.
pub struct Share<'a> {
    pub step: usize,
    pub examples: &'a [Example],
    pub batches: &'a [&'a [usize]],
    /// What the summed loss is multiplied by for its gradient.
    pub gradient_scale: f64,
}

impl Replica<'_> {
    /// The recipe's way, where memory is not short.
    pub(super) fn method(&self) -> Method {
        Method { keep: self.job.keep(), max_tokens: None, depth: self.model.placement.depth() }
    }

    pub(super) fn split<'r>(&self, rows: &'r [usize], method: Method) -> Vec<&'r [usize]> {
        let (examples, size) = (&self.job.train.examples, self.job.recipe.train.per_device_train_batch_size);
        let even = token_count(examples, rows).div_ceil(BATCHES_A_DEVICE * method.depth);
        let for_overlap = (method.depth > 1).then_some(even.max(MIN_PIPELINED_TOKENS));
        micro_batches(examples, rows, size, method.max_tokens.into_iter().chain(for_overlap).min())
    }

    /// Adds to the adapter's gradients. Returns each micro-batch's scores, without waiting for the device.
    pub(super) fn accumulate_gradients(&self, share: &Share, method: Method) -> Result<Vec<Value>> {
        let (Self { job, model, adapter }, Share { step, examples, batches, gradient_scale }) = (self, share);
        let has_dropout = adapter.settings.dropout > 0.0 || model.architecture.attention_dropout > 0.0;
        let dropout =
            has_dropout.then(|| Key::new(job.recipe.train.seed).named("dropout").with(*step as u64));
        model.placement.overlap(batches.len(), method.depth, |index, lane| {
            let batch = Batch::new(examples, batches[index], dropout);
            let pass = Pass::new(model, Some(adapter), &batch.input)?;
            let (hidden, trace) = pass.trace(method.keep, lane)?;
            let (scores, gradient) =
                job.objective().score(model, &batch, hidden, Some(*gradient_scale as f32))?;
            trace
                .backward(gradient.ok_or_else(|| Error::failure("the objective gave no gradient"))?, lane)?;
            model.placement.trim();
            Ok(scores)
        })
    }

    /// The summed loss. It waits for the device.
    pub(super) fn read_loss(&self, scores: &[Value]) -> Result<f64> {
        scores.iter().map(|scores| Ok(self.job.objective().loss(&scores.to_vec()?))).sum()
    }
}
