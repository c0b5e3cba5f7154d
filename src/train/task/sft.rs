//! Supervised fine-tuning: the mean cross-entropy of the trained tokens.

use super::{MetricSums, Metrics, Objective, Pending, Scorer, Weights, metrics_of};
use crate::data::{Batch, Example, Examples};
use crate::error::Result;
use crate::model::{Architecture, Pass};
use crate::ops::Value;
use peft_kernels::random::Key;

/// Its sums are the summed loss, and the number of tokens.
pub struct Sft;

impl Objective for Sft {
    fn weights(&self, example: &Example) -> Weights {
        [example.targets().count() as f64, 0.0]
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
        let gradient = scales
            .map(|[scale, _]| log_probs.gradient(&vec![-scale as f32; batch.targets.len()]))
            .transpose()?;
        let values = log_probs.values;
        let read = move || {
            values.to_vec().map(|values| {
                MetricSums(vec![-values.iter().copied().map(f64::from).sum::<f64>(), values.len() as f64])
            })
        };
        Ok((Box::new(read), gradient))
    }

    fn loss(&self, sums: &MetricSums) -> f64 {
        sums.at(0) / sums.at(1)
    }

    fn metrics(&self, sums: &MetricSums, is_evaluation: bool) -> Metrics {
        if is_evaluation {
            metrics_of([("perplexity", self.loss(sums).exp().min(f64::MAX))])
        } else {
            Metrics::new()
        }
    }
}
