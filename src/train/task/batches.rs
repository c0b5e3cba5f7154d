//! Runs rows through a model without a gradient, in batches that fit.

use std::collections::VecDeque;

use crate::data::{Examples, micro_batches};
use crate::error::Result;
use crate::model::Model;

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
