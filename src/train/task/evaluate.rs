//! A task's metrics over a whole set of rows.

use std::collections::VecDeque;

use super::objective::{MetricSums, Objective, Scorer, metrics_of};
use crate::data::{Examples, micro_batches, shard_rows};
use crate::error::{Error, Result};
use crate::model::{Model, Pass};
use crate::run::metrics::Evaluation;
use crate::train::distributed::ProcessGroup;

/// The metrics are those of all `examples` at once, so that `batch_size` and the group change only rounding.
pub fn evaluate(
    scorer: &Scorer,
    examples: &Examples,
    batch_size: usize,
    group: &dyn ProcessGroup,
) -> Result<Evaluation> {
    let Scorer { objective, model, adapter, .. } = *scorer;
    let all_rows: Vec<usize> = (0..examples.len()).collect();
    let own_rows = &shard_rows(examples, &all_rows, group.size())[group.rank()];
    let mut total = MetricSums::default();
    in_fitting_batches(model, examples, own_rows, batch_size, |rows| {
        let batch = objective.batch(&model.architecture, examples, rows, None);
        let outputs = Pass::new(model, adapter, &batch.input)?.infer()?;
        let (read, _) = objective.score(scorer, &batch, outputs, None)?;
        let sums = read()?;
        if !objective.loss(&sums).is_finite() {
            let location = examples.get(rows[0]).location;
            let cause = format!("the evaluation loss is not finite, in the batch from {location}");
            return Err(Error::failure(cause).with_hint("the weights are damaged, or training has diverged"));
        }
        total.merge(sums);
        Ok(())
    })?;
    Ok(evaluation_of(objective, &total.over_replicas(group)?))
}

pub fn evaluation_of(objective: &dyn Objective, sums: &MetricSums) -> Evaluation {
    let mut metrics = metrics_of([("loss", objective.loss(sums))]);
    metrics.extend(objective.evaluation_metrics(sums));
    Evaluation(metrics.into_iter().map(|(name, value)| (format!("eval_{name}"), value)).collect())
}

/// Runs `work` on all `rows`, in their order. A batch that runs out of memory is halved.
pub fn in_fitting_batches(
    model: &Model,
    examples: &Examples,
    rows: &[usize],
    batch_size: usize,
    mut work: impl FnMut(&[usize]) -> Result<()>,
) -> Result<()> {
    let mut batches = VecDeque::from(micro_batches(examples, rows, batch_size, None));
    while let Some(rows) = batches.pop_front() {
        match work(rows) {
            Err(error) if error.is_out_of_memory() && rows.len() > 1 => {
                model.placement.settle();
                let (first, second) = rows.split_at(rows.len() / 2);
                batches.push_front(second);
                batches.push_front(first);
            }
            Err(error) if error.is_out_of_memory() => {
                let row = &examples.get(rows[0]);
                let hint = format!("set `data.max_length` below {}", row.tokens.len());
                return Err(error.at(&row.location).with_hint(hint));
            }
            outcome => outcome?,
        }
        model.placement.trim();
    }
    Ok(())
}
