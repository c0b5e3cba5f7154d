//! What a run's folder tells of its result, for comparing it with other runs.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::checkpoint::{self, Checkpoint};
use super::folder;
use super::metrics::Metrics;
use super::names::SUMMARY_FILE;
use crate::adapter;
use crate::error::Result;
use crate::files::{damaged, read_json};

/// An evaluation, and how far the run had come by then.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Milestone {
    pub steps: usize,
    pub seconds: f64,
    pub metrics: Metrics,
}

impl Milestone {
    /// The evaluation of the adapter in `run`, if the run is finished.
    pub fn at_end(run: &Path) -> Result<Option<Self>> {
        if !folder::is_finished(run) {
            return Ok(None);
        }
        let path = run.join(SUMMARY_FILE);
        let mut metrics: Metrics = read_json(&path)?;
        let number = |name: &str| metrics.get(name).and_then(Value::as_f64);
        let (Some(steps), Some(seconds)) = (number("steps"), number("train_seconds")) else {
            return Err(damaged(&path, "it lacks the steps or the time"));
        };
        metrics.retain(|name, _| name.starts_with("eval_"));
        Ok(Some(Self { steps: steps as usize, seconds, metrics }))
    }

    /// The evaluation in the newest checkpoint of `run`, if that checkpoint is of `step`.
    pub fn at_pause(run: &Path, step: usize) -> Result<Option<Self>> {
        let Some(checkpoint) = Checkpoint::latest(run)? else { return Ok(None) };
        let progress = checkpoint.state.progress;
        if progress.step != step {
            return Ok(None);
        }
        let seconds = progress.seconds;
        Ok(progress.evaluation.map(|evaluation| Self { steps: step, seconds, metrics: evaluation.0 }))
    }
}

/// The size of a run's adapter, or else of its newest checkpoint's.
pub fn adapter_bytes(run: &Path) -> u64 {
    let checkpoint = checkpoint::list(run).pop().map(|(_, folder)| folder);
    let size = |folder: &Path| Some(folder.join(adapter::WEIGHTS_FILE).metadata().ok()?.len());
    size(run).or_else(|| size(&checkpoint?)).unwrap_or(0)
}
