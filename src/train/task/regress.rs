//! Regression: the mean squared error of one number for each row.

use super::objective::{Objective, Pending, Scorer, Weights, metrics_of, scored_on_host, share};
use super::sums::MetricSums;
use crate::config::Recipe;
use crate::data::{Batch, Dataset, Example, Target};
use crate::error::Result;
use crate::ops::Value;
use crate::run::metrics::Metrics;

// The indices of the sums.
const LOSS: usize = 0;
const ROWS: usize = 1;

/// A head's weights move by about the learning rate, and cannot reach a larger spread than this.
const LARGEST_STD: f64 = 100.0;
/// In bf16, an output so many standard deviations from 0 is rounded by an eighth of one.
const FARTHEST_MEAN: f64 = 32.0;
/// A mean below this is never too far.
const SMALL_MEAN: f64 = 8.0;

pub(super) struct Regress {
    mean: f64,
}

fn number_of(example: &Example) -> f64 {
    if let Target::Number(number) = example.target() { f64::from(*number) } else { f64::NAN }
}

impl Regress {
    pub fn new(train: &Dataset) -> Self {
        let total: f64 = train.examples.iter().map(|row| number_of(&row)).sum();
        Self { mean: total / train.examples.len() as f64 }
    }
}

/// Refuses targets on a scale that a head would not learn.
pub(super) fn check(recipe: &Recipe, train: &Dataset) -> Result<()> {
    let Regress { mean } = Regress::new(train);
    let squares: f64 = train.examples.iter().map(|row| (number_of(&row) - mean).powi(2)).sum();
    let std = (squares / train.examples.len() as f64).sqrt();
    if std <= LARGEST_STD && mean.abs() <= SMALL_MEAN.max(FARTHEST_MEAN * std) {
        return Ok(());
    }
    let cause = format!(
        "has labels with the mean {mean:.1} and the standard deviation {std:.1}, which a head cannot learn"
    );
    let hint = "subtract the mean from each label and divide by the standard deviation, and undo that in the predictions";
    Err(recipe.error("data.train", cause, hint))
}

impl Objective for Regress {
    fn initial_bias(&self) -> Option<Vec<f32>> {
        Some(vec![self.mean as f32])
    }

    fn score(
        &self,
        _: &Scorer,
        batch: &Batch,
        outputs: Value,
        scales: Option<Weights>,
    ) -> Result<(Pending, Option<Value>)> {
        let [scale, _] = scales.unwrap_or_default();
        let mut sums = MetricSums::default();
        let mut gradient = Vec::new();
        for (predicted, member) in outputs.to_vec()?.into_iter().map(f64::from).zip(&batch.members) {
            let actual = number_of(&member.example);
            sums.add([(predicted - actual).powi(2), 1.0]);
            sums.points.push([actual, predicted]);
            gradient.push((2.0 * scale * (predicted - actual)) as f32);
        }
        scored_on_host(sums, &outputs, gradient, scales)
    }

    fn loss(&self, sums: &MetricSums) -> f64 {
        sums.at(LOSS) / sums.at(ROWS)
    }

    fn evaluation_metrics(&self, sums: &MetricSums) -> Metrics {
        let [actual, predicted] =
            [0, 1].map(|side| Vec::from_iter(sums.points.iter().map(|point| point[side])));
        metrics_of([
            ("mse", self.loss(sums)),
            ("pearson", correlation(&actual, &predicted)),
            ("spearman", correlation(&ranks(&actual), &ranks(&predicted))),
        ])
    }
}

/// It is 0 where either side is constant.
fn correlation(xs: &[f64], ys: &[f64]) -> f64 {
    let [xs, ys] = [xs, ys].map(|values| {
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        Vec::from_iter(values.iter().map(|value| value - mean))
    });
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    share(dot(&xs, &ys), (dot(&xs, &xs) * dot(&ys, &ys)).sqrt())
}

/// Equal values share the mean of their ranks.
fn ranks(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = |value: &f64| {
        let below = sorted.partition_point(|other| other < value);
        let up_to = sorted.partition_point(|other| other <= value);
        (below + up_to) as f64 / 2.0
    };
    values.iter().map(rank).collect()
}
