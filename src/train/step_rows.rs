//! The rows of one optimizer step: the data's own, or the answers that the model has sampled.

use super::distributed::ProcessGroup;
use super::job::Job;
use super::replica::Replica;
use super::sampler::answered;
use super::task::{Objective, OwnedObjective, Step};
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

    /// All of the step with this `number`, as its task is given it.
    pub fn whole<'s>(
        &'s self,
        replica: Replica<'s>,
        group: &'s dyn ProcessGroup,
        own_rows: &'s [usize],
        number: usize,
    ) -> Step<'s> {
        Step {
            scorer: replica.scorer(),
            group,
            examples: &self.examples,
            rows: &self.rows,
            own_rows,
            batch_size: self.job.recipe.train.per_device_train_batch_size,
            dropout: replica.dropout_key(number),
            is_one_batch: false,
        }
    }

    /// The rows that each replica runs. A group stays together, so that its prompt is computed once.
    pub fn shards(&self, replicas: usize) -> Vec<Vec<usize>> {
        let trained =
            Vec::from_iter(self.rows.iter().copied().filter(|row| self.objective().is_trained(*row)));
        shard_groups(&self.examples, &trained, self.group_size, replicas)
    }
}
