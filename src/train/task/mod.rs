//! The tasks: each turns a model's outputs into a loss, its gradient and metrics.

mod classify;
mod evaluate;
mod preference;
mod sft;

pub use self::classify::probabilities;
pub use self::evaluate::{Evaluation, in_fitting_batches};
use crate::adapter::Adapter;
use crate::config::{Recipe, Task};
use crate::data::{Batch, Dataset, Example, Examples};
use crate::error::Result;
use crate::model::{Architecture, Model};
use crate::ops::Value;
use peft_kernels::random::Key;

/// A loss has up to two sums, each divided by the total of its weights over the whole step.
pub type Weights = [f64; 2];
/// By name, `loss` first.
pub type Metrics = serde_json::Map<String, serde_json::Value>;

/// Sums over rows, from which the metrics follow. Those of batches and of replicas add up.
#[derive(Debug, Default)]
pub struct MetricSums(pub Vec<f64>);

impl MetricSums {
    pub fn add(&mut self, more: impl IntoIterator<Item = f64>) {
        for (index, value) in more.into_iter().enumerate() {
            match self.0.get_mut(index) {
                Some(sum) => *sum += value,
                None => self.0.push(value),
            }
        }
    }

    fn at(&self, index: usize) -> f64 {
        self.0.get(index).copied().unwrap_or(0.0)
    }
}

/// A batch's sums. Where the gradient does not depend on it, it is read only at the end of the step.
pub type Pending = Box<dyn FnOnce() -> Result<MetricSums> + Send>;

pub trait Objective: Sync {
    fn weights(&self, example: &Example) -> Weights;

    /// `dropout` is the step's key, where any dropout is on.
    fn batch(&self, model: &Architecture, examples: &Examples, rows: &[usize], dropout: Option<Key>)
    -> Batch;

    /// Given `scales`, it also returns the gradient by `outputs` of the loss's sums, so scaled.
    fn score(
        &self,
        scorer: &Scorer,
        batch: &Batch,
        outputs: Value,
        scales: Option<Weights>,
    ) -> Result<(Pending, Option<Value>)>;

    fn loss(&self, sums: &MetricSums) -> f64;

    /// Besides the loss.
    fn metrics(&self, sums: &MetricSums, is_evaluation: bool) -> Metrics;
}

/// A model, as a task sees it.
#[derive(Clone, Copy)]
pub struct Scorer<'a> {
    pub objective: &'a dyn Objective,
    pub model: &'a Model,
    pub adapter: Option<&'a Adapter>,
    /// The policy that DPO compares with; `None` for the base model.
    pub reference: Option<&'a Adapter>,
}

/// `train` gives a classifier its labels, and their frequencies.
pub fn objective_of(recipe: &Recipe, train: &Dataset) -> Result<Box<dyn Objective + Send>> {
    let beta = recipe.train.beta;
    Ok(match recipe.train.task {
        Task::Sft => Box::new(sft::Sft),
        Task::Orpo => Box::new(preference::Preference { beta, is_orpo: true }),
        Task::Dpo => Box::new(preference::Preference { beta, is_orpo: false }),
        Task::Classify => Box::new(classify::Classify::new(recipe, train)?),
    })
}

fn metrics_of<const N: usize>(named: [(&str, f64); N]) -> Metrics {
    named.into_iter().map(|(name, value)| (name.to_owned(), value.into())).collect()
}
