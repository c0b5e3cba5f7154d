//! DPO, with TRL's sigmoid loss: an answer's reward is how much likelier it is than under the reference model.

use std::ops::Range;

use super::objective::{Objective, Pending, Scorer, Weights, sum_of};
use super::pairs::{self, Comparison, Side, Sum};
use super::sums::MetricSums;
use crate::data::{Batch, Examples};
use crate::error::Result;
use crate::model::{Architecture, Pass};
use crate::ops::Value;
use crate::run::metrics::Metrics;
use peft_kernels::random::Key;

pub struct Dpo {
    pub beta: f64,
}

impl Objective for Dpo {
    fn has_reference_model(&self) -> bool {
        true
    }

    /// Dropout is off, as in TRL.
    fn batch(&self, _: &Architecture, examples: &Examples, rows: &[usize], _: Option<Key>) -> Batch {
        Batch::of_pairs(examples, rows, false)
    }

    fn score(
        &self,
        scorer: &Scorer,
        batch: &Batch,
        hidden: Value,
        scales: Option<Weights>,
    ) -> Result<(Pending, Option<Value>)> {
        let reference = scorer.log_probs(scorer.reference, batch, 1.0)?;
        let pass = Pass::for_head(scorer.model, scorer.adapter, &batch.input);
        let log_probs = pass.log_probs(&hidden, &batch.targets, scales.is_some())?;
        let values = log_probs.values.to_vec()?;
        let side = |tokens: &Range<usize>| {
            let log_prob = sum_of(&values[tokens.clone()]);
            let reward = self.beta * (log_prob - sum_of(&reference[tokens.clone()]));
            Side { log_prob, reward, score: reward, slope: self.beta }
        };

        let [pair_scale, _] = scales.unwrap_or_default();
        let mut sums = MetricSums::default();
        let mut factors = vec![0.0; values.len()];
        for pair in &batch.pairs {
            let comparison = Comparison { chosen: side(&pair.chosen), rejected: side(&pair.rejected) };
            let gradients = comparison.gradients(pair_scale);
            factors[pair.chosen.clone()].fill(gradients.chosen);
            factors[pair.rejected.clone()].fill(gradients.rejected);
            sums.add(comparison.sums());
        }
        let gradient = scales.map(|_| log_probs.gradient(&factors)).transpose()?;
        Ok((Box::new(|| Ok(sums)), gradient))
    }

    fn loss(&self, sums: &MetricSums) -> f64 {
        -Sum::LogSigmoid.mean(sums)
    }

    fn training_metrics(&self, sums: &MetricSums) -> Metrics {
        pairs::metrics(sums)
    }
}
