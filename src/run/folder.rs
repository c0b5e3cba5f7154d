//! A run's `output_dir`: who may write there, and what is written in which order.

use std::fs::{self, File, TryLockError};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::metrics::{Evaluation, StepReport, joined};
use super::names::{METRICS_FILE, RECIPE_FILE, SUMMARY_FILE};
use super::progress::Progress;
use super::provenance::Provenance;
use super::report_inputs::{self, DataCheck};
use super::{checkpoint, save};
use crate::adapter::{self, Adapter};
use crate::config::{Layers, Recipe};
use crate::data::tokenizer;
use crate::error::{Error, Result};
use crate::files::{self, PARTIAL_FOLDER};
use crate::hub;

/// What to do with a run that `output_dir` holds already.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Existing {
    Refuse,
    Resume,
    Overwrite,
}

impl Existing {
    /// `train.overwrite_output_dir` counts where no flag says otherwise.
    pub fn under(self, recipe: &Recipe) -> Self {
        if self == Self::Refuse && recipe.train.overwrite_output_dir { Self::Overwrite } else { self }
    }
}

/// Every release writes these into a run's recipe, and no person writes them all. Never add to them: the
/// folders of earlier releases must still be recognised.
const TELLTALE_KEYS: [&str; 8] = [
    "model.double_quant",
    "model.kernels",
    "model.revision",
    "data.overlong",
    "train.adam_epsilon",
    "train.group_by_length",
    "train.overwrite_output_dir",
    "train.per_device_eval_batch_size",
];

/// The files that a run writes, apart from its metrics. The first two say that it is finished, and whole.
fn files_of(run: &Path) -> impl Iterator<Item = PathBuf> {
    let names =
        [SUMMARY_FILE].into_iter().chain(save::FILES).chain(tokenizer::FILES).chain(report_inputs::FILES);
    names.map(|name| run.join(name))
}

/// The files and folders of `run` that a run would write, apart from its metrics.
fn outputs(run: &Path) -> Vec<PathBuf> {
    let checkpoints = checkpoint::list(run).into_iter().map(|(_, path)| path);
    files_of(run).filter(|path| path.exists()).chain(checkpoints).collect()
}

/// Whether a run began here. Other programs write files of these names too, but not such a recipe.
fn has_begun(run: &Path) -> bool {
    let mut layers = Layers::default();
    run.join(METRICS_FILE).exists()
        && layers.file(&run.join(RECIPE_FILE), "").is_ok()
        && TELLTALE_KEYS.iter().all(|key| layers.keys().any(|set| set == *key))
}

pub fn is_finished(run: &Path) -> bool {
    [SUMMARY_FILE, adapter::CONFIG_FILE, adapter::WEIGHTS_FILE].iter().all(|name| run.join(name).exists())
}

fn in_use(run: &Path) -> Error {
    let cause = format!("another run is training in {}", run.display());
    Error::input(cause, "wait for it, or choose another `train.output_dir`")
}

/// Says early, and without writing, what [`Folder::claim`] would say after the data is read.
pub fn check_unclaimed(run: &Path) -> Result<()> {
    match File::open(run.join(METRICS_FILE)).map(|file| file.try_lock_shared()) {
        Ok(Err(TryLockError::WouldBlock)) => Err(in_use(run)),
        _ => Ok(()),
    }
}

/// Refuses a folder in which training would destroy something unasked.
pub fn check(recipe: &Recipe, existing: Existing) -> Result<()> {
    let run = &recipe.train.output_dir;
    let refuse = |cause: String, hint: &str| {
        Err(recipe.error("train.output_dir", format!("is {}, {cause}", run.display()), hint))
    };
    let elsewhere = "choose a new or empty folder";
    match files::obstacle(run) {
        Some(file) if file == run => return refuse("which is a file".to_owned(), elsewhere),
        Some(file) => return refuse(format!("which is inside the file {}", file.display()), elsewhere),
        None => {}
    }
    if run.join(hub::CONFIG).exists() {
        return refuse("which holds a model".to_owned(), elsewhere);
    }
    let has_adapter = run.join(adapter::CONFIG_FILE).exists();
    let has_checkpoint = !checkpoint::list(run).is_empty();
    let holds_run = has_adapter || has_checkpoint || has_begun(run);
    // A run that ends before it writes its recipe leaves empty metrics.
    let metrics =
        Some(run.join(METRICS_FILE)).filter(|path| path.metadata().is_ok_and(|file| file.len() > 0));
    if !holds_run && let Some(foreign) = outputs(run).into_iter().chain(metrics).next() {
        return refuse(format!("where a run would replace {}", foreign.display()), elsewhere);
    }
    let start = recipe.lora.init_from.as_ref().and_then(|start| start.canonicalize().ok());
    let holds_start = start.zip(run.canonicalize().ok()).is_some_and(|(start, run)| {
        start == run || checkpoint::list(&run).iter().any(|(_, checkpoint)| *checkpoint == start)
    });
    match existing {
        _ if holds_start => refuse("which holds the adapter of `lora.init_from`".to_owned(), elsewhere),
        Existing::Refuse if holds_run => refuse(
            "which holds a run already".to_owned(),
            "carry it on with --resume, replace it with --overwrite, or choose another folder",
        ),
        Existing::Resume if has_adapter && !has_checkpoint && !has_begun(run) => refuse(
            "which holds an adapter with no checkpoint to resume".to_owned(),
            "replace it with --overwrite, or start from it with `lora.init_from` and another folder",
        ),
        _ => Ok(()),
    }
}

