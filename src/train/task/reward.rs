//! A reward model, as TRL trains it: the chosen side of a pair is to score higher than the rejected one.

use peft_kernels::random::Key;

use super::objective::{
    Objective, Pending, Scorer, Weights, log_sigmoid, metrics_of, scored_on_host, sigmoid,
};
use super::sums::MetricSums;
use crate::data::{Batch, Example, Examples, Extra};
use crate::error::Result;
use crate::model::Architecture;
use crate::ops::Value;
use crate::run::metrics::Metrics;

// The indices of the sums.
const LOSS: usize = 0;
const PAIRS: usize = 1;

pub(super) struct Reward {
    /// The weight of the term that keeps the scores around 0.
    pub centering: f64,
}

fn margin_of(pair: &Example) -> f64 {
    match pair.sides().last().map(|rejected| &rejected.extra) {
        Some(Extra::Margin(margin)) => f64::from(*margin),
        _ => 0.0,
    }
}

impl Objective for Reward {
    /// Dropout is off, as in TRL.
    fn batch(&self, model: &Architecture, examples: &Examples, rows: &[usize], _: Option<Key>) -> Batch {
        Batch::for_head(model, examples, rows, None)
    }

    fn score(
        &self,
        _: &Scorer,
        batch: &Batch,
        scores: Value,
        scales: Option<Weights>,
    ) -> Result<(Pending, Option<Value>)> {
        let [scale, _] = scales.unwrap_or_default();
        let mut sums = MetricSums::default();
        let mut gradient = Vec::new();
        for (pair, member) in scores.to_vec()?.as_chunks().0.iter().zip(&batch.members) {
            let [chosen, rejected] = pair.map(f64::from);
            let lead = chosen - rejected - margin_of(&member.example);
            sums.add([-log_sigmoid(lead) + self.centering * (chosen + rejected).powi(2), 1.0]);
            sums.points.push([chosen, rejected]);
            let pull = sigmoid(-lead);
            let to_center = 2.0 * self.centering * (chosen + rejected);
            gradient.extend([to_center - pull, to_center + pull].map(|slope| (scale * slope) as f32));
        }
        scored_on_host(sums, &scores, gradient, scales)
    }

    fn loss(&self, sums: &MetricSums) -> f64 {
        sums.at(LOSS) / sums.at(PAIRS)
    }

    fn training_metrics(&self, sums: &MetricSums) -> Metrics {
        let mean = |of: fn(&[f64; 2]) -> f64| sums.points.iter().map(of).sum::<f64>() / sums.at(PAIRS);
        let scores = || sums.points.iter().flatten().copied();
        metrics_of([
            ("accuracy", mean(|[chosen, rejected]| f64::from(chosen > rejected))),
            ("margin", mean(|[chosen, rejected]| chosen - rejected)),
            ("min_reward", scores().fold(f64::INFINITY, f64::min)),
            ("mean_reward", mean(|[chosen, rejected]| chosen.midpoint(*rejected))),
            ("max_reward", scores().fold(f64::NEG_INFINITY, f64::max)),
        ])
    }
}
