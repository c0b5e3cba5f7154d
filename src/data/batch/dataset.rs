//! The rows that batches are drawn from.

use std::cmp::Reverse;
use std::sync::Arc;

use super::packs::Packs;
use super::question::Question;
use crate::data::check::Check;
use crate::data::prompting::Prompting;
use crate::data::store::Examples;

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

    pub fn check(&self) -> Check {
        let lengths = || self.examples.entries().map(|entry| entry.tokens as usize);
        let trained_tokens = self.examples.entries().map(|entry| u64::from(entry.targets)).sum();
        Check { lost_tokens: self.lost_tokens, ..Check::new(lengths, trained_tokens, self.warnings.clone()) }
    }
}
