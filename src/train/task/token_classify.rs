//! A tag for each word: the mean cross-entropy of the words' first tokens.

use super::classify::{log_softmax, probabilities};
use super::entities;
use super::objective::{Objective, Pending, Scorer, Weights, scored_on_host};
use super::sums::{MetricSums, TaggedWindow};
use crate::data::{Batch, Example};
use crate::error::Result;
use crate::ops::Value;
use crate::run::metrics::Metrics;

// The indices of the sums.
const LOSS: usize = 0;
const WORDS: usize = 1;

pub(super) struct TokenClassify {
    pub tags: Vec<String>,
}

impl Objective for TokenClassify {
    fn weights(&self, example: &Example) -> Weights {
        [example.words().len() as f64, 0.0]
    }

    fn score(
        &self,
        _: &Scorer,
        batch: &Batch,
        logits: Value,
        scales: Option<Weights>,
    ) -> Result<(Pending, Option<Value>)> {
        let [scale, _] = scales.unwrap_or_default();
        let mut sums = MetricSums::default();
        let mut gradient = Vec::new();
        let mut tags = Vec::new();
        for (row, tag) in logits.to_vec()?.chunks(self.tags.len()).zip(&batch.targets) {
            let (predicted, shares) = probabilities(row);
            sums.add([-log_softmax(row)[*tag as usize], 1.0]);
            tags.push([*tag, predicted as u32]);
            gradient.extend(
                shares
                    .into_iter()
                    .zip(0..)
                    .map(|(share, own)| (scale * (share - f64::from(own == *tag))) as f32),
            );
        }
        if scales.is_none() {
            for member in &batch.members {
                let window =
                    TaggedWindow { continues: member.continues, tags: tags[member.outputs.clone()].to_vec() };
                sums.tagged.insert(member.row, window);
            }
        }
        scored_on_host(sums, &logits, gradient, scales)
    }

    fn loss(&self, sums: &MetricSums) -> f64 {
        sums.at(LOSS) / sums.at(WORDS)
    }

    fn evaluation_metrics(&self, sums: &MetricSums) -> Metrics {
        let mut rows: Vec<Vec<[&str; 2]>> = Vec::new();
        for window in sums.tagged.values() {
            let named = window.tags.iter().map(|tags| tags.map(|tag| self.tags[tag as usize].as_str()));
            match rows.last_mut() {
                Some(row) if window.continues => row.extend(named),
                _ => rows.push(named.collect()),
            }
        }
        entities::metrics(&rows)
    }
}
