//! Supervised fine-tuning: the mean cross-entropy of the trained tokens.

use super::objective::{Objective, Pending, Scorer, Weights, metrics_of, sum_of};
use super::sums::MetricSums;
use crate::data::{Batch, Example, Examples};
use crate::error::Result;
use crate::model::{Architecture, Pass};
use crate::ops::Value;
use crate::run::metrics::Metrics;
use peft_kernels::random::Key;

// The indices of the sums.
const LOSS: usize = 0;
const TOKENS: usize = 1;

pub struct Sft;

impl Objective for Sft {
    fn weights(&self, example: &Example) -> Weights {
        [example.target_count() as f64, 0.0]
    }

    fn batch(
        &self,
        model: &Architecture,
        examples: &Examples,
        rows: &[usize],
        dropout: Option<Key>,
    ) -> Batch {
        Batch::of_texts(examples, rows, dropout, model.can_share_prefixes())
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
        let gradient = match scales {
            Some([scale, _]) => Some(log_probs.gradient(&vec![-scale as f32; batch.targets.len()])?),
            None => None,
        };
        let on_device = log_probs.values;
        let read = move || {
            let values = on_device.to_vec()?;
            Ok(MetricSums { values: vec![-sum_of(&values), values.len() as f64], ..MetricSums::default() })
        };
        Ok((Box::new(read), gradient))
    }

    fn loss(&self, sums: &MetricSums) -> f64 {
        sums.at(LOSS) / sums.at(TOKENS)
    }

    fn evaluation_metrics(&self, sums: &MetricSums) -> Metrics {
        // JSON has no infinity.
        metrics_of([("perplexity", self.loss(sums).exp().min(f64::MAX))])
    }
}
