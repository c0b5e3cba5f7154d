//! Classification: cross-entropy, weighted by class as in PyTorch.

use candle_core::{Device::Cpu, Tensor};

use super::{MetricSums, Metrics, Objective, Pending, Scorer, Weights, metrics_of};
use crate::config::{ClassWeights, Recipe};
use crate::data::{Batch, Dataset, Example, Examples};
use crate::error::Result;
use crate::generate::likeliest;
use crate::model::Architecture;
use crate::ops::Value;
use peft_kernels::random::Key;

/// Its sums are the weighted loss, the weights, and then the confusion matrix.
pub struct Classify {
    class_weights: Vec<f64>,
}

fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let peak = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    let log_total = logits.iter().map(|logit| (f64::from(*logit) - peak).exp()).sum::<f64>().ln();
    logits.iter().map(|logit| f64::from(*logit) - peak - log_total).collect()
}

/// The likeliest label, of equals the first, and the probability of each.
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
                    format!("give one for each of {}", train.classes.join(", ")),
                ));
            }
            // As in scikit-learn.
            Some(ClassWeights::Named(_)) => {
                let mut counts = vec![0usize; labels];
                train
                    .examples
                    .iter()
                    .filter_map(|row| row.class())
                    .for_each(|label| counts[label as usize] += 1);
                counts
                    .iter()
                    .map(|count| train.examples.len() as f64 / (labels * count.max(&1)) as f64)
                    .collect()
            }
        };
        Ok(Self { class_weights })
    }
}

impl Objective for Classify {
    fn weights(&self, example: &Example) -> Weights {
        [example.class().map_or(0.0, |label| self.class_weights[label as usize]), 0.0]
    }

    fn batch(
        &self,
        model: &Architecture,
        examples: &Examples,
        rows: &[usize],
        dropout: Option<Key>,
    ) -> Batch {
        Batch::to_classify(model, examples, rows, dropout)
    }

    fn score(
        &self,
        _: &Scorer,
        batch: &Batch,
        logits: Value,
        scales: Option<Weights>,
    ) -> Result<(Pending, Option<Value>)> {
        let (labels, [scale, _]) = (self.class_weights.len(), scales.unwrap_or_default());
        let (mut totals, mut gradient) = (vec![0.0; 2 + labels * labels], Vec::new());
        for (logits, label) in
            logits.to_vec()?.chunks(labels).zip(batch.targets.iter().map(|label| *label as usize))
        {
            let (weight, (predicted, shares)) = (self.class_weights[label], probabilities(logits));
            totals[0] -= weight * log_softmax(logits)[label];
            totals[1] += weight;
            totals[2 + label * labels + predicted] += 1.0;
            gradient.extend(
                shares
                    .iter()
                    .enumerate()
                    .map(|(at, share)| (scale * weight * (share - f64::from(at == label))) as f32),
            );
        }
        let gradient = Tensor::from_vec(gradient, &logits.shape(), &Cpu)?;
        Ok((
            Box::new(|| Ok(MetricSums(totals))),
            scales.map(|_| Value::activations(logits.device(), &gradient)).transpose()?,
        ))
    }

    fn loss(&self, sums: &MetricSums) -> f64 {
        sums.at(0) / sums.at(1)
    }

    fn metrics(&self, sums: &MetricSums, is_evaluation: bool) -> Metrics {
        let labels = self.class_weights.len();
        let row = |label: usize| {
            (0..labels).map(|predicted| sums.at(2 + label * labels + predicted) as u64).collect()
        };
        if is_evaluation { of_confusion(&(0..labels).map(row).collect::<Vec<_>>()) } else { Metrics::new() }
    }
}

/// As scikit-learn computes them. `matrix[true label][predicted label]` counts rows.
fn of_confusion(matrix: &[Vec<u64>]) -> Metrics {
    let by_label =
        |count: &dyn Fn(usize) -> u64| (0..matrix.len()).map(|label| count(label) as f64).collect::<Vec<_>>();
    let (actual, right) =
        (by_label(&|label| matrix[label].iter().sum()), by_label(&|label| matrix[label][label]));
    let predicted = by_label(&|label| matrix.iter().map(|row| row[label]).sum());
    let (rows, correct) = (actual.iter().sum::<f64>(), right.iter().sum::<f64>());
    // A label that neither occurs nor is predicted has no F1.
    let occurring = (0..matrix.len()).filter(|label| actual[*label] + predicted[*label] > 0.0);
    let f1s: Vec<f64> =
        occurring.map(|label| 2.0 * right[label] / (actual[label] + predicted[label])).collect();
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let spread = ((rows * rows - dot(&predicted, &predicted)) * (rows * rows - dot(&actual, &actual))).sqrt();
    let mut metrics = metrics_of([
        ("accuracy", correct / rows),
        ("f1", f1s.iter().sum::<f64>() / f1s.len() as f64),
        (
            "matthews_correlation",
            if spread > 0.0 { (correct * rows - dot(&actual, &predicted)) / spread } else { 0.0 },
        ),
    ]);
    metrics.insert("confusion_matrix".to_owned(), serde_json::json!(matrix));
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
            let got = of_confusion(&serde_json::from_value::<Vec<Vec<u64>>>(case["matrix"].clone()).unwrap());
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
