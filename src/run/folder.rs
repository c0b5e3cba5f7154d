//! A run's folder while it trains: its lock, and what is written in which order.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::checkpoint;
use super::guard::{self, Existing, holds_run};
use super::metrics::{Evaluation, StepReport, joined};
use super::names::{
    HTML_FILE, METRICS_FILE, RECIPE_FILE, SAMPLE_ANSWERS_FILE, SCORES_FILE, SUMMARY_FILE, TRACKERS_FILE,
    run_files,
};
use super::progress::Progress;
use super::provenance::Provenance;
use super::report_inputs::{self, DataCheck};
use super::space::Space;
use super::{recipe, save, unrecorded};
use crate::adapter::{self, Adapter};
use crate::config::Recipe;
use crate::error::{Error, Result};
use crate::files::in_use::{self, Claim};
use crate::files::owned::checksum_of;
use crate::files::{self, Owned};

pub fn is_finished(run: &Path) -> bool {
    [SUMMARY_FILE, adapter::CONFIG_FILE, adapter::WEIGHTS_FILE].iter().all(|name| run.join(name).exists())
}

/// Removes a run, and its folder unless that holds something else too. Its files must have a record.
pub fn discard(run: &Path) -> Result<()> {
    files::remove_abandoned(run, true);
    let mut owned = Owned::open(run)?;
    owned.remove(&[SUMMARY_FILE])?;
    checkpoint::discard_all(run)?;
    let mut names = run_files();
    if holds_run(run) {
        // The metrics grow with every step, so they have no checksum until now.
        owned.adopt(&[METRICS_FILE])?;
        names.insert(0, METRICS_FILE);
    }
    if owned.owns(TRACKERS_FILE) {
        names.insert(0, TRACKERS_FILE);
    }
    owned.discard(&names)
}

/// A run's folder, which a claim on its `metrics.jsonl` keeps other runs out of.
pub struct Folder {
    run: PathBuf,
    metrics: File,
    is_new: bool,
    /// It is dropped after `metrics`: on Windows, a removed file may stay in its folder until it is closed.
    emptied: Option<EmptiedFolder>,
}

/// A folder that is removed when this is dropped, unless it holds something.
struct EmptiedFolder(PathBuf);

impl Drop for EmptiedFolder {
    fn drop(&mut self) {
        fs::remove_dir(&self.0).ok();
    }
}

impl Folder {
    pub fn claim(recipe: &Recipe, existing: Existing) -> Result<Self> {
        let run = &recipe.train.output_dir;
        let path = run.join(METRICS_FILE);
        let is_new = !run.exists();
        files::create_folder(run)?;
        let metrics = match in_use::claim(&path).map_err(|cause| Error::unwritable(&path, cause))? {
            Claim::Granted(metrics) => metrics,
            Claim::Refused => return Err(guard::in_use(run)),
            Claim::Unguarded(metrics, cause) => {
                tracing::warn!(
                    "cannot lock {}, so a second run there would go unnoticed: {cause}",
                    run.display()
                );
                metrics
            }
        };
        // Another run may have come and gone while the data was read.
        guard::check(recipe, existing)?;
        Ok(Self { run: run.clone(), metrics, is_new, emptied: None })
    }

    /// Removes what a killed run was in the middle of.
    pub fn remove_partial_files(&self) {
        files::remove_abandoned(&self.run, true);
    }

    /// Whether beginning at step 0 would remove an earlier run.
    pub fn holds_run(&self) -> bool {
        holds_run(&self.run)
    }

    /// Fails unless the disk has room for the adapter, and for a checkpoint if the run saves any.
    pub fn check_space(&self, provenance: Provenance, adapter: &Adapter, progress: &Progress) -> Result<()> {
        let replaced: &[&Path] = if progress.step == 0 { &[&self.run] } else { &[] };
        Space::needed(provenance, adapter)?.check(&self.run, replaced)
    }

    /// Takes the folder back to how it was at `progress`; at step 0, that is empty. The user's files stay.
    pub fn begin(&self, provenance: Provenance, progress: &Progress) -> Result<()> {
        unrecorded::adopt(&[&self.run], unrecorded::written_by(provenance)?)?;

        let mut owned = Owned::open(&self.run)?;
        // These would be untrue after further training. The adapter stays until there is a newer one.
        owned.remove(&[SUMMARY_FILE, HTML_FILE, SAMPLE_ANSWERS_FILE, SCORES_FILE])?;
        if progress.step == 0 {
            // The recipe stays, so that the folder is still known for a run's if this is cut short.
            let mut stale = run_files();
            stale.retain(|name| *name != RECIPE_FILE);
            owned.remove(&stale)?;
            checkpoint::discard_all(&self.run)?;
        }
        // Any later checkpoint is damaged, or resuming would have taken it.
        checkpoint::set_aside_after(&self.run, progress.step)?;
        self.rewind_metrics(progress)?;
        owned.write_file(RECIPE_FILE, recipe::stored_text(provenance.recipe)?)?;
        let check = DataCheck {
            train: provenance.train.check(),
            eval_rows: provenance.eval.examples.len(),
            fingerprints: Some(
                [provenance.train, provenance.eval].map(|rows| checkpoint::hex(rows.fingerprint)),
            ),
        };
        report_inputs::write(&self.run, &check)
    }

