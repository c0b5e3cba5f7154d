//! The best evaluation so far, for early stopping and `load_best_model_at_end`.

use serde::{Deserialize, Serialize};

use super::metrics::{Evaluation, Metrics};
use crate::config::{Recipe, Train};
use crate::error::{Result, quoted};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Best {
    pub step: usize,
    pub evaluation: Evaluation,
    /// Evaluations in a row that were not better by more than the threshold.
    pub stalled: usize,
}

/// What makes one evaluation better than another.
pub struct Merit {
    /// The metric's name, with its `eval_`.
    pub metric: String,
    pub greater_is_better: bool,
}

impl Merit {
    pub fn new(settings: &Train) -> Self {
        let name = settings.best_metric();
        Self { metric: format!("eval_{name}"), greater_is_better: settings.prefers_greater(name) }
    }

    /// A score of which more is better. An evaluation that lacks the metric gets the lowest.
    pub fn of(&self, metrics: &Metrics) -> f64 {
        let value = metrics.get(&self.metric).and_then(serde_json::Value::as_f64);
        value.map_or(f64::NEG_INFINITY, |value| if self.greater_is_better { value } else { -value })
    }
}

/// Refuses a metric that is not among the `names` of the run's, which have no `eval_`.
pub fn check(recipe: &Recipe, names: &[String]) -> Result<()> {
    if names.iter().any(|name| name == recipe.train.best_metric()) {
        return Ok(());
    }
    let asked = recipe.train.metric_for_best_model.as_deref().unwrap_or_default();
    Err(recipe.error(
        "train.metric_for_best_model",
        format!("cannot be \"{asked}\""),
        format!("this task has {}", quoted(names)),
    ))
}

impl Best {
    /// Takes a new evaluation into account, as transformers' trainer and its `EarlyStoppingCallback` do.
    pub fn after(earlier: Option<Self>, step: usize, evaluation: &Evaluation, settings: &Train) -> Self {
        let merit = Merit::new(settings);
        let fresh = Self { step, evaluation: evaluation.clone(), stalled: 0 };
        let Some(best) = earlier else { return fresh };
        let gain = merit.of(&evaluation.0) - merit.of(&best.evaluation.0);
        let stalled = if gain > settings.early_stopping_threshold { 0 } else { best.stalled + 1 };
        let winner = if gain > 0.0 { fresh } else { best };
        Self { stalled, ..winner }
    }

    pub fn is_exhausted(&self, settings: &Train) -> bool {
        settings.early_stopping_patience.is_some_and(|patience| self.stalled >= patience.get())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gain_under_the_threshold_is_kept_but_uses_up_patience() {
        let follow = |name: &str, values: &[f64]| {
            let settings = Train {
                metric_for_best_model: Some(name.into()),
                early_stopping_threshold: 0.1,
                ..Train::default()
            };
            let best = values.iter().enumerate().fold(None, |best, (step, value)| {
                let evaluation =
                    Evaluation([(format!("eval_{name}"), (*value).into())].into_iter().collect());
                Some(Best::after(best, step, &evaluation, &settings))
            });
            best.map(|best| (best.step, best.stalled))
        };
        assert_eq!(follow("loss", &[3.0, 3.5, 2.0, 1.95, 2.5]), Some((3, 2)));
        assert_eq!(follow("f1", &[0.3, 0.5, 0.5, 0.2]), Some((1, 2)));
    }
}
