//! Classification: cross-entropy, weighted by class as in PyTorch.

use serde_json::json;

use super::objective::{Objective, Pending, Scorer, Weights, metrics_of, scored_on_host};
use super::sums::{Confusion, MetricSums};
use crate::config::{ClassWeights, Recipe};
use crate::data::{Batch, Dataset, Example};
use crate::error::Result;
use crate::generate::likeliest;
use crate::ops::Value;
use crate::run::metrics::Metrics;

// The indices of the sums.
const LOSS: usize = 0;
const WEIGHT: usize = 1;

/// A matrix grows with the square of the labels, so for more of them only its cells that are not 0 are reported.
const MAX_MATRIX_LABELS: usize = 200;

pub(super) struct Classify {
    class_weights: Vec<f64>,
}

pub(super) fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let peak = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    let log_total = logits.iter().map(|logit| (f64::from(*logit) - peak).exp()).sum::<f64>().ln();
    logits.iter().map(|logit| f64::from(*logit) - peak - log_total).collect()
}

/// The likeliest label, or the first of several equally likely ones, and the probability of each.
pub fn probabilities(logits: &[f32]) -> (usize, Vec<f64>) {
    (likeliest(logits), log_softmax(logits).into_iter().map(f64::exp).collect())
}

impl Classify {
    pub fn new(recipe: &Recipe, train: &Dataset) -> Result<Self> {
        let labels = train.classes.len();
        let class_weights = match &recipe.train.class_weights {
            None => vec![1.0; labels],
            Some(ClassWeights::Given(weights)) if weights.len() == labels => weights.clone(),
            Some(ClassWeights::Given(weights)) => {
                let cause = format!("has {} weights for {labels} labels", weights.len());
                return Err(recipe.error(
                    "train.class_weights",
                    cause,
                    format!("give one for each of {:.300}", train.classes.join(", ")),
                ));
            }
            Some(ClassWeights::Named(_)) => balanced_weights(train),
        };
        Ok(Self { class_weights })
    }
}

/// Each class weighs in inverse proportion to its frequency, as in scikit-learn.
fn balanced_weights(train: &Dataset) -> Vec<f64> {
    let labels = train.classes.len();
    let mut counts = vec![0usize; labels];
    for label in train.examples.iter().filter_map(|row| row.class()) {
        counts[label as usize] += 1;
    }
    counts.into_iter().map(|count| train.examples.len() as f64 / (labels * count.max(1)) as f64).collect()
}

impl Objective for Classify {
    fn weights(&self, example: &Example) -> Weights {
        [example.class().map_or(0.0, |label| self.class_weights[label as usize]), 0.0]
    }

    fn score(
        &self,
        _: &Scorer,
        batch: &Batch,
        logits: Value,
        scales: Option<Weights>,
    ) -> Result<(Pending, Option<Value>)> {
        let labels = self.class_weights.len();
        let [scale, _] = scales.unwrap_or_default();
        let mut sums = MetricSums::default();
        let mut gradient = Vec::new();
        for (row, label) in logits.to_vec()?.chunks(labels).zip(&batch.targets) {
            let label = *label as usize;
            let weight = self.class_weights[label];
            let (predicted, shares) = probabilities(row);
            sums.add([-weight * log_softmax(row)[label], weight]);
            sums.add_confusion([((label, predicted), 1)]);
            for (class, share) in shares.into_iter().enumerate() {
                let target = f64::from(class == label);
                gradient.push((scale * weight * (share - target)) as f32);
            }
        }
        scored_on_host(sums, &logits, gradient, scales)
    }

    fn loss(&self, sums: &MetricSums) -> f64 {
        sums.at(LOSS) / sums.at(WEIGHT)
    }

    fn evaluation_metrics(&self, sums: &MetricSums) -> Metrics {
        of_confusion(&sums.confusion, self.class_weights.len())
    }
}

/// A row for each true label and a column for each predicted one; for many labels, a list of the cells.
fn matrix_of(confusion: &Confusion, labels: usize) -> serde_json::Value {
    if labels > MAX_MATRIX_LABELS {
        let cell = |((label, predicted), rows): (&(usize, usize), &u64)| json!({ "label": label, "predicted": predicted, "rows": rows });
        return confusion.iter().map(cell).collect();
    }
    let mut matrix = vec![vec![0; labels]; labels];
    for (&(label, predicted), &rows) in confusion {
        matrix[label][predicted] = rows;
    }
    json!(matrix)
}

/// The metrics as scikit-learn computes them.
fn of_confusion(confusion: &Confusion, labels: usize) -> Metrics {
    let mut actual = vec![0.0; labels];
    let mut predicted = vec![0.0; labels];
    let mut right = vec![0.0; labels];
    for (&(label, prediction), &rows) in confusion {
        actual[label] += rows as f64;
        predicted[prediction] += rows as f64;
        if label == prediction {
            right[label] += rows as f64;
        }
    }
    let rows: f64 = actual.iter().sum();
    let correct: f64 = right.iter().sum();

    // A label that neither occurs nor is predicted has no F1.
    let occurring = (0..labels).filter(|label| actual[*label] + predicted[*label] > 0.0);
    let f1s: Vec<f64> =
        occurring.map(|label| 2.0 * right[label] / (actual[label] + predicted[label])).collect();

    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let covariance = correct * rows - dot(&actual, &predicted);
    let spread = ((rows * rows - dot(&predicted, &predicted)) * (rows * rows - dot(&actual, &actual))).sqrt();
    let mut metrics = metrics_of([
        ("accuracy", correct / rows),
        ("f1", f1s.iter().sum::<f64>() / f1s.len() as f64),
        ("matthews_correlation", if spread > 0.0 { covariance / spread } else { 0.0 }),
    ]);
    metrics.insert("confusion_matrix".to_owned(), matrix_of(confusion, labels));
    metrics
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Expected, assert_close};

    #[test]
    fn metrics_are_those_of_scikit_learn() {
        let cases = Expected::json("confusions");
        assert!(cases.as_array().unwrap().len() >= 3);
        for case in cases.as_array().unwrap() {
            let matrix: Vec<Vec<u64>> = serde_json::from_value(case["matrix"].clone()).unwrap();
            let mut confusion = Confusion::new();
            for (label, row) in matrix.iter().enumerate() {
                confusion
                    .extend(row.iter().enumerate().map(|(prediction, rows)| ((label, prediction), *rows)));
            }
            let got = of_confusion(&confusion, matrix.len());
            assert_eq!(got["confusion_matrix"], case["matrix"]);
            for name in ["accuracy", "f1", "matthews_correlation"] {
                assert_close(
                    &[got[name].as_f64().unwrap() as f32],
                    &[case[name].as_f64().unwrap() as f32],
                    1e-7,
                );
            }
        }
    }
}