    /// Cuts `metrics.jsonl` after the last whole line that `progress` covers.
    fn rewind_metrics(&self, progress: &Progress) -> Result<()> {
        let unreadable = |cause| Error::unreadable(&self.run.join(METRICS_FILE), cause);
        let len = self.metrics.metadata().map_err(unreadable)?.len();
        let mut bytes = Vec::new();
        (&self.metrics).take(len).read_to_end(&mut bytes).map_err(unreadable)?;

        let done = progress.step as u64;
        let is_covered = |line: Value| {
            let Some(step) = line["step"].as_u64() else { return false };
            // The last step's evaluation goes if it is to be made again.
            let is_void = line.get("eval_loss").is_some() && progress.evaluation.is_none();
            step < done || (step == done && !is_void)
        };
        let is_kept =
            |line: &&[u8]| line.ends_with(b"\n") && serde_json::from_slice(line).is_ok_and(is_covered);
        let kept: usize =
            bytes.split_inclusive(|byte| *byte == b'\n').take_while(is_kept).map(<[u8]>::len).sum();
        if kept == bytes.len() {
            return Ok(());
        }
        self.metrics.set_len(kept as u64).map_err(|cause| self.unwritable_metrics(cause))
    }

    pub fn log_step(&self, report: &StepReport) -> Result<()> {
        self.append_metrics(&json!(report))
    }

    pub fn log_evaluation(&self, step: usize, evaluation: &Evaluation) -> Result<()> {
        self.append_metrics(&joined(json!({ "step": step }), json!(evaluation)))
    }

    fn append_metrics(&self, line: &Value) -> Result<()> {
        let unwritable = |cause| self.unwritable_metrics(cause);
        let mut metrics = &self.metrics;
        metrics.seek(SeekFrom::End(0)).map_err(unwritable)?;
        metrics.write_all(format!("{line}\n").as_bytes()).map_err(unwritable)
    }

    pub fn sync_metrics(&self) -> Result<()> {
        files::sync(&self.metrics).map_err(|cause| self.unwritable_metrics(cause))
    }

    fn unwritable_metrics(&self, cause: std::io::Error) -> Error {
        Error::unwritable(&self.run.join(METRICS_FILE), cause)
    }

    /// The summary comes last. A resumed run's adapter has the config of the one that it replaces, so the
    /// folder holds one or the other at any moment.
    pub fn finish(&self, provenance: Provenance, adapter: &Adapter, summary: &Value) -> Result<()> {
        self.sync_metrics()?;
        Owned::open(&self.run)?.write(&[adapter::CONFIG_FILE, SUMMARY_FILE], |staging| {
            save::write_bundle(provenance, adapter, staging)?;
            self.leave_out_present(staging)?;
            files::write_json(&staging.join(SUMMARY_FILE), summary)
        })
    }

    /// Where the folder has this very adapter already, its files stay as they are, with the user's edits.
    fn leave_out_present(&self, staging: &Path) -> Result<()> {
        let weights = |folder: &Path| checksum_of(&folder.join(adapter::WEIGHTS_FILE));
        if weights(staging) != weights(&self.run) {
            return Ok(());
        }
        for name in files::paths_in(staging)? {
            if self.run.join(&name).exists() {
                let path = staging.join(name);
                files::remove(&path)?;
                if let Some(inner) = path.parent().filter(|parent| *parent != staging) {
                    fs::remove_dir(inner).ok();
                }
            }
        }
        Ok(())
    }
}

impl Drop for Folder {
    /// A run that never began leaves no folder.
    fn drop(&mut self) {
        let is_unused = self.metrics.metadata().is_ok_and(|file| file.len() == 0);
        if self.is_new && is_unused && files::names_in(&self.run).is_ok_and(|names| names == [METRICS_FILE]) {
            fs::remove_file(self.run.join(METRICS_FILE)).ok();
            self.emptied = Some(EmptiedFolder(self.run.clone()));
        }
        in_use::release(&self.metrics);
    }
}
