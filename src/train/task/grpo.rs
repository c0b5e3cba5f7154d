//! GRPO, as TRL has it: an answer becomes likelier by how much its reward exceeds those of its group.

use std::collections::BTreeMap;

use peft_kernels::random::Key;

use super::objective::{Objective, OwnedObjective, Pending, Scorer, Step, Weights, metrics_of, share};
use super::sums::MetricSums;
use crate::config::{LossType, RatioLevel, Recipe, RewardScaling, Train};
use crate::data::{Batch, Examples};
use crate::error::Result;
use crate::model::{Architecture, Pass};
use crate::ops::Value;
use crate::run::metrics::Metrics;
use crate::run::rollout::Rollout;

// The indices of the sums.
const LOSS: usize = 0;
const KL: usize = 1;
const CLIPPED_LOW: usize = 2;
const CLIPPED_HIGH: usize = 3;

/// TRL adds this to a standard deviation.
const STD_EPSILON: f64 = 1e-4;

pub(super) struct Grpo {
    settings: Train,
    max_answer_tokens: usize,
    /// It is empty until a step has sampled.
    rollout: Rollout,
    /// Each of the rollout's answers has one.
    answers: Vec<Answer>,
}

#[derive(Clone, Copy, Default)]
struct Answer {
    advantage: f64,
    /// What the sum of its tokens' losses is multiplied by, for a loss that is the mean over answers.
    weight: f64,
    /// Whether anything in its group has a gradient.
    is_trained: bool,
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The unbiased estimate, or 0 for a single value.
fn std(values: &[f64]) -> f64 {
    let mean = mean(values);
    share(values.iter().map(|value| (value - mean).powi(2)).sum(), values.len() as f64 - 1.0).sqrt()
}

pub fn are_equal(rewards: &[f64]) -> bool {
    rewards.iter().all(|reward| *reward == rewards[0])
}

/// Each answer's tokens' log-probabilities under the model as it is now. Every replica must call this.
pub fn log_probs(step: &Step, temperature: f64) -> Result<Vec<Vec<f32>>> {
    let scorer = &step.scorer;
    let mut own = Vec::new();
    step.for_own_batches(|rows| {
        let batch = scorer.objective.batch(&scorer.model.architecture, step.examples, rows, None);
        let values = scorer.log_probs(scorer.adapter, &batch, temperature as f32)?;
        // They travel as their bits, since JSON has no NaN.
        let bits = Vec::from_iter(values.into_iter().map(f32::to_bits));
        own.extend(batch.members.iter().map(|member| (member.row, bits[member.outputs.clone()].to_vec())));
        Ok(())
    })?;
    let mut all = BTreeMap::from_iter(step.group.gather(&own)?.concat());
    let of_row = |row: usize| all.remove(&row).unwrap_or_default().into_iter().map(f32::from_bits).collect();
    Ok((0..step.examples.len()).map(of_row).collect())
}

impl Grpo {
    pub fn new(recipe: &Recipe) -> Self {
        Self {
            settings: recipe.train.clone(),
            max_answer_tokens: recipe.sampled_length(),
            rollout: Rollout::default(),
            answers: Vec::new(),
        }
    }

    /// The tokens of each answer that count in the loss.
    fn counted_tokens(&self, rollout: &Rollout) -> Vec<f64> {
        let is_masked = |is_cut: bool| is_cut && self.settings.mask_truncated_completions;
        let answers = rollout.answers.iter();
        answers
            .map(|answer| if is_masked(answer.is_cut) { 0.0 } else { answer.tokens.len() as f64 })
            .collect()
    }

    fn answers_of(&self, rollout: &Rollout) -> Vec<Answer> {
        let rewards = rollout.totals();
        let tokens = self.counted_tokens(rollout);
        let mean_tokens = mean(&tokens);
        let batch_std = std(&rewards);
        let size = rollout.group_size();
        let mut answers = Vec::new();
        for (group, tokens) in rewards.chunks(size).zip(tokens.chunks(size)) {
            let divisor = match self.settings.scale_rewards {
                RewardScaling::Group => std(group) + STD_EPSILON,
                RewardScaling::Batch => batch_std + STD_EPSILON,
                RewardScaling::None => 1.0,
            };
            // Rounding would leave equal rewards a tiny advantage.
            let baseline = if are_equal(group) { group[0] } else { mean(group) };
            let is_trained =
                (self.settings.beta > 0.0 || !are_equal(group)) && tokens.iter().any(|len| *len > 0.0);
            for (reward, tokens) in group.iter().zip(tokens) {
                let weight = match self.settings.loss_type {
                    _ if *tokens == 0.0 => 0.0,
                    LossType::Dapo => 1.0 / mean_tokens,
                    LossType::Grpo => 1.0 / tokens,
                    LossType::DrGrpo => 1.0 / self.max_answer_tokens as f64,
                };
                answers.push(Answer { advantage: (reward - baseline) / divisor, weight, is_trained });
            }
        }
        answers
    }

