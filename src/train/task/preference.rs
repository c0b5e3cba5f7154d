//! ORPO and DPO, with TRL's losses and its names for their metrics.

use super::{MetricSums, Metrics, Objective, Pending, Scorer, Weights, metrics_of};
use crate::data::{Batch, Example, Examples};
use crate::error::Result;
use crate::model::{Architecture, Pass};
use crate::ops::Value;
use peft_kernels::random::Key;

/// A mean log-probability counts as at most this, where the odds would be infinite.
const NEARLY_CERTAIN: f64 = -1e-7;

pub struct Preference {
    pub beta: f64,
    pub is_orpo: bool,
}

/// The places of the sums. Those from `Chosen` on have the rejected side's next to them.
#[derive(Clone, Copy)]
enum Sum {
    Pairs,
    /// `logsigmoid` of the margin.
    Agreement,
    Margin,
    Wins,
    Nll,
    NllTokens,
    Chosen,
    ChosenReward = 8,
}

fn log_sigmoid(x: f64) -> f64 {
    x.min(0.0) - (-x.abs()).exp().ln_1p()
}

/// One answer of a pair.
struct Side {
    /// ORPO: the mean over its tokens. DPO: their sum.
    log_prob: f64,
    reward: f64,
    /// Its part of the margin, and the derivative of that by each token's log-probability.
    standing: f64,
    slope: f64,
}

impl Preference {
    fn side(&self, sum: f64, tokens: usize, reference: f64) -> Side {
        if !self.is_orpo {
            let reward = self.beta * (sum - reference);
            return Side { log_prob: sum, reward, standing: reward, slope: self.beta };
        }
        let log_prob = sum / tokens as f64;
        // `min` would turn NaN into a number.
        let bounded = if log_prob > NEARLY_CERTAIN { NEARLY_CERTAIN } else { log_prob };
        let improbability = -bounded.exp_m1();
        let (standing, slope) = (bounded - improbability.ln(), 1.0 / improbability / tokens as f64);
        Side { log_prob, reward: self.beta * log_prob, standing, slope }
    }

    /// What `-logsigmoid(margin)` is multiplied by.
    fn agreement_weight(&self) -> f64 {
        if self.is_orpo { self.beta } else { 1.0 }
    }
}

impl Objective for Preference {
    /// ORPO's likelihood term covers the whole chosen text, its prompt included, as TRL's does.
    fn weights(&self, example: &Example) -> Weights {
        [1.0, if self.is_orpo { (example.tokens.len() - 1) as f64 } else { 0.0 }]
    }

    /// Dropout is off, as in TRL.
    fn batch(&self, _: &Architecture, examples: &Examples, rows: &[usize], _: Option<Key>) -> Batch {
        Batch::of_pairs(examples, rows, self.is_orpo)
    }

    fn score(
        &self,
        scorer: &Scorer,
        batch: &Batch,
        hidden: Value,
        scales: Option<Weights>,
    ) -> Result<(Pending, Option<Value>)> {
        let mut reference = vec![0.0; batch.targets.len()];
        if !self.is_orpo {
            let pass = Pass::new(scorer.model, scorer.reference, &batch.input)?;
            reference = pass.log_probs(&pass.infer()?, &batch.targets, false)?.values.to_vec()?;
        }
        let pass = Pass::for_head(scorer.model, scorer.adapter, &batch.input);
        let log_probs = pass.log_probs(&hidden, &batch.targets, scales.is_some())?;
        let (values, [pair_scale, token_scale]) = (log_probs.values.to_vec()?, scales.unwrap_or_default());
        let total = |values: &[f32]| values.iter().copied().map(f64::from).sum::<f64>();
        let (mut sums, mut factors) = (MetricSums::default(), vec![0.0; values.len()]);
        for pair in &batch.pairs {
            let [chosen, rejected] = [&pair.chosen, &pair.rejected].map(|span| {
                self.side(total(&values[span.clone()]), span.len(), total(&reference[span.clone()]))
            });
            let margin = chosen.standing - rejected.standing;
            let pull = pair_scale * self.agreement_weight() * log_sigmoid(-margin).exp();
            factors[pair.chosen.clone()].fill((-pull * chosen.slope) as f32);
            factors[pair.rejected.clone()].fill((pull * rejected.slope) as f32);
            let likely = if self.is_orpo { pair.chosen.start..pair.others_end } else { 0..0 };
            factors[likely.clone()].iter_mut().for_each(|factor| *factor -= token_scale as f32);
            let wins = f64::from(chosen.reward > rejected.reward);
            sums.add(
                [
                    1.0,
                    log_sigmoid(margin),
                    margin,
                    wins,
                    -total(&values[likely.clone()]),
                    likely.len() as f64,
                ]
                .into_iter()
                .chain([chosen.log_prob, rejected.log_prob, chosen.reward, rejected.reward]),
            );
        }
        Ok((Box::new(|| Ok(sums)), scales.map(|_| log_probs.gradient(&factors)).transpose()?))
    }

    fn loss(&self, sums: &MetricSums) -> f64 {
        let sum = |sum: Sum| sums.at(sum as usize);
        let nll = if self.is_orpo { sum(Sum::Nll) / sum(Sum::NllTokens) } else { 0.0 };
        nll - self.agreement_weight() * sum(Sum::Agreement) / sum(Sum::Pairs)
    }

    fn metrics(&self, sums: &MetricSums, _: bool) -> Metrics {
        let mean = |sum: Sum, side: usize| sums.at(sum as usize + side) / sums.at(Sum::Pairs as usize);
        let mut metrics = metrics_of([
            ("rewards/chosen", mean(Sum::ChosenReward, 0)),
            ("rewards/rejected", mean(Sum::ChosenReward, 1)),
            ("rewards/accuracies", mean(Sum::Wins, 0)),
            ("rewards/margins", mean(Sum::ChosenReward, 0) - mean(Sum::ChosenReward, 1)),
            ("logps/chosen", mean(Sum::Chosen, 0)),
            ("logps/rejected", mean(Sum::Chosen, 1)),
        ]);
        if self.is_orpo {
            metrics.extend(metrics_of([
                ("nll_loss", mean(Sum::Nll, 0) / mean(Sum::NllTokens, 0)),
                ("log_odds_ratio", mean(Sum::Agreement, 0)),
                ("log_odds_chosen", mean(Sum::Margin, 0)),
            ]));
        }
        metrics
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_odds_of_a_certain_answer_and_extreme_margins_stay_finite() {
        let orpo = Preference { beta: 0.1, is_orpo: true };
        for sum in [0.0, -1e-30, -1e6] {
            let side = orpo.side(sum, 3, 0.0);
            assert!(
                [side.standing, side.slope, log_sigmoid(side.standing), log_sigmoid(-side.standing)]
                    .iter()
                    .all(|x| x.is_finite())
            );
        }
        assert!(orpo.side(f64::NAN, 3, 0.0).standing.is_nan());
    }
}
