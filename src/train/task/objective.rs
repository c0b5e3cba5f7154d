//! What the loop asks of a task.

use candle_core::{Device::Cpu, Tensor};

use super::batches::in_fitting_batches;
use super::sums::MetricSums;
use crate::adapter::Adapter;
use crate::data::{Batch, Example, Examples};
use crate::error::Result;
use crate::model::{Architecture, Model, Pass};
use crate::ops::Value;
use crate::run::metrics::Metrics;
use crate::run::rollout::Rollout;
use crate::train::distributed::ProcessGroup;
use peft_kernels::random::Key;

/// A loss has up to two sums, each divided by the total of its weights over the whole step.
pub type Weights = [f64; 2];

/// Reads a batch's sums. Where the gradient does not depend on them, they stay on the device until the end of
/// the step, so that the host does not wait.
pub type Pending = Box<dyn FnOnce() -> Result<MetricSums> + Send>;

pub type OwnedObjective = Box<dyn Objective + Send>;

pub trait Objective: Sync {
    /// What the biases of a new head start from.
    fn initial_bias(&self) -> Option<Vec<f32>> {
        None
    }

    /// Whether each batch also makes a forward pass through the model as it was at the start.
    fn has_reference_model(&self) -> bool {
        false
    }

    /// How many passes without a gradient a step makes over each of its rows.
    fn forward_passes(&self) -> usize {
        usize::from(self.has_reference_model())
    }

    /// The objective of a step whose rows are the answers of `rollout`, where that is not this one.
    fn for_rollout(&self, _rollout: &Rollout) -> Option<OwnedObjective> {
        None
    }

    /// The objective of a step in which each row's loss depends on the other rows, once those have been run. Every
    /// replica must call this.
    fn for_step(&self, _step: &Step) -> Result<Option<OwnedObjective>> {
        Ok(None)
    }

    /// The sums of a whole evaluation, where they do not come from its batches. Every replica must call this.
    fn evaluate_at_once(&self, _step: &Step) -> Result<Option<MetricSums>> {
        Ok(None)
    }

    /// It is false for a row that is known to have no gradient, and so needs no pass.
    fn is_trained(&self, _row: usize) -> bool {
        true
    }

    /// What a row adds to the totals that the loss's sums are divided by.
    fn weights(&self, _example: &Example) -> Weights {
        [1.0, 0.0]
    }

    /// `dropout` is the step's key, where any dropout is on. The default suits a head.
    fn batch(
        &self,
        model: &Architecture,
        examples: &Examples,
        rows: &[usize],
        dropout: Option<Key>,
    ) -> Batch {
        Batch::for_head(model, examples, rows, dropout)
    }

    /// Returns the batch's sums. Given `scales`, it also returns the gradient of the scaled loss with respect to
    /// `outputs`.
    fn score(
        &self,
        scorer: &Scorer,
        batch: &Batch,
        outputs: Value,
        scales: Option<Weights>,
    ) -> Result<(Pending, Option<Value>)>;

    fn loss(&self, sums: &MetricSums) -> f64;

    /// What a training step logs besides the loss.
    fn training_metrics(&self, _sums: &MetricSums) -> Metrics {
        Metrics::new()
    }

    /// What an evaluation reports besides the loss.
    fn evaluation_metrics(&self, sums: &MetricSums) -> Metrics {
        self.training_metrics(sums)
    }
}

/// A model, as a task sees it.
#[derive(Clone, Copy)]
pub struct Scorer<'a> {
    pub objective: &'a dyn Objective,
    pub model: &'a Model,
    pub adapter: Option<&'a Adapter>,
    /// The adapter of the reference model, or `None` if that is the base model.
    pub reference: Option<&'a Adapter>,
}

impl Scorer<'_> {
    /// The log-probabilities of the batch's targets under `adapter`, with no gradient.
    pub(super) fn log_probs(
        &self,
        adapter: Option<&Adapter>,
        batch: &Batch,
        temperature: f32,
    ) -> Result<Vec<f32>> {
        let pass = Pass::new(self.model, adapter, &batch.input)?;
        pass.tempered_log_probs(&pass.infer()?, &batch.targets, temperature, false)?.values.to_vec()
    }
}

/// The rows that a task is given at once: those of an optimizer step, or of an evaluation.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub scorer: Scorer<'a>,
    pub group: &'a dyn ProcessGroup,
    pub examples: &'a Examples,
    /// Those of all replicas.
    pub rows: &'a [usize],
    pub own_rows: &'a [usize],
    pub batch_size: usize,
    pub dropout: Option<Key>,
    /// Whether one pass of one replica takes all rows.
    pub is_one_batch: bool,
}

impl Step<'_> {
    /// Runs `work` on this replica's rows, a batch at a time.
    pub(super) fn for_own_batches(&self, work: impl FnMut(&[usize]) -> Result<()>) -> Result<()> {
        in_fitting_batches(self.scorer.model, self.examples, self.own_rows, self.batch_size, work)
    }
}

/// What [`Objective::score`] returns, where the host has found the `gradient` by the `outputs`.
pub(super) fn scored_on_host(
    sums: MetricSums,
    outputs: &Value,
    gradient: Vec<f32>,
    scales: Option<Weights>,
) -> Result<(Pending, Option<Value>)> {
    let mut on_device = None;
    if scales.is_some() {
        on_device =
            Some(Value::activations(outputs.device(), &Tensor::from_vec(gradient, &outputs.shape(), &Cpu)?)?);
    }
    Ok((Box::new(|| Ok(sums)), on_device))
}

pub(super) fn log_sigmoid(x: f64) -> f64 {
    x.min(0.0) - (-x.abs()).exp().ln_1p()
}

pub fn sigmoid(x: f64) -> f64 {
    log_sigmoid(x).exp()
}

/// A share of nothing is 0, as in scikit-learn.
pub(super) fn share(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

pub(super) fn metrics_of<const N: usize>(named: [(&str, f64); N]) -> Metrics {
    named.into_iter().map(|(name, value)| (name.to_owned(), value.into())).collect()
}

/// Sums in f64, so that the order of the terms hardly matters.
pub(super) fn sum_of(values: &[f32]) -> f64 {
    values.iter().copied().map(f64::from).sum()
}