    /// An answer's sums, and its loss's derivative by each token's log-probability. Its tokens have those of `now`,
    /// had those of `old` when they were sampled, and have those of `reference` unless beta is 0.
    fn answer_loss(
        &self,
        answer: Answer,
        now: &[f32],
        old: &[f32],
        reference: &[f32],
    ) -> ([f64; 4], Vec<f64>) {
        let Train { beta, epsilon, epsilon_high, use_bias_correction_kl, .. } = self.settings;
        let Answer { advantage, weight, .. } = answer;
        let is_by_sequence = self.settings.importance_sampling_level == RatioLevel::Sequence;
        let log_ratios = Vec::from_iter(now.iter().zip(old).map(|(now, old)| f64::from(now - old)));
        let sequence_log_ratio = mean(&log_ratios);
        let bounds = [1.0 - epsilon, 1.0 + epsilon_high.unwrap_or(epsilon)];
        // Under sequence-level ratios, the shares that are clipped count answers.
        let clip_weight = if is_by_sequence { 1.0 / now.len() as f64 } else { 1.0 };

        let mut sums = [0.0; 4];
        let mut slopes = Vec::new();
        for (token, log_ratio) in log_ratios.iter().enumerate() {
            let ratio = if is_by_sequence { sequence_log_ratio.exp() } else { log_ratio.exp() };
            let is_low = ratio < bounds[0] && advantage < 0.0;
            let is_high = ratio > bounds[1] && advantage > 0.0;
            let mut loss = -advantage * ratio;
            let mut slope = loss;
            if is_low || is_high {
                loss = -advantage * bounds[usize::from(is_high)];
                slope = 0.0;
                sums[if is_high { CLIPPED_HIGH } else { CLIPPED_LOW }] += clip_weight;
            }
            if let Some(reference) = reference.get(token) {
                let gap = f64::from(reference - now[token]);
                let correction = if use_bias_correction_kl { log_ratio.exp() } else { 1.0 };
                let kl = (gap.exp_m1() - gap) * correction;
                loss += beta * kl;
                slope -= beta * if use_bias_correction_kl { gap * correction } else { gap.exp_m1() };
                sums[KL] += kl;
            }
            sums[LOSS] += weight * loss;
            slopes.push(weight * slope);
        }
        (sums, slopes)
    }

    fn rollout_metrics(&self) -> Metrics {
        let rollout = &self.rollout;
        let rewards = rollout.totals();
        let mut metrics = metrics_of([("reward", mean(&rewards)), ("reward_std", std(&rewards))]);
        for reward in &rollout.rewards {
            metrics.insert(format!("rewards/{}/mean", reward.name), mean(&reward.values).into());
            metrics.insert(format!("rewards/{}/std", reward.name), std(&reward.values).into());
        }
        let lengths = |with_cut: bool| {
            let answers = rollout.answers.iter().filter(|answer| with_cut || !answer.is_cut);
            Vec::from_iter(answers.map(|answer| answer.tokens.len() as f64))
        };
        for (name, lengths) in [("length", lengths(true)), ("terminated_length", lengths(false))] {
            // As in TRL, these are 0 where no answer has ended.
            let lengths = if lengths.is_empty() { vec![0.0] } else { lengths };
            let shortest = lengths.iter().copied().fold(f64::INFINITY, f64::min);
            let longest = lengths.iter().copied().fold(0.0, f64::max);
            for (kind, value) in [("mean", mean(&lengths)), ("min", shortest), ("max", longest)] {
                metrics.insert(format!("completions/{kind}_{name}"), value.into());
            }
        }
        let cut = Vec::from_iter(rollout.answers.iter().map(|answer| f64::from(answer.is_cut)));
        metrics.extend(metrics_of([("completions/clipped_ratio", mean(&cut)), ("entropy", rollout.entropy)]));
        metrics
    }
}

impl Objective for Grpo {
    fn has_reference_model(&self) -> bool {
        self.settings.beta > 0.0
    }

