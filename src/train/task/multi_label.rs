//! A set of tags for each row: the mean binary cross-entropy over rows and tags.

use super::objective::{
    Objective, Pending, Scorer, Weights, log_sigmoid, metrics_of, scored_on_host, share, sigmoid,
};
use super::sums::MetricSums;
use crate::data::{Batch, Dataset, Example, Target};
use crate::error::Result;
use crate::ops::Value;
use crate::run::metrics::Metrics;

// The indices of the sums. Each tag's counts follow them.
const LOSS: usize = 0;
const ROWS: usize = 1;
const EXACT_ROWS: usize = 2;
const COUNTS: usize = 3;

pub(super) struct MultiLabel {
    /// Each tag's log-odds in the training rows.
    priors: Vec<f32>,
}

fn tags_of(example: &Example) -> &[u32] {
    if let Target::Tags(tags) = example.target() { tags } else { &[] }
}

impl MultiLabel {
    pub fn new(train: &Dataset) -> Self {
        // Half a row on each side keeps the odds of a tag that no row has, or every row, finite.
        let mut counts = vec![0.5; train.classes.len()];
        for row in train.examples.iter() {
            tags_of(&row).iter().for_each(|tag| counts[*tag as usize] += 1.0);
        }
        let rows = train.examples.len() as f64 + 1.0;
        Self {
            priors: counts
                .into_iter()
                .map(|count: f64| (count / (rows - count).max(0.5)).ln() as f32)
                .collect(),
        }
    }
}

impl Objective for MultiLabel {
    /// Most tags are rare, and a head that starts at even odds spends its first epochs on learning that.
    fn initial_bias(&self) -> Option<Vec<f32>> {
        Some(self.priors.clone())
    }

    fn score(
        &self,
        _: &Scorer,
        batch: &Batch,
        logits: Value,
        scales: Option<Weights>,
    ) -> Result<(Pending, Option<Value>)> {
        let tags = self.priors.len();
        let [scale, _] = scales.unwrap_or_default();
        let mut sums = MetricSums::default();
        let mut gradient = Vec::new();
        for (row, member) in logits.to_vec()?.chunks(tags).zip(&batch.members) {
            let mut loss = 0.0;
            let mut is_exact = true;
            let mut counts = Vec::new();
            for (logit, tag) in row.iter().copied().map(f64::from).zip(0..) {
                let has = tags_of(&member.example).contains(&tag);
                let is_predicted = logit > 0.0;
                loss -= log_sigmoid(if has { logit } else { -logit });
                is_exact &= has == is_predicted;
                counts.extend([has && is_predicted, has, is_predicted].map(f64::from));
                gradient.push((scale * (sigmoid(logit) - f64::from(has)) / tags as f64) as f32);
            }
            sums.add([loss / tags as f64, 1.0, f64::from(is_exact)].into_iter().chain(counts));
        }
        scored_on_host(sums, &logits, gradient, scales)
    }

    fn loss(&self, sums: &MetricSums) -> f64 {
        sums.at(LOSS) / sums.at(ROWS)
    }

    /// The metrics as scikit-learn computes them. `f1` is over all tags together.
    fn evaluation_metrics(&self, sums: &MetricSums) -> Metrics {
        let by_tag: &[[f64; 3]] = sums.values.get(COUNTS..).unwrap_or_default().as_chunks().0;
        let f1 = |[right, actual, predicted]: [f64; 3]| share(2.0 * right, actual + predicted);
        let totals @ [right, actual, predicted] =
            [0, 1, 2].map(|count| by_tag.iter().map(|tag| tag[count]).sum());
        metrics_of([
            ("f1", f1(totals)),
            ("f1_macro", share(by_tag.iter().copied().map(f1).sum(), by_tag.len() as f64)),
            ("precision", share(right, predicted)),
            ("recall", share(right, actual)),
            ("accuracy", sums.at(EXACT_ROWS) / sums.at(ROWS)),
        ])
    }
}