/// A run's folder, which a lock on its `metrics.jsonl` keeps other runs out of.
pub struct Folder {
    run: PathBuf,
    metrics: File,
    is_new: bool,
}

impl Folder {
    pub fn claim(recipe: &Recipe, existing: Existing) -> Result<Self> {
        let run = &recipe.train.output_dir;
        let path = run.join(METRICS_FILE);
        let is_new = !run.exists();
        files::create_folder(run)?;
        let metrics = File::options().create(true).read(true).append(true).open(&path);
        let metrics = metrics.map_err(|cause| Error::unwritable(&path, cause))?;
        match metrics.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(in_use(run)),
            Err(TryLockError::Error(cause)) => {
                tracing::warn!(
                    "cannot lock {}, so a second run there would go unnoticed: {cause}",
                    run.display()
                );
            }
        }
        // Another run may have come and gone while the data was read.
        check(recipe, existing)?;
        Ok(Self { run: run.clone(), metrics, is_new })
    }

    /// Removes what a killed run was in the middle of.
    pub fn remove_partial_files(&self) -> Result<()> {
        let entries = fs::read_dir(&self.run).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PARTIAL_FOLDER));
        let partial_files = files_of(&self.run).map(|path| files::partial_file(&path));
        folders.map(|entry| entry.path()).chain(partial_files).try_for_each(|path| files::remove(&path))
    }

    /// Takes the folder back to how it was at `progress`; at step 0, that is empty. Other files stay.
    pub fn begin(&self, provenance: Provenance, progress: &Progress) -> Result<()> {
        report_inputs::remove_results(&self.run)?;
        if progress.step == 0 {
            self.clear(provenance.recipe)?;
        }
        // A summary says that the run is finished. The adapter stays until there is a newer one.
        files::remove(&self.run.join(SUMMARY_FILE))?;
        // Any later checkpoint is damaged, or resuming would have taken it.
        for (_, damaged) in checkpoint::list(&self.run).iter().filter(|(step, _)| *step > progress.step) {
            let aside = damaged.with_extension("damaged");
            files::rename_folder(damaged, &aside)?;
            tracing::warn!("{} is now {}, which you may delete", damaged.display(), aside.display());
        }
        self.rewind_metrics(progress)?;
        save::write_recipe(provenance.recipe, &self.run)?;
        let check = DataCheck { train: provenance.train.check(), eval_rows: provenance.eval.examples.len() };
        report_inputs::write(&self.run, &check)
    }

    /// A recipe stays throughout, so that the folder is still known for a run's if this is cut short.
    fn clear(&self, recipe: &Recipe) -> Result<()> {
        if !has_begun(&self.run) {
            save::write_recipe(recipe, &self.run)?;
        }
        let mut stale = files_of(&self.run).filter(|path| !path.ends_with(RECIPE_FILE));
        stale.try_for_each(|path| files::remove(&path))?;
        checkpoint::list(&self.run).iter().try_for_each(|(_, checkpoint)| files::discard(checkpoint))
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
        let written = (&self.metrics).write_all(format!("{line}\n").as_bytes());
        written.map_err(|cause| self.unwritable_metrics(cause))
    }

    pub fn sync_metrics(&self) -> Result<()> {
        self.metrics.sync_all().map_err(|cause| self.unwritable_metrics(cause))
    }

    fn unwritable_metrics(&self, cause: std::io::Error) -> Error {
        Error::unwritable(&self.run.join(METRICS_FILE), cause)
    }

    /// The summary comes last. A resumed run's adapter has the config of the one that it replaces, so the
    /// folder holds one or the other at any moment.
    pub fn finish(&self, provenance: Provenance, adapter: &Adapter, summary: &Value) -> Result<()> {
        self.sync_metrics()?;
        save::write_bundle(provenance, adapter, &self.run)?;
        files::write_json(&self.run.join(SUMMARY_FILE), summary)
    }
}

impl Drop for Folder {
    /// A run that never began leaves no folder.
    fn drop(&mut self) {
        if self.is_new && outputs(&self.run).is_empty() {
            fs::remove_file(self.run.join(METRICS_FILE)).and_then(|()| fs::remove_dir(&self.run)).ok();
        }
        // Closing is not enough while a child process is being started, which shares the file.
        self.metrics.unlock().ok();
    }
}
