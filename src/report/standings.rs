//! What a sweep has found, as its folder holds it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub const FILE: &str = "results.json";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Standings {
    /// What the trials rank by, such as `eval_loss`.
    pub metric: String,
    pub greater_is_better: bool,
    /// The recipe keys that vary, such as `lora.r`.
    pub keys: Vec<String>,
    /// The best first; pruned and then failed ones come after all that are done.
    pub trials: Vec<Standing>,
    /// The smallest rank that is done and within 1% of the best.
    pub smallest_good_rank: Option<usize>,
}

impl Standings {
    /// There is none unless a trial has finished.
    pub fn winner(&self) -> Option<&Standing> {
        self.trials.first().filter(|first| first.status == Status::Done)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Standing {
    /// Of its run folder, inside the sweep's.
    pub name: String,
    /// For each varied key.
    pub values: Map<String, Value>,
    pub status: Status,
    pub steps: usize,
    /// Of its last evaluation.
    pub metrics: Map<String, Value>,
    pub trained_parameters: usize,
    pub adapter_bytes: u64,
    pub seconds: f64,
    /// Why it failed.
    pub error: Option<String>,
}

impl Standing {
    /// The start of its name, which tells it from the others.
    pub fn number(&self) -> &str {
        self.name.split('-').next().unwrap_or_default()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Done,
    Pruned,
    Failed,
}
