//! What a run keeps for its report, and cannot be worked out later without the model and the data.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::metrics::joined;
use super::names::HTML_FILE;
use crate::data::Check;
use crate::error::{Error, Result};
use crate::files;

/// Raise it when a field goes or changes its meaning, and keep reading the older ones.
const FORMAT_VERSION: u64 = 1;
pub const FILES: [&str; 3] = [DataCheck::FILE, SampleAnswers::FILE, HTML_FILE];

pub trait ReportInput: Serialize + DeserializeOwned {
    const FILE: &str;
}

#[derive(Serialize, Deserialize)]
pub struct DataCheck {
    /// The check of the training set, with the warnings of both sets.
    pub train: Check,
    pub eval_rows: usize,
}

impl ReportInput for DataCheck {
    const FILE: &str = "data_check.json";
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
    const FILE: &str = "sample_answers.json";
}

pub fn write<T: ReportInput>(run: &Path, input: &T) -> Result<()> {
    files::write_json(&run.join(T::FILE), &joined(json!({ "format_version": FORMAT_VERSION }), json!(input)))
}

/// Returns `None` if the run has not written the file.
pub fn read<T: ReportInput>(run: &Path) -> Result<Option<T>> {
    let path = run.join(T::FILE);
    if !path.exists() {
        return Ok(None);
    }
    let stored: Value = files::read_json(&path)?;
    if let Some(version) = stored["format_version"].as_u64().filter(|version| *version > FORMAT_VERSION) {
        let cause =
            format!("{} has the format {version}; this version reads up to {FORMAT_VERSION}", path.display());
        return Err(Error::input(cause, "use a newer `peft`"));
    }
    serde_json::from_value(stored).map(Some).map_err(|cause| files::damaged(&path, cause))
}

/// Removes what further training would make untrue.
pub fn remove_results(run: &Path) -> Result<()> {
    [HTML_FILE, SampleAnswers::FILE].into_iter().try_for_each(|name| files::remove(&run.join(name)))
}
