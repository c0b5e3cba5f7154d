//! The recipe's `[score]` section.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::choices::choices;

choices! {
    pub enum Metric { ExactMatch, Number, Json, Bleu, RougeL }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Score {
    pub metrics: Vec<Metric>,
    /// A template over a row's columns. By default, it is the row's last answer.
    pub reference: Option<String>,
    /// The user's own grader: a program and its arguments.
    pub command: Vec<String>,
    /// Where the program starts. By default, that is the current folder.
    pub command_dir: Option<PathBuf>,
    /// The seconds that the program may take for one answer.
    pub timeout: f64,
    pub max_new_tokens: usize,
    pub stop: Vec<String>,
    /// The weight of each score in GRPO's reward. While it is empty, each grader has the weight 1.
    pub weights: BTreeMap<String, f64>,
}

impl Default for Score {
    fn default() -> Self {
        Self {
            metrics: Vec::new(),
            reference: None,
            command: Vec::new(),
            command_dir: None,
            timeout: 60.0,
            max_new_tokens: 256,
            stop: Vec::new(),
            weights: BTreeMap::new(),
        }
    }
}

impl Score {
    pub fn has_graders(&self) -> bool {
        !self.metrics.is_empty() || !self.command.is_empty()
    }
}
