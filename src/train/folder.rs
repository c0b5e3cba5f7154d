//! A run's `output_dir`: who may write there, and its metrics.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::events::{Event, Listener};
use super::{Existing, bundle, checkpoint};
use crate::adapter;
use crate::config::{Layers, Recipe};
use crate::data::tokenizer;
use crate::error::{Error, Result};
use crate::files::{self, PARTIAL_FOLDER, hub};

const METRICS_FILE: &str = "metrics.jsonl";
pub const SUMMARY_FILE: &str = "summary.json";

/// The files and folders of `run` that a run would write, apart from its metrics.
fn outputs(run: &Path) -> Vec<PathBuf> {
    let names = [SUMMARY_FILE].into_iter().chain(bundle::FILES).chain(tokenizer::FILES);
    let checkpoints = checkpoint::list(run).into_iter().map(|(_, path)| path);
    names.map(|name| run.join(name)).filter(|path| path.exists()).chain(checkpoints).collect()
}

/// Whether a run began here. Other programs write files of these names too, but not a recipe with every key.
fn has_begun(run: &Path) -> bool {
    let mut layers = Layers::default();
    let is_resolved = |layers: &Layers| {
        let is_set = |key: &str| layers.keys().any(|set| set == key);
        Recipe::default().entries().iter().all(|(key, default)| default.is_null() || is_set(key))
    };
    run.join(METRICS_FILE).exists()
        && layers.file(&run.join(bundle::RECIPE_FILE), "").is_ok()
        && is_resolved(&layers)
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
    let (has_adapter, has_checkpoint) =
        (run.join(adapter::CONFIG_FILE).exists(), !checkpoint::list(run).is_empty());
    let holds_run = has_adapter || has_checkpoint || has_begun(run);
    // A run that ends before it writes its recipe leaves empty metrics.
    let metrics =
        Some(run.join(METRICS_FILE)).filter(|path| path.metadata().is_ok_and(|file| file.len() > 0));
    if let Some(foreign) = outputs(run).into_iter().chain(metrics).next().filter(|_| !holds_run) {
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
        Existing::Resume if has_adapter && !has_checkpoint => refuse(
            "which holds a finished run with no checkpoint to resume".to_owned(),
            "replace it with --overwrite, or start from it with `lora.init_from` and another folder",
        ),
        _ => Ok(()),
    }
}

/// The open `metrics.jsonl`. Its lock keeps a second run out of the folder.
pub struct Metrics {
    path: PathBuf,
    file: File,
}

impl Metrics {
    pub fn claim(run: &Path) -> Result<Self> {
        files::create_folder(run)?;
        let path = run.join(METRICS_FILE);
        let file = File::options().create(true).read(true).append(true).open(&path);
        let file = file.map_err(|cause| Error::unwritable(&path, cause))?;
        // Some network file systems have no locks; they go unguarded.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            let cause = format!("another run is training in {}", run.display());
            return Err(Error::input(cause, "wait for it, or choose another `train.output_dir`"));
        }
        Ok(Self { path, file })
    }

    /// Takes the folder back to how it was after `step`; for step 0, that is empty. Other files stay.
    pub fn rewind(&mut self, run: &Path, step: usize) -> Result<()> {
        let paths = fs::read_dir(run).into_iter().flatten().flatten();
        let partial = paths.filter(|entry| entry.file_name().to_string_lossy().starts_with(PARTIAL_FOLDER));
        // A summary says that the run is finished. The adapter stays until there is a newer one.
        let stale = if step == 0 { outputs(run) } else { vec![run.join(SUMMARY_FILE)] };
        partial.map(|entry| entry.path()).chain(stale).try_for_each(|path| files::remove(&path))?;

        let mut bytes = Vec::new();
        std::io::Read::read_to_end(&mut self.file, &mut bytes)
            .map_err(|cause| Error::unreadable(&self.path, cause))?;
        let is_kept = |line: &&[u8]| {
            let logged = serde_json::from_slice::<Value>(line).ok().and_then(|line| line["step"].as_u64());
            line.ends_with(b"\n") && logged.is_some_and(|logged| logged <= step as u64)
        };
        let kept: usize =
            bytes.split_inclusive(|byte| *byte == b'\n').take_while(is_kept).map(<[u8]>::len).sum();
        self.file.set_len(kept as u64).map_err(|cause| Error::unwritable(&self.path, cause))
    }
}

impl Listener for Metrics {
    fn hear(&mut self, event: Event) -> Result<()> {
        let line = match event {
            Event::Logged(report) => json!(report),
            Event::Evaluated { step, evaluation } => joined(json!({ "step": step }), json!(evaluation)),
            _ => return Ok(()),
        };
        self.file
            .write_all(format!("{line}\n").as_bytes())
            .map_err(|cause| Error::unwritable(&self.path, cause))
    }
}

/// The fields of two JSON objects in one.
pub fn joined(first: Value, second: Value) -> Value {
    Value::Object(
        [first, second].into_iter().filter_map(|part| part.as_object().cloned()).flatten().collect(),
    )
}
