//! The rows of one optimizer step: the data's own, or the answers that the model has sampled.

use peft_kernels::random::Key;

use super::job::Job;
use super::sampler::answered;
use super::task::{Objective, OwnedObjective};
use crate::config::{Task, Train};
use crate::data::{Examples, shard_groups};
use crate::error::Result;
use crate::run::rollout::Rollout;

pub struct StepRows<'a> {
    job: &'a Job,
    pub examples: Examples,
    /// Those of all replicas. The loss is normalized over them, so that how the step is split changes only rounding.
    pub rows: Vec<usize>,
    objective: Option<OwnedObjective>,
    group_size: usize,
}

/// Whether `step` trains on the model's own answers.
pub fn is_sampled(settings: &Train, step: usize) -> bool {
    settings.task == Task::Grpo
        || Key::new(settings.seed).named("own answers").with(step as u64).fraction() < settings.lmbda
}

impl<'a> StepRows<'a> {
    pub fn of_data(job: &'a Job, rows: Vec<usize>) -> Self {
        Self { job, examples: job.train.examples.clone(), rows, objective: None, group_size: 1 }
    }

    pub fn of_rollout(job: &'a Job, rollout: &Rollout) -> Result<Self> {
        Ok(Self {
            job,
            examples: answered(&job.train.examples, rollout)?,
            rows: (0..rollout.answers.len()).collect(),
            objective: job.objective.for_rollout(rollout),
            group_size: rollout.group_size(),
        })
    }

    pub fn objective(&self) -> &dyn Objective {
        self.objective.as_deref().unwrap_or(&*self.job.objective)
    }

    /// The rows that each replica runs. A group stays together, so that its prompt is computed once.
    pub fn shards(&self, replicas: usize) -> Vec<Vec<usize>> {
        let trained =
            Vec::from_iter(self.rows.iter().copied().filter(|row| self.objective().is_trained(*row)));
        shard_groups(&self.examples, &trained, self.group_size, replicas)
    }
}
