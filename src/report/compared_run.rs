//! One of the runs that a page compares.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::history::History;
use super::html::Part;
use super::run::{Kind, Source};
use super::settings;
use super::standings::{self, Standings};
use crate::error::{Error, Result};
use crate::files;
use crate::run::report_inputs::{self, DataCheck};
use crate::run::verdict::{Change, Verdict};
use crate::run::{METRICS_FILE, SUMMARY_FILE, checkpoint};
use crate::score::Comparison;

pub struct ComparedRun {
    /// As much of its path's end as tells it from the others.
    pub name: String,
    pub kind: Kind,
    pub made_worse: bool,
    pub steps: u64,
    pub history: History,
    /// The evaluation of its saved adapter, or else its last one.
    pub evaluation: Map<String, Value>,
    /// Its recipe's values, by keys such as `lora.r`.
    pub settings: BTreeMap<String, Value>,
    /// The hashes of its training rows and of its evaluation rows, where it has recorded them.
    pub data_fingerprint: Option<String>,
    pub eval_fingerprint: Option<String>,
    /// Which of its files cannot be read.
    pub faults: Vec<String>,
}

/// The runs among `paths`, each once, and the paths that are none. A sweep stands for its best trial.
pub fn read_all(paths: &[PathBuf]) -> Result<(Vec<ComparedRun>, Vec<String>)> {
    let mut folders = Vec::new();
    let mut left_out = Vec::new();
    for path in paths {
        let whole = path.canonicalize().map_err(|cause| Error::unreadable(path, cause))?;
        let folder = best_trial(&whole).unwrap_or(whole);
        if !Source::of(&folder).run.join(METRICS_FILE).is_file() {
            // A shell's `runs/*` also finds files and merged models.
            tracing::warn!("{} is left out: it is no run, checkpoint or sweep with a winner", path.display());
            left_out.push(path.display().to_string());
        } else if !folders.contains(&folder) {
            folders.push(folder);
        }
    }
    if folders.is_empty() {
        let cause = format!("there is nothing to compare: none of the folders has a {METRICS_FILE}");
        return Err(Error::input(
            cause,
            "give the folders of runs, of their checkpoints, or of sweeps that have ended",
        ));
    }
    Ok((folders.iter().map(|folder| ComparedRun::read(folder, &folders)).collect(), left_out))
}

fn best_trial(sweep: &Path) -> Option<PathBuf> {
    let standings: Standings = files::read_json(&sweep.join(standings::FILE)).ok()?;
    sweep.join(&standings.winner()?.name).canonicalize().ok()
}

/// The shortest end of `folder` that none of the others in `all` has, with at least so many `parts`.
fn distinct_name(folder: &Path, all: &[PathBuf], parts: usize) -> String {
    let components = Vec::from_iter(folder.components());
    for start in (0..=components.len().saturating_sub(parts)).rev() {
        let end = PathBuf::from_iter(&components[start..]);
        if all.iter().all(|other| other == folder || !other.ends_with(&end)) {
            return end.display().to_string();
        }
    }
    folder.display().to_string()
}

/// What was read. A damaged file costs the page only what it holds.
fn or_note<T>(read: Result<Option<T>>, faults: &mut Vec<String>) -> Option<T> {
    let part = Part::from(read);
    faults.extend(part.fault);
    part.found
}

impl ComparedRun {
    fn read(folder: &Path, all: &[PathBuf]) -> Self {
        let Source { kind, run, until, .. } = Source::of(folder);
        let mut faults = Vec::new();
        let history = or_note(History::read(&run, until).map(Some), &mut faults).unwrap_or_default();
        if history.damaged_lines > 0 {
            faults.push(format!("lines of {METRICS_FILE} that cannot be read: {}", history.damaged_lines));
        }
        let summary = (kind == Kind::Finished).then(|| files::read_json(&run.join(SUMMARY_FILE)));
        let summary: Map<String, Value> = or_note(summary.transpose(), &mut faults).unwrap_or_default();
        let steps = summary.get("steps").and_then(Value::as_u64).unwrap_or(history.last_step);

        let mut evaluation =
            if summary.contains_key("eval_loss") { summary } else { history.last_evaluation.clone() };
        evaluation.retain(|name, value| name.starts_with("eval_") && !value.is_array());
        if kind == Kind::Finished
            && let Some(comparison) = or_note(report_inputs::read::<Comparison>(folder), &mut faults)
        {
            evaluation.extend(comparison.scores.into_iter().map(|score| (score.name, score.adapter.into())));
        }

        // Runs of earlier releases have the fingerprints only in their checkpoints.
        let check = or_note(report_inputs::read::<DataCheck>(&run), &mut faults);
        let state =
            checkpoint::state_of(folder).map(|state| [state.data_fingerprint, state.eval_fingerprint]);
        let recorded = check.filter(|_| kind != Kind::Checkpoint).and_then(|check| check.fingerprints);
        let [data_fingerprint, eval_fingerprint] =
            recorded.or(state).map_or([None, None], |both| both.map(Some));

        // The name of a checkpoint or a trial says little without that of the folder around it.
        let is_trial = folder.parent().is_some_and(|parent| parent.join(standings::FILE).is_file());
        Self {
            name: distinct_name(folder, all, if kind == Kind::Checkpoint || is_trial { 2 } else { 1 }),
            kind,
            made_worse: Verdict::read(folder).is_some_and(|verdict| verdict.change == Change::Worse),
            steps: if kind == Kind::Checkpoint { until } else { steps },
            history,
            evaluation,
            settings: or_note(settings::entries(folder).map(Some), &mut faults).unwrap_or_default(),
            data_fingerprint,
            eval_fingerprint,
            faults,
        }
    }

    pub fn task(&self) -> &str {
        self.settings.get("train.task").and_then(Value::as_str).unwrap_or("an unknown task")
    }

    pub fn score(&self, metric: &str) -> Option<f64> {
        self.evaluation.get(metric)?.as_f64()
    }
}
