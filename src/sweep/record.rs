//! How far a trial has come, as its own folder tells. Only the holder of its claim writes there.

use std::fs;
use std::path::Path;

use serde_json::Value;

use super::halving::{Entrant, State};
use super::trial::Trial;
use crate::error::{Error, Result};
use crate::files::{self, Owned, read_json};
use crate::run::milestone::Milestone;
use crate::run::{METRICS_FILE, Merit};

/// The format version in the sweep's manifest covers this file too.
pub const RUNGS_FILE: &str = "rungs.json";
/// While this file is there, the trial is not tried again.
pub const ERROR_FILE: &str = "error.txt";

pub struct Record {
    pub rungs: Vec<Milestone>,
    pub end: Option<Milestone>,
    pub error: Option<String>,
}

impl Record {
    /// What is written last is read first, so that a trial's end is never seen without its rungs.
    pub fn read(run: &Path) -> Result<Self> {
        let end = Milestone::at_end(run)?;
        let mut error = None;
        if end.is_none()
            && let Ok(text) = fs::read(run.join(ERROR_FILE))
        {
            error = Some(String::from_utf8_lossy(&text).trim().to_owned());
        }
        let path = run.join(RUNGS_FILE);
        let mut rungs = Vec::new();
        if path.exists() {
            let hint = "delete the trial's folder; --resume trains it again";
            rungs = read_json(&path).map_err(|error| error.with_hint(hint))?;
        }
        Ok(Self { rungs, end, error })
    }

    pub fn add_rung(run: &Path, reached: Milestone) -> Result<()> {
        let mut rungs = Self::read(run)?.rungs;
        rungs.push(reached);
        Owned::open(run)?.write_file(RUNGS_FILE, files::json_text(&rungs)?)
    }

    pub fn add_error(run: &Path, error: &Error) -> Result<()> {
        Owned::open(run)?.write_file(ERROR_FILE, format!("{}\n", error.cause()))
    }

    pub fn entrant(&self, trial: &Trial, merit: &Merit) -> Entrant {
        let state = match (&self.end, &self.error) {
            (Some(end), _) => State::Done(merit.of(&end.metrics)),
            (_, Some(_)) => State::Failed,
            _ => State::Open,
        };
        let merits = self.rungs.iter().map(|rung| merit.of(&rung.metrics)).collect();
        Entrant { learning_rate: trial.recipe.train.learning_rate, merits, state }
    }

    /// The trial's last evaluation. For a failed trial, it comes with the steps and the time that it logged after that.
    pub fn latest(&self, run: &Path) -> Milestone {
        let latest = self.end.as_ref().or(self.rungs.last()).cloned().unwrap_or_default();
        let log = self.error.as_ref().and_then(|_| fs::read_to_string(run.join(METRICS_FILE)).ok());
        let timed = |line: &str| {
            let line: Value = serde_json::from_str(line).ok()?;
            Some((line["step"].as_u64()? as usize, line["seconds"].as_f64()?))
        };
        match log.and_then(|log| log.lines().rev().find_map(timed)) {
            Some((steps, seconds)) if steps > latest.steps => Milestone { steps, seconds, ..latest },
            _ => latest,
        }
    }
}
