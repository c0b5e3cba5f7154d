//! What the loop reports. The terminal and the files listen.

use std::path::Path;

use serde::Serialize;

use super::task::{Evaluation, Metrics};
use crate::error::Result;

/// A line of `metrics.jsonl`.
#[derive(Debug, Clone, Serialize)]
pub struct StepReport {
    pub step: usize,
    pub loss: f64,
    /// Before clipping.
    pub grad_norm: f64,
    pub learning_rate: f64,
    pub epoch: f64,
    pub tokens: u64,
    pub seconds: f64,
    /// The task's own.
    #[serde(flatten)]
    pub metrics: Metrics,
}

#[derive(Debug, Clone, Copy)]
pub enum Event<'a> {
    /// `done` steps come from a checkpoint.
    Started {
        done: usize,
        steps: usize,
    },
    Stepped(&'a StepReport),
    /// Its loss is the mean since the last one.
    Logged(&'a StepReport),
    Evaluated {
        step: usize,
        evaluation: &'a Evaluation,
    },
    Saved(&'a Path),
    StoppedEarly,
}

pub trait Listener {
    fn on_event(&mut self, event: Event) -> Result<()>;
}
