//! The order of rows: a function of the recipe, the rows' lengths and the epoch alone.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use serde::{Deserialize, Serialize};

use super::dataset::Dataset;
use crate::config::Train;
use crate::data::store::Examples;
use peft_kernels::random::Key;

/// How far a run has come through the data.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub epoch: usize,
    /// The rows of this epoch that are done, or its packs.
    pub row: usize,
}

pub struct Order<'a> {
    data: &'a Dataset,
    settings: &'a Train,
    /// The latest epoch, and the order of its rows or packs.
    current: Option<(usize, Vec<usize>)>,
}

impl<'a> Order<'a> {
    pub fn new(data: &'a Dataset, settings: &'a Train) -> Self {
        Self { data, settings, current: None }
    }

    /// The rows of the step at `cursor`, which moves past them. An epoch's last step may be short.
    pub fn take(&mut self, cursor: &mut Cursor) -> Vec<usize> {
        let order = match &mut self.current {
            Some((epoch, order)) if *epoch == cursor.epoch => order,
            stale => &mut stale.insert((cursor.epoch, epoch_order(self.data, self.settings, cursor.epoch))).1,
        };
        let units: Vec<usize> =
            order.iter().skip(cursor.row).take(self.settings.units_a_step()).copied().collect();
        cursor.row += units.len();
        if cursor.row >= order.len() {
            *cursor = Cursor { epoch: cursor.epoch + 1, row: 0 };
        }
        match &self.data.packs {
            Some(packs) => units.into_iter().flat_map(|pack| packs.rows(pack)).collect(),
            None => units,
        }
    }
}

/// Gives each of `replicas` about equally many tokens of `rows`, which keep their order.
pub fn shard_rows(examples: &Examples, rows: &[usize], replicas: usize) -> Vec<Vec<usize>> {
    shard_groups(examples, rows, 1, replicas)
}

/// The same, where each `group_size` of the rows stay together.
pub fn shard_groups(
    examples: &Examples,
    rows: &[usize],
    group_size: usize,
    replicas: usize,
) -> Vec<Vec<usize>> {
    let groups = Vec::from_iter(rows.chunks(group_size));
    let mut longest_first: Vec<usize> = (0..groups.len()).collect();
    longest_first.sort_by_key(|at| Reverse(examples.token_count(groups[*at])));
    let mut loads: BinaryHeap<_> = (0..replicas).map(|rank| Reverse((0, rank))).collect();
    let mut shards = vec![Vec::new(); replicas];
    for at in longest_first {
        let Some(Reverse((load, rank))) = loads.pop() else { break };
        shards[rank].push(at);
        loads.push(Reverse((load + examples.token_count(groups[at]), rank)));
    }
    for shard in &mut shards {
        shard.sort_unstable();
    }
    shards.into_iter().map(|shard| shard.into_iter().flat_map(|at| groups[at]).copied().collect()).collect()
}

fn epoch_order(data: &Dataset, settings: &Train, epoch: usize) -> Vec<usize> {
    let examples = &data.examples;
    if !settings.shuffle {
        return (0..data.units()).collect();
    }
    let mut order = Key::new(settings.seed).named("order").with(epoch as u64).permutation(data.units());
    if settings.group_by_length && data.packs.is_none() {
        // As in transformers: stretches of up to 50 steps are sorted, and the longest row comes first,
        // so that a lack of memory shows at once.
        let step = settings.units_a_step();
        let longest_first = |row: &usize| Reverse(examples.tokens(*row));
        let stretch = (examples.len() / step / 4).clamp(1, 50) * step;
        for rows in order.chunks_mut(stretch) {
            rows.sort_by_key(longest_first);
        }
        if let Some(longest) = (0..order.len()).min_by_key(|at| longest_first(&order[*at])) {
            order.swap(0, longest);
        }
    }
    order
}
