//! The rows that batches are drawn from.

use std::cmp::Reverse;
use std::sync::Arc;

use super::packs::Packs;
use super::question::Question;
use crate::config::{Overlong, Recipe, Task};
use crate::data::check::Check;
use crate::data::example::Example;
use crate::data::prompting::Prompting;
use crate::data::store::Examples;

/// So many rows tell the usual length of a prompt.
const SAMPLED_ROWS: usize = 256;

/// A held-out prompt and the answer that the data gives.
#[derive(Debug, Clone)]
pub struct Sample {
    /// The question as a person would read it, without the chat template.
    pub question: String,
    pub prompt: Vec<u32>,
    pub answer: Vec<u32>,
}

#[derive(Clone)]
pub struct Dataset {
    pub examples: Examples,
    /// Only a training set has packs, and only under `train.packing`.
    pub packs: Option<Packs>,
    pub prompting: Prompting,
    /// The names of a classifier's labels.
    pub classes: Vec<String>,
    /// The first row that has a prompt to answer.
    pub sample: Option<Sample>,
    /// Only an evaluation set has these, and only under `[score]`.
    pub questions: Arc<[Question]>,
    /// Under GRPO, each row has one of its own, by which its answers are rewarded.
    pub row_questions: Arc<[Question]>,
    /// A hash of all that the rows hold, in their order.
    pub fingerprint: u64,
    /// The tokens that the length limits have cut or dropped.
    pub lost_tokens: u64,
    /// What the check of its rows has found.
    pub warnings: Vec<String>,
}

impl Dataset {
    /// What a batch size counts: its packs, or else its rows.
    pub fn units(&self) -> usize {
        self.packs.as_ref().map_or(self.examples.len(), Packs::count)
    }

    /// Its longest rows, as many as `units` rows or packs can hold.
    pub fn longest_rows(&self, units: usize) -> Vec<usize> {
        let mut rows: Vec<usize> = (0..self.examples.len()).collect();
        rows.sort_unstable_by_key(|row| (Reverse(self.examples.tokens(*row)), *row));
        let Some(packs) = &self.packs else { return rows.into_iter().take(units).collect() };
        let mut room = packs.capacity.saturating_mul(units);
        let mut fitting = Vec::new();
        for row in rows {
            let tokens = self.examples.tokens(row);
            if tokens <= room {
                room -= tokens;
                fitting.push(row);
            }
        }
        fitting
    }

    /// The lowest `data.max_length` under which the run goes on, and half of its rows or more still teach.
    pub fn least_useful_length(&self, recipe: &Recipe) -> usize {
        let sampled = (0..self.examples.len()).step_by(self.examples.len().div_ceil(SAMPLED_ROWS).max(1));
        let overlong = if recipe.is_set("data.overlong") { recipe.data.overlong } else { Overlong::Auto };
        let has_prompts = recipe.train.task.writes_text() || recipe.train.task == Task::Reward;
        let needed = |row: Example| {
            let untrained = row.labels.iter().take_while(|label| **label == Example::UNTRAINED);
            let prompt = if has_prompts { untrained.count() } else { 0 };
            match overlong {
                Overlong::Auto | Overlong::Truncate => prompt + 1,
                Overlong::Drop => row.longest(),
                // No row can train its first token, so that alone is no prompt.
                Overlong::Split if has_prompts && prompt <= 1 => 2,
                Overlong::Split | Overlong::Error => usize::MAX,
            }
        };
        let mut lengths = Vec::from_iter(sampled.map(|row| needed(self.examples.get(row))));
        lengths.sort_unstable();
        match lengths.last() {
            // One such row stops the run.
            Some(&usize::MAX) => usize::MAX,
            _ => lengths.get(lengths.len() / 2).copied().unwrap_or(0),
        }
    }

    pub fn check(&self) -> Check {
        let lengths = || self.examples.entries().map(|entry| entry.tokens as usize);
        let trained_tokens = self.examples.entries().map(|entry| u64::from(entry.targets)).sum();
        Check { lost_tokens: self.lost_tokens, ..Check::new(lengths, trained_tokens, self.warnings.clone()) }
    }
}
