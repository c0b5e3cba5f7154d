//! What a task gathers of its rows, over batches and over replicas.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::train::distributed::ProcessGroup;

/// How many rows have each pair of a true and a predicted label. Pairs that no row has are left out.
pub(super) type Confusion = BTreeMap<(usize, usize), u64>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct TaggedWindow {
    /// Whether it goes on from the window before it.
    pub continues: bool,
    /// Each word's true tag, and its predicted one.
    pub tags: Vec<[u32; 2]>,
}

/// Sums over rows, from which the loss and the metrics follow. Those of batches and of replicas add up.
#[derive(Debug, Default)]
pub struct MetricSums {
    pub values: Vec<f64>,
    /// Only a classifier has one.
    pub(super) confusion: Confusion,
    /// Two numbers for each row, for the metrics that are no sums.
    pub(super) points: Vec<[f64; 2]>,
    /// An entity may span two windows, so they are kept by their rows' numbers.
    pub(super) tagged: BTreeMap<usize, TaggedWindow>,
    /// The routers' loss, times the rows.
    pub router_loss: f64,
}

impl MetricSums {
    pub fn merge(&mut self, Self { values, confusion, points, tagged, router_loss }: Self) {
        self.points.extend(points);
        self.tagged.extend(tagged);
        self.router_loss += router_loss;
        self.add(values);
        self.add_confusion(confusion);
    }

    pub(super) fn add_confusion(&mut self, more: impl IntoIterator<Item = ((usize, usize), u64)>) {
        for (labels, rows) in more {
            *self.confusion.entry(labels).or_default() += rows;
        }
    }

    pub fn add(&mut self, more: impl IntoIterator<Item = f64>) {
        for (index, value) in more.into_iter().enumerate() {
            match self.values.get_mut(index) {
                Some(sum) => *sum += value,
                None => self.values.push(value),
            }
        }
    }

    /// Adds up the sums of all replicas, in the order of their ranks.
    pub fn over_replicas(&self, group: &dyn ProcessGroup) -> Result<Self> {
        let mut total = Self::default();
        for mut sums in group.gather_floats(&[&self.values[..], &[self.router_loss]].concat())? {
            total.router_loss += sums.pop().unwrap_or(0.0);
            total.add(sums);
        }
        for (confusion, tagged) in
            group.gather(&(Vec::from_iter(self.confusion.clone()), self.tagged.clone()))?
        {
            total.add_confusion(confusion);
            total.tagged.extend(tagged);
        }
        total.points = group.gather_floats(self.points.as_flattened())?.concat().as_chunks().0.to_vec();
        Ok(total)
    }

    /// A sum to which no row has added is 0.
    pub(super) fn at(&self, index: usize) -> f64 {
        self.values.get(index).copied().unwrap_or(0.0)
    }
}
