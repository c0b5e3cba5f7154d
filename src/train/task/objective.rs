//! What the loop asks of a task.

use std::collections::BTreeMap;

use crate::adapter::Adapter;
use crate::data::{Batch, Example, Examples};
use crate::error::Result;
use crate::model::{Architecture, Model};
use crate::ops::Value;
use crate::run::metrics::Metrics;
use crate::train::distributed::ProcessGroup;
use peft_kernels::random::Key;

/// A loss has up to two sums, each divided by the total of its weights over the whole step.
pub type Weights = [f64; 2];

/// How many rows have each pair of a true and a predicted label. Pairs that no row has are left out.
pub(super) type Confusion = BTreeMap<(usize, usize), u64>;

/// Sums over rows, from which the loss and the metrics follow. Those of batches and of replicas add up.
#[derive(Debug, Default)]
pub struct MetricSums {
    pub values: Vec<f64>,
    /// Only a classifier has one.
    pub(super) confusion: Confusion,
    /// The routers' loss, times the rows.
    pub router_loss: f64,
}

impl MetricSums {
    pub fn merge(&mut self, Self { values, confusion, router_loss }: Self) {
        self.router_loss += router_loss;
        self.add(values);
        self.add_confusion(confusion);
    }

    pub(super) fn add_confusion(&mut self, more: impl IntoIterator<Item = ((usize, usize), u64)>) {
        for (labels, rows) in more {
            *self.confusion.entry(labels).or_default() += rows;
        }
    }

    pub fn add(&mut self, more: impl IntoIterator<Item = f64>) {
        for (index, value) in more.into_iter().enumerate() {
            match self.values.get_mut(index) {
                Some(sum) => *sum += value,
                None => self.values.push(value),
            }
        }
    }

    /// Adds up the sums of all replicas, in the order of their ranks.
    pub fn over_replicas(&self, group: &dyn ProcessGroup) -> Result<Self> {
        let mut total = Self::default();
        for mut sums in group.gather_floats(&[&self.values[..], &[self.router_loss]].concat())? {
            total.router_loss += sums.pop().unwrap_or(0.0);
            total.add(sums);
        }
        for confusion in group.gather(&Vec::from_iter(self.confusion.clone()))? {
            total.add_confusion(confusion);
        }
        Ok(total)
    }

    /// A sum to which no row has added is 0.
    pub(super) fn at(&self, index: usize) -> f64 {
        self.values.get(index).copied().unwrap_or(0.0)
    }
}

/// Reads a batch's sums. Where the gradient does not depend on them, they stay on the device until the end of
/// the step, so that the host does not wait.
pub type Pending = Box<dyn FnOnce() -> Result<MetricSums> + Send>;

pub trait Objective: Sync {
    /// The number of labels, if the model is to get a classifier in place of its language head.
    fn labels(&self) -> Option<usize> {
        None
    }

    /// Whether each batch also makes a forward pass through the model as it was at the start.
    fn has_reference_model(&self) -> bool {
        false
    }

    /// What a row adds to the totals that the loss's sums are divided by.
    fn weights(&self, example: &Example) -> Weights;

    /// `dropout` is the step's key, where any dropout is on.
    fn batch(&self, model: &Architecture, examples: &Examples, rows: &[usize], dropout: Option<Key>)
    -> Batch;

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

pub(super) fn metrics_of<const N: usize>(named: [(&str, f64); N]) -> Metrics {
    named.into_iter().map(|(name, value)| (name.to_owned(), value.into())).collect()
}

/// Sums in f64, so that the order of the terms hardly matters.
pub(super) fn sum_of(values: &[f32]) -> f64 {
    values.iter().copied().map(f64::from).sum()
}
