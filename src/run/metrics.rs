//! The lines of `metrics.jsonl`.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Metrics by name, in the order in which they are printed.
pub type Metrics = serde_json::Map<String, Value>;

/// The line of a training step.
#[derive(Debug, Clone, Serialize)]
pub struct StepReport {
    pub step: usize,
    pub loss: f64,
    /// The norm is taken before clipping.
    pub grad_norm: f64,
    pub learning_rate: f64,
    pub epoch: f64,
    pub tokens: u64,
    pub seconds: f64,
    /// The task's metrics besides the loss.
    #[serde(flatten)]
    pub metrics: Metrics,
}

impl StepReport {
    /// The figure that shows how the run goes, with its name. GRPO's loss stays near 0, however much it learns.
    pub fn headline(&self) -> (&'static str, f64) {
        self.metrics
            .get("reward")
            .and_then(Value::as_f64)
            .map_or(("loss", self.loss), |reward| ("reward", reward))
    }
}

/// The metrics of a whole evaluation set. Their names start with `eval_`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Evaluation(pub Metrics);

impl Evaluation {
    /// Finds a metric by its name, with or without the `eval_`.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.get(name).or_else(|| self.0.get(&format!("eval_{name}")))?.as_f64()
    }

    /// The names of the metrics that are numbers, without `eval_`.
    pub fn names(&self) -> Vec<String> {
        let numbers = self.0.iter().filter(|(_, value)| !value.is_array());
        numbers.map(|(name, _)| name["eval_".len()..].to_owned()).collect()
    }

    /// Adds the `scores` whose names the task's own metrics have not taken, and returns those.
    pub fn add_scores(&mut self, mut scores: Metrics) -> Metrics {
        scores.retain(|name, _| !self.0.contains_key(name));
        self.0.extend(scores.clone());
        scores
    }

    /// The loss and the one to three metrics that tell the most.
    pub fn headline(&self) -> String {
        let names = [
            "loss",
            "reward",
            "rewards/accuracies",
            "accuracy",
            "f1",
            "matthews_correlation",
            "pearson",
            "spearman",
            "recall_at_1",
            "mrr",
        ];
        names
            .into_iter()
            .filter_map(|name| Some(format!("eval_{name} {:.4}", self.get(name)?)))
            .collect::<Vec<_>>()
            .join("  ")
    }
}

/// The fields of two JSON objects in one.
pub fn joined(first: Value, second: Value) -> Value {
    let mut fields = Metrics::new();
    for part in [first, second] {
        if let Value::Object(part) = part {
            fields.extend(part);
        }
    }
    Value::Object(fields)
}
