//! The rows that a task is given at once: those of an optimizer step, or of an evaluation.

use std::collections::VecDeque;

use peft_kernels::random::Key;

use super::objective::Scorer;
use crate::data::{Examples, micro_batches};
use crate::error::Result;
use crate::model::Model;
use crate::train::distributed::ProcessGroup;

#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub scorer: Scorer<'a>,
    pub group: &'a dyn ProcessGroup,
    pub examples: &'a Examples,
    /// Those of all replicas.
    pub rows: &'a [usize],
    pub own_rows: &'a [usize],
    pub batch_size: usize,
    pub dropout: Option<Key>,
    /// Whether one pass of one replica takes all rows.
    pub is_one_batch: bool,
}

impl Step<'_> {
    /// Runs `work` on this replica's rows, a batch at a time.
    pub(super) fn for_own_batches(&self, work: impl FnMut(&[usize]) -> Result<()>) -> Result<()> {
        in_fitting_batches(self.scorer.model, self.examples, self.own_rows, self.batch_size, work)
    }
}

/// Runs `work` on all `rows`, in their order. A batch that runs out of memory is halved.
pub fn in_fitting_batches(
    model: &Model,
    examples: &Examples,
    rows: &[usize],
    batch_size: usize,
    mut work: impl FnMut(&[usize]) -> Result<()>,
) -> Result<()> {
    let mut batches = VecDeque::from(micro_batches(examples, rows, batch_size, None));
    while let Some(rows) = batches.pop_front() {
        match work(rows) {
            Err(error) if error.is_out_of_memory() && rows.len() > 1 => {
                model.placement.settle();
                let (first, second) = rows.split_at(rows.len() / 2);
                batches.push_front(second);
                batches.push_front(first);
            }
            Err(error) if error.is_out_of_memory() => {
                let row = &examples.get(rows[0]);
                let hint = format!("set `data.max_length` below {}", row.tokens.len());
                return Err(error.at(&row.location).with_hint(hint));
            }
            outcome => outcome?,
        }
        model.placement.trim();
    }
    Ok(())
}
