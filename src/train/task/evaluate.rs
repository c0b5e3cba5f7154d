//! A task's metrics over a whole set of rows.

use super::objective::{Objective, Scorer, Step, metrics_of};
use super::sums::MetricSums;
use crate::data::{Examples, shard_rows};
use crate::error::{Error, Result};
use crate::model::Pass;
use crate::run::metrics::Evaluation;
use crate::train::distributed::ProcessGroup;

/// The metrics are those of all `examples` at once, so that `batch_size` and the group change only rounding.
pub fn evaluate(
    scorer: &Scorer,
    examples: &Examples,
    batch_size: usize,
    group: &dyn ProcessGroup,
) -> Result<Evaluation> {
    let rows = &Vec::from_iter(0..examples.len());
    let own_rows = &shard_rows(examples, rows, group.size())[group.rank()];
    let step = Step {
        scorer: *scorer,
        group,
        examples,
        rows,
        own_rows,
        batch_size,
        dropout: None,
        is_one_batch: false,
    };
    if let Some(sums) = scorer.objective.evaluate_at_once(&step)? {
        if !scorer.objective.loss(&sums).is_finite() {
            return Err(not_finite(""));
        }
        return Ok(evaluation_of(scorer.objective, &sums));
    }

    let own = scorer.objective.for_step(&step)?;
    let objective = own.as_deref().map_or(scorer.objective, |own| own);
    let Scorer { model, adapter, .. } = *scorer;
    let mut total = MetricSums::default();
    step.for_own_batches(|rows| {
        let batch = objective.batch(&model.architecture, examples, rows, None);
        let outputs = Pass::new(model, adapter, &batch.input)?.infer()?;
        let (read, _) = objective.score(scorer, &batch, outputs, None)?;
        let sums = read()?;
        if !objective.loss(&sums).is_finite() {
            return Err(not_finite(&format!(", in the batch from {}", examples.get(rows[0]).location)));
        }
        total.merge(sums);
        Ok(())
    })?;
    Ok(evaluation_of(objective, &total.over_replicas(group)?))
}

fn not_finite(place: &str) -> Error {
    Error::failure(format!("the evaluation loss is not finite{place}"))
        .with_hint("the weights are damaged, or training has diverged")
}

pub fn evaluation_of(objective: &dyn Objective, sums: &MetricSums) -> Evaluation {
    let mut metrics = metrics_of([("loss", objective.loss(sums))]);
    metrics.extend(objective.evaluation_metrics(sums));
    Evaluation(metrics.into_iter().map(|(name, value)| (format!("eval_{name}"), value)).collect())
}
