//! Gives the loop each step's rows, and samples their answers where the task has that.

use std::sync::atomic::AtomicBool;

use peft_kernels::random::Key;

use super::distributed::ProcessGroup;
use super::replica::Replica;
use super::rollouts::{FirstGroups, shown_group};
use super::sampler::Sampler;
use super::step_rows::StepRows;
use super::task::grpo;
use crate::config::{Task, Train};
use crate::data::Order;
use crate::error::Result;
use crate::run::Progress;
use crate::run::rollout::Rollout;

pub struct Feed<'a> {
    replica: Replica<'a>,
    group: &'a dyn ProcessGroup,
    order: Order<'a>,
    pub sampler: Box<dyn Sampler + 'a>,
    /// A run that is resumed has none.
    first_groups: Option<FirstGroups>,
}

/// Whether `step` trains on the model's own answers.
fn is_sampled(settings: &Train, step: usize) -> bool {
    let draw = Key::new(settings.seed).named("own answers").with(step as u64).fraction();
    settings.task == Task::Grpo || draw < settings.lmbda
}

impl<'a> Feed<'a> {
    pub fn new(replica: Replica<'a>, group: &'a dyn ProcessGroup, progress: &Progress) -> Self {
        let job = replica.job;
        Self {
            replica,
            group,
            order: Order::new(&job.train, &job.recipe.train),
            sampler: Box::new(replica.policy(&job.train, group)),
            first_groups: (progress.step == 0).then(FirstGroups::default),
        }
    }

    /// Gives `None` if a signal cuts the sampling short. Then, and after an error, `progress` is as it was, so that
    /// a checkpoint can still be saved.
    pub fn next(&mut self, progress: &mut Progress, stop: &AtomicBool) -> Result<Option<StepRows<'a>>> {
        let job = self.replica.job;
        let settings = &job.recipe.train;
        let step = progress.step + 1;
        let is_last_iteration = step.is_multiple_of(settings.num_iterations);
        if let Some(rollout) = &progress.rollout {
            let rows = StepRows::of_rollout(job, rollout)?;
            if is_last_iteration {
                progress.rollout = None;
            }
            return Ok(Some(rows));
        }

        let mut cursor = progress.cursor;
        let rows = self.order.take(&mut cursor);
        if !is_sampled(settings, step) {
            progress.cursor = cursor;
            return Ok(Some(StepRows::of_data(job, rows)));
        }
        let round = progress.step / settings.num_iterations;
        let Some(mut rollout) = self.sampler.rollout(round, &rows, stop)? else { return Ok(None) };
        if !is_last_iteration {
            rollout.log_probs = self.log_probs(&rollout, step)?;
        }
        let rows = StepRows::of_rollout(job, &rollout)?;

        if settings.task == Task::Grpo && self.group.is_leader() {
            progress.sampled_groups.extend(shown_group(job, step, &rollout));
            if let Some(warning) = self.first_groups.as_mut().and_then(|first| first.watch(&rollout)) {
                tracing::warn!("{warning}");
            }
        }
        progress.cursor = cursor;
        progress.rollout = (!is_last_iteration).then_some(rollout);
        Ok(Some(rows))
    }

    /// Later steps on the same answers compare their log-probabilities with these.
    fn log_probs(&self, rollout: &Rollout, step: usize) -> Result<Vec<Vec<f32>>> {
        let job = self.replica.job;
        let rows = StepRows::of_rollout(job, rollout)?;
        let own_rows = &rows.shards(self.group.size())[self.group.rank()];
        grpo::log_probs(&rows.whole(self.replica, self.group, own_rows, step), job.recipe.train.temperature)
    }
}
