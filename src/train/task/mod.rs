//! The tasks. Each has one module, which makes its batches and turns the model's outputs into its loss, the
//! loss's gradient and its metrics.

pub mod base_head;
pub mod classify;
mod dpo;
mod evaluate;
mod objective;
mod orpo;
mod pairs;
mod sft;

pub use self::evaluate::{evaluate, evaluation_of, in_fitting_batches};
pub use self::objective::{MetricSums, Objective, Pending, Scorer, Weights};
use crate::config::{Recipe, Task};
use crate::data::Dataset;
use crate::error::Result;

/// `train` gives a classifier its labels, and their frequencies.
pub fn objective_of(recipe: &Recipe, train: &Dataset) -> Result<Box<dyn Objective + Send>> {
    let beta = recipe.train.beta;
    Ok(match recipe.train.task {
        Task::Sft => Box::new(sft::Sft),
        Task::Orpo => Box::new(orpo::Orpo { beta }),
        Task::Dpo => Box::new(dpo::Dpo { beta }),
        Task::Classify => Box::new(classify::Classify::new(recipe, train)?),
    })
}
