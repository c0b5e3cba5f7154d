//! ORPO, as TRL has it: the chosen text's cross-entropy, plus a loss on the odds ratio of the two answers.

use std::ops::Range;

use super::objective::{Objective, Pending, Scorer, Weights, metrics_of, sum_of};
use super::pairs::{self, Comparison, Side, Sum};
use super::sums::MetricSums;
use crate::data::{Batch, Example, Examples};
use crate::error::Result;
use crate::model::{Architecture, Pass};
use crate::ops::Value;
use crate::run::metrics::Metrics;
use peft_kernels::random::Key;

/// A mean log-probability counts as at most this, where the odds would be infinite.
const NEARLY_CERTAIN: f64 = -1e-7;

pub struct Orpo {
    pub beta: f64,
}

impl Orpo {
    /// An answer's score is the log of the odds of its mean log-probability.
    fn side(&self, sum: f64, tokens: usize) -> Side {
        let log_prob = sum / tokens as f64;
        // `min` would turn NaN into a number.
        let bounded = if log_prob > NEARLY_CERTAIN { NEARLY_CERTAIN } else { log_prob };
        let improbability = -bounded.exp_m1();
        Side {
            log_prob,
            reward: self.beta * log_prob,
            score: bounded - improbability.ln(),
            slope: 1.0 / improbability / tokens as f64,
        }
    }
}

impl Objective for Orpo {
    /// The cross-entropy covers the whole chosen text, its prompt included, as TRL's does.
    fn weights(&self, example: &Example) -> Weights {
        let in_branches = example.branches.iter().flat_map(|branch| branch.targets()).count();
        [1.0, (example.tokens.len() - 1 + in_branches) as f64]
    }

    /// Dropout is off, as in TRL.
    fn batch(&self, _: &Architecture, examples: &Examples, rows: &[usize], _: Option<Key>) -> Batch {
        Batch::of_pairs(examples, rows, true)
    }

    fn score(
        &self,
        scorer: &Scorer,
        batch: &Batch,
        hidden: Value,
        scales: Option<Weights>,
    ) -> Result<(Pending, Option<Value>)> {
        let pass = Pass::for_head(scorer.model, scorer.adapter, &batch.input);
        let log_probs = pass.log_probs(&hidden, &batch.targets, scales.is_some())?;
        let values = log_probs.values.to_vec()?;
        let side = |tokens: &Range<usize>| self.side(sum_of(&values[tokens.clone()]), tokens.len());

        let [pair_scale, token_scale] = scales.unwrap_or_default();
        let mut sums = MetricSums::default();
        let mut factors = vec![0.0; values.len()];
        for pair in &batch.pairs {
            let comparison = Comparison { chosen: side(&pair.chosen), rejected: side(&pair.rejected) };
            let gradients = comparison.gradients(pair_scale * self.beta);
            factors[pair.chosen.clone()].fill(gradients.chosen);
            factors[pair.rejected.clone()].fill(gradients.rejected);

            let chosen_text = pair.chosen.start..pair.others_end;
            for factor in &mut factors[chosen_text.clone()] {
                *factor -= token_scale as f32;
            }
            let nll = -sum_of(&values[chosen_text.clone()]);
            sums.add(comparison.sums().into_iter().chain([nll, chosen_text.len() as f64]));
        }
        let gradient = scales.map(|_| log_probs.gradient(&factors)).transpose()?;
        Ok((Box::new(|| Ok(sums)), gradient))
    }

    fn loss(&self, sums: &MetricSums) -> f64 {
        nll_loss(sums) - self.beta * Sum::LogSigmoid.mean(sums)
    }

    fn training_metrics(&self, sums: &MetricSums) -> Metrics {
        let mut metrics = pairs::metrics(sums);
        metrics.extend(metrics_of([
            ("nll_loss", nll_loss(sums)),
            ("log_odds_ratio", Sum::LogSigmoid.mean(sums)),
            ("log_odds_chosen", Sum::Margin.mean(sums)),
        ]));
        metrics
    }
}

fn nll_loss(sums: &MetricSums) -> f64 {
    Sum::Nll.total(sums) / Sum::NllTokens.total(sums)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::train::task::objective::log_sigmoid;

    #[test]
    fn the_odds_of_a_certain_answer_and_extreme_margins_stay_finite() {
        let orpo = Orpo { beta: 0.1 };
        for sum in [0.0, -1e-30, -1e6] {
            let Side { score, slope, .. } = orpo.side(sum, 3);
            assert!([score, slope, log_sigmoid(score), log_sigmoid(-score)].iter().all(|x| x.is_finite()));
        }
        assert!(orpo.side(f64::NAN, 3).score.is_nan());
    }
}
