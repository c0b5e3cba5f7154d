//! The micro-batches that a run will have, found without running it.

use std::cmp::Reverse;

use super::Job;
use super::gradients::StepPlan;
use crate::data::{Cursor, Order, shard_rows};
use crate::model::probe::Size;
use peft_kernels::random::Key;

/// Shared starts and untrained ends make a batch less than its rows, so several of the longest are laid out.
const LARGEST_TRIED: usize = 16;
const SAMPLED_STEPS: usize = 200;

/// Some of a run's steps, which stand for all.
pub struct Sample {
    /// The micro-batches of each, on the first replica.
    pub steps: Vec<Vec<Size>>,
    /// Of the whole run, as `summary.json` counts them.
    pub all_tokens: u64,
    pub sampled_tokens: u64,
}

impl Job {
    /// The rows of steps, each with the number of steps that it stands for: one whole epoch is like another.
    fn distinct_steps(&self) -> impl Iterator<Item = (Vec<usize>, usize)> {
        let schedule = self.schedule();
        let (epochs, rest) =
            (schedule.steps / schedule.steps_an_epoch, schedule.steps % schedule.steps_an_epoch);
        let stretches = [(0, epochs.min(1) * schedule.steps_an_epoch, epochs), (epochs, rest, 1)];
        stretches.into_iter().flat_map(|(epoch, steps, repeats)| {
            let (mut order, mut cursor) =
                (Order::new(&self.train, &self.recipe.train), Cursor { epoch, row: 0 });
            (0..steps).map(move |_| (order.take(&mut cursor), repeats))
        })
    }

    /// For each replica, its micro-batches of a step. A pipeline has `depth` devices.
    fn dealt(&self, rows: &[usize], depth: usize) -> Vec<Vec<Vec<usize>>> {
        let hands = shard_rows(&self.train.examples, rows, self.recipe.train.data_parallel.0.unwrap_or(1));
        let plan = StepPlan { keep: self.keep(), max_tokens: None, depth };
        hands.iter().map(|hand| self.split(hand, plan).into_iter().map(Vec::from).collect()).collect()
    }

    fn size_of(&self, rows: &[usize]) -> Size {
        let shape = &self.base.architecture;
        let dropout = (self.recipe.lora.lora_dropout > 0.0 || shape.dropout.is_any_on()).then(|| Key::new(0));
        Size::of(&self.objective.batch(shape, &self.train.examples, rows, dropout).input, rows.len())
    }

    pub fn largest_batch(&self, depth: usize) -> Size {
        let mut largest = Vec::new();
        for (rows, _) in self.distinct_steps() {
            let batches = self.dealt(&rows, depth).into_iter().flatten();
            largest.extend(batches.map(|batch| (Reverse(self.train.examples.token_count(&batch)), batch)));
            largest.sort_unstable();
            largest.truncate(LARGEST_TRIED);
        }
        largest
            .iter()
            .map(|(_, batch)| self.size_of(batch))
            .max_by_key(|size| size.tokens)
            .unwrap_or_default()
    }

    pub fn sample(&self, depth: usize) -> Sample {
        let schedule = self.schedule();
        let every = schedule.steps.min(2 * schedule.steps_an_epoch).div_ceil(SAMPLED_STEPS).max(1);
        let mut sample = Sample { steps: Vec::new(), all_tokens: 0, sampled_tokens: 0 };
        for (index, (rows, repeats)) in self.distinct_steps().enumerate() {
            let tokens = self.train.examples.token_count(&rows) as u64;
            sample.all_tokens = sample.all_tokens.saturating_add(tokens.saturating_mul(repeats as u64));
            if index % every == 0 {
                sample.sampled_tokens += tokens;
                sample
                    .steps
                    .push(self.dealt(&rows, depth)[0].iter().map(|batch| self.size_of(batch)).collect());
            }
        }
        sample
    }
}
