//! One copy of the model and the adapter, and the passes that leave a step's gradients in it.

use super::batch_sizes::size_of_batch;
use super::distributed::ProcessGroup;
use super::job::Job;
use super::recomputation::Recomputation;
use super::sampler::Policy;
use super::task::{MetricSums, Objective, Pending, Scorer, Weights};
use crate::adapter::Adapter;
use crate::data::{Dataset, Examples};
use crate::error::{Error, Result};
use crate::memory::{StepPlan, host};
use crate::model::probe::Size;
use crate::model::{Model, Pass};
use peft_kernels::random::Key;

#[derive(Clone, Copy)]
pub struct Replica<'a> {
    pub job: &'a Job,
    pub model: &'a Model,
    pub adapter: &'a Adapter,
    /// The policy that DPO, KTO and GRPO compare with, unless that is the base model.
    pub reference: Option<&'a Adapter>,
}

/// One replica's part of a step.
pub struct Shard<'a> {
    pub step: usize,
    pub objective: &'a dyn Objective,
    pub examples: &'a Examples,
    pub batches: &'a [&'a [usize]],
    /// What the loss's sums are multiplied by for its gradient.
    pub scales: Weights,
    /// What each row's share of the routers' loss is multiplied by, besides its coefficient.
    pub row_scale: f64,
}

impl<'a> Replica<'a> {
    /// How the recipe runs a step, where memory is not short.
    pub(super) fn step_plan(&self) -> StepPlan {
        StepPlan::new(&self.job.recipe.train, self.model.placement.depth())
    }

    /// Adds to the adapter's gradients. Returns each micro-batch's sums.
    pub(super) fn accumulate_gradients(
        &self,
        shard: &Shard,
        plan: StepPlan,
        recomputation: &Recomputation,
    ) -> Result<Vec<Pending>> {
        let Self { job, model, adapter, .. } = *self;
        let objective = shard.objective;
        let dropout = self.dropout_key(shard.step);
        recomputation.begin_step();
        let plan = StepPlan { depth: plan.depth.min(shard.batches.len()), ..plan };
        // Micro-batches that are under way at once share their devices' buffers, so the largest stands for all.
        let mut largest = None;
        if plan.depth > 1 {
            let sizes = shard.batches.iter().map(|rows| size_of_batch(job, shard.examples, rows));
            largest = sizes.max_by_key(|size| size.tokens);
        }
        model.placement.overlap(shard.batches.len(), plan.depth, |index, lane| {
            let batch = objective.batch(&model.architecture, shard.examples, shard.batches[index], dropout);
            let mut pass = Pass::new(model, Some(adapter), &batch.input)?;
            if job.router_loss_coefficient() > 0.0 {
                pass = pass.balancing(&batch.rows, job.recipe.train.per_device_train_batch_size);
            }
            let size = largest.unwrap_or_else(|| Size::of(&batch.input, shard.batches[index].len()));
            let (hidden, trace) = pass.trace(recomputation.choose(size, plan), lane)?;
            let (sums, gradient) = objective.score(&self.scorer(), &batch, hidden, Some(shard.scales))?;
            let gradient = gradient.ok_or_else(|| Error::failure("the objective gave no gradient"))?;
            let router_loss = pass.router_loss(job.router_loss_coefficient() * shard.row_scale)?;
            trace.backward(gradient, lane)?;
            model.placement.trim();
            let read = move || {
                let mut sums = sums()?;
                sums.router_loss = router_loss;
                Ok(sums)
            };
            Ok(Box::new(read) as Pending)
        })
    }

    pub(super) fn scorer(&self) -> Scorer<'a> {
        let Self { job, model, adapter, reference } = *self;
        Scorer { objective: &*job.objective, model, adapter: Some(adapter), reference }
    }

    pub(super) fn policy(&self, data: &'a Dataset, group: &'a dyn ProcessGroup) -> Policy<'a> {
        let Job { recipe, tokenizer, graders, .. } = self.job;
        Policy { recipe, tokenizer, graders, scorer: self.scorer(), data, group }
    }

    /// A step has one where any dropout is on.
    pub(super) fn dropout_key(&self, step: usize) -> Option<Key> {
        let has_dropout = self.adapter.settings.dropout > 0.0 || self.model.architecture.dropout.is_any_on();
        has_dropout.then_some(Key::new(self.job.recipe.train.seed).named("dropout").with(step as u64))
    }

    /// Divides `factor` by the totals of the loss's weights over a whole step's `rows`.
    pub(super) fn scales(&self, examples: &Examples, rows: &[usize], factor: f64) -> Weights {
        let mut totals = Weights::default();
        for row in rows {
            let weights = self.job.objective.weights(&examples.get(*row));
            for (total, weight) in totals.iter_mut().zip(weights) {
                *total += weight;
            }
        }
        totals.map(|total| if total > 0.0 { factor / total } else { 0.0 })
    }

    /// Adds `scale` times the gradient of the L1 penalty, and returns the penalty.
    pub(super) fn penalize(&self, scale: f64) -> Result<f64> {
        let coefficient = self.job.recipe.train.l1_coef;
        let mut penalty = 0.0;
        if coefficient > 0.0 {
            for (name, parameter) in self.adapter.parameters() {
                if !name.ends_with(".bias") {
                    penalty += coefficient * parameter.add_l1_gradient(coefficient * scale)?;
                }
            }
        }
        Ok(penalty)
    }
}

/// Waits for the device, and adds up the sums of a step's micro-batches.
pub(super) fn read_all(pending: Vec<Pending>) -> Result<MetricSums> {
    let mut total = MetricSums::default();
    for read in pending {
        total.merge(read()?);
    }
    Ok(total)
}

/// The most that a model's GPUs have allocated, plus the process's peak resident memory if it uses a CPU. Of the
/// replicas of one process, only one is to pass `with_process`. Where the system does not tell the resident
/// memory, what the CPU devices have allocated stands in for it.
pub fn peak_memory_bytes(model: &Model, with_process: bool) -> usize {
    let mut on_gpus = 0;
    let mut on_cpus = 0;
    for device in &model.placement.devices {
        if device.is_gpu() {
            on_gpus += device.peak_bytes();
        } else {
            on_cpus += device.peak_bytes();
        }
    }
    if on_cpus > 0
        && let Some(resident) = host::peak_resident_bytes()
    {
        on_cpus = if with_process { resident } else { 0 };
    }
    on_gpus + on_cpus
}
