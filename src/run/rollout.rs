//! The answers that a model has sampled to train on.

use serde::{Deserialize, Serialize};

/// A checkpoint holds one while further steps are to train on it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Rollout {
    /// The data's rows whose prompts are answered.
    pub rows: Vec<usize>,
    /// Each row has a group of equally many, which lie together.
    pub answers: Vec<SampledAnswer>,
    /// Only GRPO has these.
    pub rewards: Vec<Reward>,
    /// The mean entropy of the distributions that the tokens were drawn from, before any top-k or top-p.
    pub entropy: f64,
    /// Each token's log-probability at the time of sampling. It is empty where only one step trains on them.
    pub log_probs: Vec<Vec<f32>>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SampledAnswer {
    /// The token that ended the answer is among these.
    pub tokens: Vec<u32>,
    pub is_cut: bool,
    pub text: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reward {
    pub name: String,
    pub weight: f64,
    /// Each answer has one.
    pub values: Vec<f64>,
}

impl Rollout {
    pub fn group_size(&self) -> usize {
        (self.answers.len() / self.rows.len().max(1)).max(1)
    }

    /// Each answer's weighted sum of its rewards.
    pub fn totals(&self) -> Vec<f64> {
        let total =
            |answer: usize| self.rewards.iter().map(|reward| reward.weight * reward.values[answer]).sum();
        (0..self.answers.len()).map(total).collect()
    }
}

/// The best and the worst answer to one prompt of a step, for the report.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SampledGroup {
    pub step: usize,
    pub prompt: String,
    pub answers: [ShownAnswer; 2],
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ShownAnswer {
    pub text: String,
    pub is_cut: bool,
    pub reward: f64,
}
