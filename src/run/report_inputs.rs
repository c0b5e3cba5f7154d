//! What a run keeps for its report, and cannot be worked out later without the model and the data.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::folder::joined;
use crate::adapter::Adapter;
use crate::data::{Check, Sample};
use crate::error::{Error, Result};
use crate::files;
use crate::generate::Sampling;
use crate::generate::{Answer, Generator};
use crate::train::{Job, Replica};

/// Raise it when a field goes or changes its meaning, and keep reading the older ones.
const FORMAT_VERSION: u64 = 1;
pub const HTML_FILE: &str = "report.html";
pub const FILES: [&str; 3] = [DataCheck::FILE, SampleAnswers::FILE, HTML_FILE];

pub trait Note: Serialize + DeserializeOwned {
    const FILE: &str;
}

#[derive(Serialize, Deserialize)]
pub struct DataCheck {
    /// With the warnings of both sets.
    pub train: Check,
    pub eval_rows: usize,
}

impl Note for DataCheck {
    const FILE: &str = "data_check.json";
}

impl DataCheck {
    pub fn of(job: &Job) -> Self {
        Self { train: job.train.check(), eval_rows: job.eval.examples.len() }
    }
}

/// To a held-out prompt, with and without the finished adapter.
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
    /// False if it was cut.
    pub stopped: bool,
}

impl Note for SampleAnswers {
    const FILE: &str = "sample_answers.json";
}

#[derive(Clone, Copy)]
pub enum When {
    Before,
    After,
}

impl SampleAnswers {
    /// Of the adapter that the run ends with: the `best`, if that is not the replica's. `ask` has each generator
    /// answer the sample. `None` if no evaluation row has a prompt.
    pub fn of(
        Replica { job, model, adapter, .. }: &Replica,
        best: Option<&Adapter>,
        mut ask: impl FnMut(When, Generator, &Sample) -> Result<Answer>,
    ) -> Result<Option<Self>> {
        let Some(sample) = &job.eval.sample else { return Ok(None) };
        let best = best.map(|best| model.adopt(best)).transpose()?;
        let (adapter, tokenizer) = (best.as_ref().unwrap_or(adapter), &job.tokenizer);
        let limit = (2 * sample.answer.len()).clamp(32, 96);
        let mut reply = |when, adapter: Option<&Adapter>| {
            let answer = ask(when, Generator { model, adapter, tokenizer, limit }, sample);
            answer.map(|Answer { text, stopped, .. }| Reply { text, stopped })
        };
        let before = reply(When::Before, model.restoring(&job.base, adapter)?.as_ref())?;
        let after = reply(When::After, Some(adapter))?;
        let stops = tokenizer.stop_tokens();
        let expected = sample.answer.split(|token| stops.contains(token)).next().unwrap_or_default();
        let prompt = sample.question.trim_end().to_owned();
        Ok(Some(Self { prompt, expected: tokenizer.decode(expected)?, before, after }))
    }
}

/// For a finished run that nobody watches. Its adapter is safe by now, so a failure is only a warning.
pub fn keep_answers(replica: &Replica, best: Option<&Adapter>) {
    let answers = SampleAnswers::of(replica, best, |_, generator, sample| {
        generator.answer(&sample.prompt, Sampling::Greedy, |_| Ok(()))
    });
    let run = &replica.job.recipe.train.output_dir;
    answers
        .and_then(|answers| answers.iter().try_for_each(|one| write(run, one)))
        .unwrap_or_else(warn_of_loss);
}

pub fn warn_of_loss(error: Error) {
    tracing::warn!("the report will lack the sample answers: {}", error.cause());
}

pub fn write<T: Note>(run: &Path, note: &T) -> Result<()> {
    files::write_json(&run.join(T::FILE), &joined(json!({ "format_version": FORMAT_VERSION }), json!(note)))
}

/// `None` if the run has not left it.
pub fn read<T: Note>(run: &Path) -> Result<Option<T>> {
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
