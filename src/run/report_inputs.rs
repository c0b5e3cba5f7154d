//! What a run keeps for its report, and cannot be worked out later without the model and the data.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::metrics::joined;
use super::names::{DATA_CHECK_FILE, SAMPLE_ANSWERS_FILE, SAMPLED_GROUPS_FILE, SCORES_FILE};
use super::rollout::SampledGroup;
use crate::data::Check;
use crate::error::Result;
use crate::files::{self, Owned};
use crate::score::Comparison;

/// Raise it when a field goes or changes its meaning, and keep reading the older ones.
const FORMAT_VERSION: u64 = 1;

pub trait ReportInput: Serialize + DeserializeOwned {
    const FILE: &str;
}

#[derive(Serialize, Deserialize)]
pub struct DataCheck {
    /// The check of the training set, with the warnings of both sets.
    pub train: Check,
    pub eval_rows: usize,
    /// The hashes of the training rows and of the evaluation rows. Earlier releases wrote none.
    pub fingerprints: Option<[String; 2]>,
}

impl ReportInput for DataCheck {
    const FILE: &str = DATA_CHECK_FILE;
}

/// The answers to a held-out prompt, with and without the finished adapter.
#[derive(Serialize, Deserialize)]
pub struct SampleAnswers {
    pub prompt: String,
    /// The answer that the data gives.
    pub expected: String,
    pub before: Reply,
    pub after: Reply,
}

#[derive(Serialize, Deserialize)]
pub struct Reply {
    pub text: String,
    /// False if the answer was cut at its limit.
    pub stopped: bool,
}

impl ReportInput for SampleAnswers {
    const FILE: &str = SAMPLE_ANSWERS_FILE;
}

/// Some of GRPO's answers, from the run's start to its end.
#[derive(Serialize, Deserialize)]
pub struct SampledGroups {
    pub groups: Vec<SampledGroup>,
}

impl ReportInput for SampledGroups {
    const FILE: &str = SAMPLED_GROUPS_FILE;
}

impl ReportInput for Comparison {
    const FILE: &str = SCORES_FILE;
}

pub fn write<T: ReportInput>(run: &Path, input: &T) -> Result<()> {
    let contents = joined(json!({ "format_version": FORMAT_VERSION }), json!(input));
    Owned::open(run)?.write_file(T::FILE, files::json_text(&contents)?)
}

/// Returns `None` if the run has not written the file.
pub fn read<T: ReportInput>(run: &Path) -> Result<Option<T>> {
    let path = run.join(T::FILE);
    if !path.exists() {
        return Ok(None);
    }
    let stored: Value = files::read_json(&path)?;
    files::check_format(&path, &stored, FORMAT_VERSION)?;
    serde_json::from_value(stored).map(Some).map_err(|cause| files::damaged(&path, cause))
}
