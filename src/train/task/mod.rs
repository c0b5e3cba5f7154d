//! The tasks. Each has one module, which makes its batches and turns the model's outputs into its loss, the
//! loss's gradient and its metrics.

pub mod base_head;
mod batches;
pub mod classify;
pub mod distill;
mod dpo;
mod embed;
pub mod entities;
mod evaluate;
pub mod grpo;
mod kto;
mod multi_label;
mod objective;
mod orpo;
mod pairs;
mod regress;
mod reward;
mod sft;
mod sums;
mod token_classify;

pub use self::batches::in_fitting_batches;
pub use self::evaluate::{evaluate, evaluation_of};
pub use self::objective::{Objective, OwnedObjective, Pending, Scorer, Step, Weights, sigmoid};
pub use self::sums::MetricSums;
use crate::config::{Recipe, Task};
use crate::data::Dataset;
use crate::error::Result;
use crate::model::Base;

/// Refuses training rows from which the task would learn nothing.
pub fn check_rows(recipe: &Recipe, train: &Dataset) -> Result<()> {
    match recipe.train.task {
        Task::Regress => regress::check(recipe, train),
        Task::Embed => embed::check(recipe, train),
        _ => Ok(()),
    }
}

/// `train` gives a head its labels, and their frequencies.
pub fn objective_of(recipe: &Recipe, base: &Base, train: &Dataset) -> Result<OwnedObjective> {
    let settings = &recipe.train;
    let beta = settings.beta;
    Ok(match settings.task {
        Task::Sft => Box::new(sft::Sft),
        Task::Orpo => Box::new(orpo::Orpo { beta }),
        Task::Dpo => Box::new(dpo::Dpo { beta }),
        Task::Kto => Box::new(kto::Kto::new(recipe, &base.architecture)),
        Task::Grpo => Box::new(grpo::Grpo::new(recipe)),
        Task::Distill => Box::new(distill::Distill::new(settings, base)),
        Task::Reward => Box::new(reward::Reward { centering: settings.center_rewards_coefficient }),
        Task::Classify => Box::new(classify::Classify::new(recipe, train)?),
        Task::Regress => Box::new(regress::Regress::new(train)),
        Task::MultiLabel => Box::new(multi_label::MultiLabel::new(train)),
        Task::TokenClassify => Box::new(token_classify::TokenClassify { tags: train.classes.clone() }),
        Task::Embed => Box::new(embed::Embed::new(settings.scale)),
    })
}
