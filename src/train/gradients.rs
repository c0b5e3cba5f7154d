//! One step's passes through the model, which leave its gradients in the adapter.

use super::task::{MetricSums, Pending, Scorer, Weights};
use super::{Job, Replica};
use crate::data::{Examples, micro_batches};
use crate::error::{Error, Result};
use crate::model::{Checkpointing, Pass};
use peft_kernels::random::Key;

/// With this many micro-batches for each device of a pipeline, filling and draining it costs under a fifth.
const BATCHES_A_DEVICE: usize = 4;
/// A pipeline does not split below this: each pass has to expand all the weights.
const MIN_PIPELINED_TOKENS: usize = 128;

/// How a step is run. None of this changes its update, beyond rounding.
#[derive(Debug, Clone, Copy)]
pub struct StepPlan {
    pub keep: Checkpointing,
    /// Micro-batches of more tokens are split.
    pub max_tokens: Option<usize>,
    /// How many micro-batches are under way at once.
    pub depth: usize,
}

/// What one replica does of a step.
pub struct Share<'a> {
    pub step: usize,
    pub examples: &'a Examples,
    pub batches: &'a [&'a [usize]],
    /// What the loss's sums are multiplied by for its gradient.
    pub scales: Weights,
}

impl Job {
    /// One replica's `rows` of a step, as micro-batches.
    pub(super) fn split<'r>(&self, rows: &'r [usize], plan: StepPlan) -> Vec<&'r [usize]> {
        let (examples, size) = (&self.train.examples, self.recipe.train.per_device_train_batch_size);
        let even = examples.token_count(rows).div_ceil(BATCHES_A_DEVICE * plan.depth);
        let for_overlap = (plan.depth > 1).then_some(even.max(MIN_PIPELINED_TOKENS));
        let of_packs = self.train.packs.as_ref().map(|packs| packs.capacity.saturating_mul(size));
        let max_tokens = [plan.max_tokens, for_overlap, of_packs].into_iter().flatten().min();
        micro_batches(examples, rows, if of_packs.is_some() { usize::MAX } else { size }, max_tokens)
    }
}

impl Replica<'_> {
    /// The recipe's way, where memory is not short.
    pub(super) fn plan(&self) -> StepPlan {
        StepPlan { keep: self.job.keep(), max_tokens: None, depth: self.model.placement.depth() }
    }

    /// Adds to the adapter's gradients. Returns each micro-batch's sums.
    pub(super) fn accumulate_gradients(&self, share: &Share, plan: StepPlan) -> Result<Vec<Pending>> {
        let (Self { job, model, adapter, .. }, Share { step, examples, batches, scales }) = (self, share);
        let has_dropout = adapter.settings.dropout > 0.0 || model.architecture.dropout.is_any_on();
        let dropout =
            has_dropout.then(|| Key::new(job.recipe.train.seed).named("dropout").with(*step as u64));
        model.placement.overlap(batches.len(), plan.depth, |index, lane| {
            let batch = job.objective.batch(&model.architecture, examples, batches[index], dropout);
            let pass = Pass::new(model, Some(adapter), &batch.input)?;
            let (hidden, trace) = pass.trace(plan.keep, lane)?;
            let (scores, gradient) = job.objective.score(&self.scorer(), &batch, hidden, Some(*scales))?;
            trace
                .backward(gradient.ok_or_else(|| Error::failure("the objective gave no gradient"))?, lane)?;
            model.placement.trim();
            Ok(scores)
        })
    }

    pub(super) fn scorer(&self) -> Scorer<'_> {
        let (adapter, reference) = (Some(&self.adapter), self.reference.as_ref());
        Scorer { objective: &*self.job.objective, model: self.model, adapter, reference }
    }

    /// `factor` over the totals of the weights of a whole step's `rows`.
    pub(super) fn scales(&self, rows: &[usize], factor: f64) -> Weights {
        let weights = rows.iter().map(|row| self.job.objective.weights(&self.job.train.examples.get(*row)));
        let totals =
            weights.fold([0.0; 2], |totals, weights| [totals[0] + weights[0], totals[1] + weights[1]]);
        totals.map(|total| if total > 0.0 { factor / total } else { 0.0 })
    }

    /// Adds `scale` times the gradient of the L1 penalty, and returns the penalty.
    pub(super) fn penalize(&self, scale: f64) -> Result<f64> {
        let coefficient = self.job.recipe.train.l1_coef;
        let weights = self
            .adapter
            .parameters()
            .into_iter()
            .filter(|(name, _)| coefficient > 0.0 && !name.ends_with(".bias"));
        weights.map(|(_, parameter)| Ok(coefficient * parameter.add_l1_gradient(coefficient * scale)?)).sum()
    }
}

/// It waits for the device.
pub(super) fn read_all(pending: Vec<Pending>) -> Result<MetricSums> {
    let mut total = MetricSums::default();
    pending.into_iter().try_for_each(|read| read().map(|sums| total.add(sums.0)))?;
    Ok(total)
}