    fn for_rollout(&self, rollout: &Rollout) -> Option<OwnedObjective> {
        Some(Box::new(Self {
            settings: self.settings.clone(),
            max_answer_tokens: self.max_answer_tokens,
            rollout: rollout.clone(),
            answers: self.answers_of(rollout),
        }))
    }

    /// The loss of training is near 0 for any model, so that of an evaluation is minus the reward.
    fn evaluate_at_once(&self, _: &Step) -> Result<Option<MetricSums>> {
        let total: f64 = self.rollout.totals().iter().sum();
        Ok(Some(MetricSums { values: vec![0.0 - total], ..MetricSums::default() }))
    }

    fn is_trained(&self, row: usize) -> bool {
        self.answers.get(row).is_none_or(|answer| answer.is_trained)
    }

    /// Dropout is off, or the model would not be the one that sampled.
    fn batch(&self, model: &Architecture, examples: &Examples, rows: &[usize], _: Option<Key>) -> Batch {
        Batch::of_groups(examples, rows, model.can_share_prefixes())
    }

    fn score(
        &self,
        scorer: &Scorer,
        batch: &Batch,
        hidden: Value,
        scales: Option<Weights>,
    ) -> Result<(Pending, Option<Value>)> {
        let temperature = self.settings.temperature as f32;
        let mut reference = Vec::new();
        if self.has_reference_model() {
            reference = scorer.log_probs(scorer.reference, batch, temperature)?;
        }
        let pass = Pass::for_head(scorer.model, scorer.adapter, &batch.input);
        let log_probs = pass.tempered_log_probs(&hidden, &batch.targets, temperature, scales.is_some())?;
        let values = log_probs.values.to_vec()?;

        let [scale, _] = scales.unwrap_or_default();
        let mut sums = MetricSums::default();
        let mut factors = vec![0.0; values.len()];
        for member in &batch.members {
            let answer = self.answers.get(member.row).copied().unwrap_or_default();
            if answer.weight == 0.0 {
                continue;
            }
            let tokens = member.outputs.clone();
            let now = &values[tokens.clone()];
            let old = self.rollout.log_probs.get(member.row).map_or(now, Vec::as_slice);
            let (own, slopes) =
                self.answer_loss(answer, now, old, reference.get(tokens.clone()).unwrap_or_default());
            sums.add(own);
            for (factor, slope) in factors[tokens].iter_mut().zip(slopes) {
                *factor = (scale * slope) as f32;
            }
        }
        let gradient = scales.map(|_| log_probs.gradient(&factors)).transpose()?;
        Ok((Box::new(|| Ok(sums)), gradient))
    }

    fn loss(&self, sums: &MetricSums) -> f64 {
        sums.at(LOSS) / self.answers.len() as f64
    }

    fn training_metrics(&self, sums: &MetricSums) -> Metrics {
        let rewards = self.rollout.totals();
        let is_of_batch = self.settings.scale_rewards == RewardScaling::Batch;
        let compared = if is_of_batch { rewards.len().max(1) } else { self.rollout.group_size() };
        let equal = Vec::from_iter(rewards.chunks(compared).map(|group| f64::from(are_equal(group))));
        let tokens = self.counted_tokens(&self.rollout).iter().sum();
        let ratios = match self.settings.importance_sampling_level {
            RatioLevel::Token => tokens,
            RatioLevel::Sequence => self.answers.len() as f64,
        };

        let mut metrics = self.rollout_metrics();
        metrics.extend(metrics_of([
            ("frac_reward_zero_std", mean(&equal)),
            ("clip_ratio/low_mean", share(sums.at(CLIPPED_LOW), ratios)),
            ("clip_ratio/high_mean", share(sums.at(CLIPPED_HIGH), ratios)),
            ("clip_ratio/region_mean", share(sums.at(CLIPPED_LOW) + sums.at(CLIPPED_HIGH), ratios)),
        ]));
        if self.has_reference_model() {
            metrics.extend(metrics_of([("kl", share(sums.at(KL), tokens))]));
        }
        metrics
    }

    fn evaluation_metrics(&self, _: &MetricSums) -> Metrics {
        self.rollout_metrics()
    }
}
