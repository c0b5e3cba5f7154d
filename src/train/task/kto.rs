//! KTO, as TRL has it: a good answer is to gain more on the reference model than any answer does, and a bad one less.

use std::collections::HashMap;

use peft_kernels::random::Key;

use super::batches::in_fitting_batches;
use super::objective::{
    Objective, OwnedObjective, Pending, Scorer, Step, Weights, metrics_of, sigmoid, sum_of,
};
use super::sums::MetricSums;
use crate::config::Recipe;
use crate::data::{Batch, Example, Examples, Extra};
use crate::error::Result;
use crate::model::{Architecture, Pass};
use crate::ops::Value;
use crate::run::metrics::Metrics;

// The indices of the sums. The good answers and the bad ones each have a count, a reward and a log-probability.
const LOSS: usize = 0;
const GOOD: usize = 1;
const BAD: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct Kto {
    beta: f64,
    desirable_weight: f64,
    undesirable_weight: f64,
    max_length: usize,
    /// What any answer gains on the reference model. A step estimates it.
    kl: f64,
}

impl Kto {
    pub fn new(Recipe { train, data, .. }: &Recipe, model: &Architecture) -> Self {
        Self {
            beta: train.beta,
            desirable_weight: train.desirable_weight,
            undesirable_weight: train.undesirable_weight,
            max_length: data.length_limit().min(model.context_length()),
            kl: 0.0,
        }
    }

    /// This replica's prompts, each with the answer of the row before it in the step.
    fn mismatched(&self, Step { examples, rows, own_rows, .. }: &Step) -> Result<Examples> {
        let before: HashMap<&usize, &usize> =
            rows.iter().zip(rows.iter().cycle().skip(rows.len() - 1)).collect();
        let mismatch = |row: &usize| {
            let [own, other] = [row, before[row]].map(|row| examples.get(*row));
            let answer =
                other.labels[other.prompt().len()..].iter().take_while(|label| **label != Example::UNTRAINED);
            let room = self.max_length - own.prompt().len();
            own.with_answer(&Vec::from_iter(answer.take(room).copied()))
        };
        Examples::of(&Vec::from_iter(own_rows.iter().map(mismatch)))
    }
}

impl Objective for Kto {
    fn has_reference_model(&self) -> bool {
        true
    }

    fn forward_passes(&self) -> usize {
        3
    }

    fn for_step(&self, step: &Step) -> Result<Option<OwnedObjective>> {
        let scorer = &step.scorer;
        let mismatched = self.mismatched(step)?;
        let mut gain = 0.0;
        in_fitting_batches(
            scorer.model,
            &mismatched,
            &Vec::from_iter(0..mismatched.len()),
            step.batch_size,
            |rows| {
                let batch = self.batch(&scorer.model.architecture, &mismatched, rows, None);
                let own = scorer.log_probs(scorer.adapter, &batch, 1.0)?;
                let reference = scorer.log_probs(scorer.reference, &batch, 1.0)?;
                gain += sum_of(&own) - sum_of(&reference);
                Ok(())
            },
        )?;
        let mean = step.group.gather_floats(&[gain])?.concat().iter().sum::<f64>() / step.rows.len() as f64;
        // `max` would turn NaN into a number.
        Ok(Some(Box::new(Self { kl: if mean < 0.0 { 0.0 } else { mean }, ..*self })))
    }

    /// Dropout is off, as in TRL.
    fn batch(&self, model: &Architecture, examples: &Examples, rows: &[usize], _: Option<Key>) -> Batch {
        Batch::of_texts(examples, rows, None, model.can_share_prefixes())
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

        let [scale, _] = scales.unwrap_or_default();
        let mut sums = MetricSums::default();
        let mut factors = vec![0.0; values.len()];
        for member in &batch.members {
            let log_prob = sum_of(&values[member.outputs.clone()]);
            let gain = log_prob - sum_of(&reference[member.outputs.clone()]);
            let is_good = matches!(member.example.extra, Extra::Verdict(true));
            let weight = if is_good { self.desirable_weight } else { self.undesirable_weight };
            let slope = if is_good { self.beta } else { -self.beta };
            let value = sigmoid(slope * (gain - self.kl));
            factors[member.outputs.clone()].fill((-scale * weight * slope * value * (1.0 - value)) as f32);

            let mut own = [0.0; BAD + 3];
            own[LOSS] = weight * (1.0 - value);
            own[if is_good { GOOD } else { BAD }..][..3].copy_from_slice(&[1.0, self.beta * gain, log_prob]);
            sums.add(own);
        }
        let gradient = scales.map(|_| log_probs.gradient(&factors)).transpose()?;
        Ok((Box::new(|| Ok(sums)), gradient))
    }

    fn loss(&self, sums: &MetricSums) -> f64 {
        sums.at(LOSS) / (sums.at(GOOD) + sums.at(BAD))
    }

    /// A step without one kind of answer has no value for that kind's metrics.
    fn training_metrics(&self, sums: &MetricSums) -> Metrics {
        let reward = |kind: usize| sums.at(kind + 1) / sums.at(kind);
        let log_prob = |kind: usize| sums.at(kind + 2) / sums.at(kind);
        metrics_of([
            ("kl", self.kl),
            ("rewards/chosen", reward(GOOD)),
            ("rewards/rejected", reward(BAD)),
            ("rewards/margins", reward(GOOD) - reward(BAD)),
            ("logps/chosen", log_prob(GOOD)),
            ("logps/rejected", log_prob(BAD)),
        ])
    }
}
