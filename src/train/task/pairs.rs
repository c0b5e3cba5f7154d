//! What DPO and ORPO share: the loss `-logsigmoid(margin)` of a pair of answers, and TRL's metrics of it.

use super::objective::{log_sigmoid, metrics_of, sigmoid};
use super::sums::MetricSums;
use crate::run::metrics::Metrics;

/// The indices of the sums over pairs. Only ORPO has the last two.
#[derive(Clone, Copy)]
pub enum Sum {
    Pairs,
    LogSigmoid,
    Margin,
    Wins,
    ChosenLogProb,
    RejectedLogProb,
    ChosenReward,
    RejectedReward,
    Nll,
    NllTokens,
}

impl Sum {
    pub fn total(self, sums: &MetricSums) -> f64 {
        sums.at(self as usize)
    }

    pub fn mean(self, sums: &MetricSums) -> f64 {
        self.total(sums) / Self::Pairs.total(sums)
    }
}

/// One answer of a pair.
pub struct Side {
    pub log_prob: f64,
    pub reward: f64,
    /// The margin is the chosen answer's score minus the rejected one's.
    pub score: f64,
    /// The derivative of the score with respect to each token's log-probability.
    pub slope: f64,
}

pub struct Comparison {
    pub chosen: Side,
    pub rejected: Side,
}

/// The derivative of a loss with respect to each token's log-probability, for both answers.
pub struct TokenGradients {
    pub chosen: f32,
    pub rejected: f32,
}

impl Comparison {
    fn margin(&self) -> f64 {
        self.chosen.score - self.rejected.score
    }

    /// The gradients of `-scale * logsigmoid(margin)`.
    pub fn gradients(&self, scale: f64) -> TokenGradients {
        let pull = scale * sigmoid(-self.margin());
        TokenGradients {
            chosen: (-pull * self.chosen.slope) as f32,
            rejected: (pull * self.rejected.slope) as f32,
        }
    }

    /// What this pair adds to the sums, in the order of [`Sum`].
    pub fn sums(&self) -> [f64; 8] {
        let Self { chosen, rejected } = self;
        let margin = self.margin();
        let wins = f64::from(chosen.reward > rejected.reward);
        [
            1.0,
            log_sigmoid(margin),
            margin,
            wins,
            chosen.log_prob,
            rejected.log_prob,
            chosen.reward,
            rejected.reward,
        ]
    }
}

pub fn metrics(sums: &MetricSums) -> Metrics {
    metrics_of([
        ("rewards/chosen", Sum::ChosenReward.mean(sums)),
        ("rewards/rejected", Sum::RejectedReward.mean(sums)),
        ("rewards/accuracies", Sum::Wins.mean(sums)),
        ("rewards/margins", Sum::ChosenReward.mean(sums) - Sum::RejectedReward.mean(sums)),
        ("logps/chosen", Sum::ChosenLogProb.mean(sums)),
        ("logps/rejected", Sum::RejectedLogProb.mean(sums)),
    ])
}
