//! How far a run has come.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::best::Best;
use super::loss_scale::LossScale;
use super::metrics::Evaluation;
use super::rollout::{Rollout, SampledGroup};
use super::verdict::Baseline;
use crate::data::Cursor;

/// All that a run carries from step to step, besides the adapter and the optimizer's state.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    pub step: usize,
    /// The cursor counts the rows of all replicas.
    pub cursor: Cursor,
    pub tokens: u64,
    pub tokens_by_rank: Vec<u64>,
    pub seconds: f64,
    /// The losses of the steps since the last logged one.
    pub unlogged: Vec<f64>,
    /// The sums of the task's other metrics since the last logged step.
    pub unlogged_metrics: BTreeMap<String, f64>,
    /// How many of those steps had no value for a metric.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unlogged_gaps: BTreeMap<String, usize>,
    /// The answers that the next step trains on again, under `train.num_iterations`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollout: Option<Rollout>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sampled_groups: Vec<SampledGroup>,
    /// The best evaluation is tracked only for early stopping and `load_best_model_at_end`.
    pub best: Option<Best>,
    /// The evaluation of the current weights, if they have had one.
    pub evaluation: Option<Evaluation>,
    /// Only the leader has one. A run that resumes without it measures its start again.
    pub baseline: Option<Baseline>,
    /// The number of tokens at which a lack of memory has split the micro-batches.
    pub max_tokens: Option<usize>,
    /// The loss is scaled only in f16.
    pub loss_scale: Option<LossScale>,
}
