//! The micro-batches that a run will have, found without running it.

use std::cmp::Reverse;

use super::job::Job;
use crate::data::{Cursor, Examples, Order, shard_groups};
use crate::memory::StepPlan;
use crate::model::probe::Size;
use peft_kernels::random::Key;

/// Shared prefixes and untrained ends make a batch less than its rows, so several of the longest are laid out.
const LARGEST_TRIED: usize = 16;
const SAMPLED_STEPS: usize = 200;

/// Some of a run's steps, which stand for all.
pub struct Sample {
    /// The micro-batches of each sampled step, on the first replica.
    pub steps: Vec<Vec<Size>>,
    /// The tokens of the whole run, as `summary.json` counts them.
    pub all_tokens: u64,
    pub sampled_tokens: u64,
}

/// The largest micro-batch of any replica, on a pipeline of `depth` devices.
pub fn largest(job: &Job, depth: usize) -> Size {
    let mut largest = Vec::new();
    for (rows, _) in distinct_steps(job) {
        for batch in batches_by_replica(job, &rows, depth).into_iter().flatten() {
            largest.push((Reverse(job.longest.examples.token_count(&batch)), batch));
        }
        largest.sort_unstable();
        largest.truncate(LARGEST_TRIED);
    }
    let sizes = largest.iter().map(|(_, batch)| size_of_batch(job, &job.longest.examples, batch));
    sizes.max_by_key(|size| size.tokens).unwrap_or_default()
}

pub fn sample(job: &Job, depth: usize) -> Sample {
    let schedule = job.schedule();
    let every = schedule.steps.min(2 * schedule.steps_an_epoch).div_ceil(SAMPLED_STEPS).max(1);
    let mut sample = Sample { steps: Vec::new(), all_tokens: 0, sampled_tokens: 0 };
    for (index, (rows, repeats)) in distinct_steps(job).enumerate() {
        let tokens = job.longest.examples.token_count(&rows) as u64;
        sample.all_tokens = sample.all_tokens.saturating_add(tokens.saturating_mul(repeats as u64));
        if index % every == 0 {
            let batches = &batches_by_replica(job, &rows, depth)[0];
            sample
                .steps
                .push(batches.iter().map(|batch| size_of_batch(job, &job.longest.examples, batch)).collect());
            sample.sampled_tokens += tokens;
        }
    }
    sample
}

/// The rows of steps, each with the number of steps that it stands for: one whole epoch is like another.
fn distinct_steps(job: &Job) -> impl Iterator<Item = (Vec<usize>, usize)> {
    let steps_of = |epoch: usize, steps: usize| {
        let mut order = Order::new(&job.train, &job.recipe.train);
        let mut cursor = Cursor { epoch, row: 0 };
        let iterations = job.recipe.train.num_iterations;
        let rounds = std::iter::repeat_with(move || job.with_groups(order.take(&mut cursor)));
        rounds.flat_map(move |rows| std::iter::repeat_n(rows, iterations)).take(steps)
    };
    let schedule = job.schedule();
    let whole_epochs = schedule.steps / schedule.steps_an_epoch;
    let first_epoch = steps_of(0, if whole_epochs > 0 { schedule.steps_an_epoch } else { 0 });
    let rest = steps_of(whole_epochs, schedule.steps % schedule.steps_an_epoch);
    first_epoch.map(move |rows| (rows, whole_epochs)).chain(rest.map(|rows| (rows, 1)))
}

/// Each replica's micro-batches of the step with these `rows`.
fn batches_by_replica(job: &Job, rows: &[usize], depth: usize) -> Vec<Vec<Vec<usize>>> {
    let settings = &job.recipe.train;
    let examples = &job.longest.examples;
    let shards = shard_groups(examples, rows, settings.group_size(), settings.data_parallel.0.unwrap_or(1));
    let plan = StepPlan::new(settings, depth);
    shards.iter().map(|shard| job.split(examples, shard, plan).into_iter().map(Vec::from).collect()).collect()
}

pub(super) fn size_of_batch(job: &Job, examples: &Examples, rows: &[usize]) -> Size {
    let shape = &job.base.architecture;
    let has_dropout = job.recipe.lora.lora_dropout > 0.0 || shape.dropout.is_any_on();
    let batch = job.objective.batch(shape, examples, rows, has_dropout.then(|| Key::new(0)));
    Size::of(&batch.input, rows.len())
}
