//! A task's metrics over a whole set of rows.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{MetricSums, Metrics, Scorer};
use crate::data::{Examples, micro_batches, shard_rows};
use crate::error::{Error, Result};
use crate::model::{Model, Pass};
use crate::train::distributed::ProcessGroup;

/// Its names start with `eval_`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Evaluation(pub Metrics);

impl Evaluation {
    /// `name` may lack its `eval_`.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.get(name).or_else(|| self.0.get(&format!("eval_{name}")))?.as_f64()
    }

    /// The loss and the one to three metrics that tell the most.
    pub fn headline(&self) -> String {
        let names = ["loss", "rewards/accuracies", "accuracy", "f1", "matthews_correlation"];
        names
            .into_iter()
            .filter_map(|name| Some(format!("eval_{name} {:.4}", self.get(name)?)))
            .collect::<Vec<_>>()
            .join("  ")
    }
}

/// Runs `work` on all `rows`, in their order. A batch that runs out of memory is halved.
pub fn in_fitting_batches(
    model: &Model,
    (examples, rows): (&Examples, &[usize]),
    batch_size: usize,
    mut work: impl FnMut(&[usize]) -> Result<()>,
) -> Result<()> {
    let mut batches = VecDeque::from(micro_batches(examples, rows, batch_size, None));
    while let Some(rows) = batches.pop_front() {
        match work(rows) {
            Err(error) if error.is_out_of_memory() && rows.len() > 1 => {
                model.placement.settle();
                rows.rchunks(rows.len().div_ceil(2)).for_each(|half| batches.push_front(half));
            }
            Err(error) if error.is_out_of_memory() => {
                let row = &examples.get(rows[0]);
                return Err(error
                    .at(&row.location)
                    .with_hint(format!("set `data.max_length` below {}", row.tokens.len())));
            }
            outcome => outcome?,
        }
        model.placement.trim();
    }
    Ok(())
}

impl Scorer<'_> {
    /// Over all of `examples` at once, so that `batch_size` and the group change only rounding.
    pub fn evaluate(
        &self,
        examples: &Examples,
        batch_size: usize,
        group: &dyn ProcessGroup,
    ) -> Result<Evaluation> {
        let Self { objective, model, adapter, .. } = *self;
        let (all, mut sums): (Vec<usize>, _) = ((0..examples.len()).collect(), MetricSums::default());
        in_fitting_batches(
            model,
            (examples, &shard_rows(examples, &all, group.size())[group.rank()]),
            batch_size,
            |rows| {
                let batch = objective.batch(&model.architecture, examples, rows, None);
                let (pending, _) =
                    objective.score(self, &batch, Pass::new(model, adapter, &batch.input)?.infer()?, None)?;
                let found = pending()?;
                if !objective.loss(&found).is_finite() {
                    let cause = format!(
                        "the evaluation loss is not finite, in the batch from {}",
                        examples.get(rows[0]).location
                    );
                    return Err(
                        Error::failure(cause).with_hint("the weights are damaged, or training has diverged")
                    );
                }
                sums.add(found.0);
                Ok(())
            },
        )?;
        Ok(Evaluation::of(objective, &group.total(&sums)?))
    }
}

impl Evaluation {
    pub fn of(objective: &dyn super::Objective, sums: &MetricSums) -> Self {
        let metrics = [("loss".to_owned(), objective.loss(sums).into())]
            .into_iter()
            .chain(objective.metrics(sums, true));
        Self(metrics.map(|(name, value)| (format!("eval_{name}"), value)).collect())
    }
}
