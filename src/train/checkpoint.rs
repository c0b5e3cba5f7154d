//! Checkpoints: a loadable adapter, plus all that resuming needs.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::optimizer::Optimizer;
use super::trainer::Progress;
use super::{Job, Replica, bundle};
use crate::adapter;
use crate::config::{Layers, Recipe};
use crate::error::{Error, Result};
use crate::files::{self, damaged, read_json};
use crate::model::Model;

/// Raise it with any change to these files or to their meaning, and keep reading the older ones.
const FORMAT_VERSION: u64 = 1;
pub const PREFIX: &str = "checkpoint-";
const STATE_FILE: &str = "state.json";
const OPTIMIZER_FILE: &str = "optimizer.safetensors";

/// Keys that a resumed run may change. The model, the data and the total batch are checked by what
/// they come to, not by how they are written.
const FREE_KEYS: &[&str] = &[
    "data.",
    "lora.init_from",
    "lora.target_modules",
    "model.device_map",
    "model.kernels",
    "model.max_memory",
    "model.name_or_path",
    "model.revision",
    "train.activation_offloading",
    "train.data_parallel",
    "train.early_stopping_",
    "train.eval_",
    "train.gradient_accumulation_steps",
    "train.gradient_checkpointing",
    "train.logging_steps",
    "train.max_steps",
    "train.num_train_epochs",
    "train.output_dir",
    "train.overwrite_output_dir",
    "train.per_device_",
    "train.save_",
];

#[derive(Serialize, Deserialize)]
struct State {
    format_version: u64,
    #[serde(flatten)]
    progress: Progress,
    total_steps: usize,
    data_fingerprint: String,
    base_fingerprint: String,
    /// XXH3 of the files that resuming reads.
    checksums: BTreeMap<String, String>,
}

fn hex(hash: u64) -> String {
    format!("{hash:016x}")
}

fn checksums(folder: &Path) -> Result<BTreeMap<String, String>> {
    let checksum = |path: &Path| -> std::io::Result<u64> {
        let (mut file, mut hash, mut buffer) =
            (fs::File::open(path)?, xxhash_rust::xxh3::Xxh3::new(), vec![0; 1 << 20]);
        loop {
            match file.read(&mut buffer)? {
                0 => return Ok(hash.digest()),
                count => hash.update(&buffer[..count]),
            }
        }
    };
    let entry = |name: &str| {
        let path = folder.join(name);
        Ok((name.to_owned(), hex(checksum(&path).map_err(|cause| Error::unreadable(&path, cause))?)))
    };
    let start = folder.join(adapter::START_FILE).exists().then_some(adapter::START_FILE);
    [adapter::WEIGHTS_FILE, OPTIMIZER_FILE].into_iter().chain(start).map(entry).collect()
}

pub fn folder_of(run: &Path, step: usize) -> PathBuf {
    run.join(format!("{PREFIX}{step}"))
}

/// The checkpoints in a run's folder, oldest first.
pub fn list(run: &Path) -> Vec<(usize, PathBuf)> {
    let step = |path: &Path| path.file_name()?.to_str()?.strip_prefix(PREFIX)?.parse().ok();
    let paths = fs::read_dir(run).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut found: Vec<_> = paths.filter_map(|path| Some((step(&path)?, path))).collect();
    found.sort();
    found
}

/// Old checkpoints go only after the new one is whole.
pub fn save(replica: &Replica, optimizer: &mut Optimizer, progress: &Progress) -> Result<PathBuf> {
    let Replica { job, model, adapter, .. } = replica;
    let settings = &job.recipe.train;
    let folder = folder_of(&settings.output_dir, progress.step);
    // Only a damaged checkpoint, which resuming passed over, can be in the way.
    files::remove(&folder)?;
    files::write_folder(&folder, |folder| {
        bundle::write(job, adapter, folder)?;
        optimizer.save(&folder.join(OPTIMIZER_FILE))?;
        let state = State {
            format_version: FORMAT_VERSION,
            progress: progress.clone(),
            total_steps: job.schedule().steps,
            data_fingerprint: hex(job.train.fingerprint),
            base_fingerprint: hex(model.fingerprint),
            checksums: checksums(folder)?,
        };
        files::write_json(&folder.join(STATE_FILE), &state)
    })?;
    let newest_first =
        list(&settings.output_dir).into_iter().rev().filter(|(step, _)| *step <= progress.step);
    newest_first
        .skip(settings.save_total_limit.unwrap_or(usize::MAX))
        .filter(|(step, _)| {
            !settings.load_best_model_at_end || progress.best.as_ref().is_none_or(|best| best.step != *step)
        })
        .try_for_each(|(_, old)| files::remove(&old))?;
    Ok(folder)
}

pub struct Checkpoint {
    pub folder: PathBuf,
    state: State,
    recipe: Recipe,
}

impl Checkpoint {
    /// The newest checkpoint that is whole.
    pub fn latest(run: &Path) -> Result<Option<Self>> {
        let all = list(run);
        for (_, folder) in all.iter().rev() {
            let state = read_json::<serde_json::Value>(&folder.join(STATE_FILE));
            let version = state.as_ref().ok().and_then(|state| state["format_version"].as_u64());
            if let Some(version) = version.filter(|version| *version > FORMAT_VERSION) {
                let cause = format!(
                    "{} has the format {version}; this version reads up to {FORMAT_VERSION}",
                    folder.display()
                );
                return Err(Error::input(cause, "resume it with a newer `peft`"));
            }
            match Self::read(folder) {
                Ok(checkpoint) => return Ok(Some(checkpoint)),
                Err(error) => tracing::warn!("passing over a damaged checkpoint: {}", error.cause()),
            }
        }
        match all.is_empty() {
            true => Ok(None),
            false => Err(Error::input(
                format!("no checkpoint in {} is whole", run.display()),
                "start afresh with --overwrite",
            )),
        }
    }

    fn read(folder: &Path) -> Result<Self> {
        let state: State = read_json(&folder.join(STATE_FILE))?;
        if checksums(folder)? != state.checksums {
            return Err(damaged(folder, "its files do not match their checksums"));
        }
        adapter::Settings::read(folder)?;
        let mut layers = Layers::default();
        layers.file(&folder.join(bundle::RECIPE_FILE), "")?;
        Ok(Self { folder: folder.to_owned(), state, recipe: layers.resolve()? })
    }

    fn refusal(&self, differences: &[String]) -> Error {
        let cause = format!(
            "cannot resume {}, because these have changed:\n  {}",
            self.folder.display(),
            differences.join("\n  ")
        );
        Error::input(
            cause,
            "undo the changes, or start a new run from it with `lora.init_from` and another `train.output_dir`",
        )
    }

    /// Checks all that can be checked before the weights load.
    pub fn check(&self, job: &Job, same_targets: bool) -> Result<()> {
        let (before, now) = (self.recipe.entries(), job.recipe.entries());
        let fixed = now.iter().filter(|(key, _)| !FREE_KEYS.iter().any(|free| key.starts_with(free)));
        let changed = fixed.filter(|(key, value)| before[*key] != **value);
        let mut differences: Vec<_> =
            changed.map(|(key, value)| format!("`{key}`, from {} to {value}", before[key])).collect();
        let batches = [&self.recipe, &job.recipe].map(|recipe| recipe.train.rows_a_step());
        let others = [
            (batches[0] != batches[1], format!("the rows a step, from {} to {}", batches[0], batches[1])),
            (!same_targets, "the modules that `lora.target_modules` selects".to_owned()),
            (
                self.state.data_fingerprint != hex(job.train.fingerprint),
                "the training rows' tokens".to_owned(),
            ),
        ];
        differences.extend(others.into_iter().filter(|(differs, _)| *differs).map(|(_, what)| what));
        if !differences.is_empty() {
            return Err(self.refusal(&differences));
        }
        let (done, steps) = (self.state.progress.step, job.schedule().steps);
        if done > steps {
            let cause = format!("{} is past the last step of this run, {steps}", self.folder.display());
            return Err(Error::input(cause, "raise `train.max_steps` or `train.num_train_epochs`"));
        }
        if steps != self.state.total_steps {
            let (before, rate) = (self.state.total_steps, job.schedule().learning_rate(done));
            tracing::warn!(
                "the run now has {steps} steps, not {before}; the learning rate goes on from {rate:.2e}"
            );
        }
        Ok(())
    }

    pub fn restore(&self, model: &Model, optimizer: &mut Optimizer) -> Result<Progress> {
        if self.state.base_fingerprint != hex(model.fingerprint) {
            return Err(self.refusal(&["the base model's weights or config.json".to_owned()]));
        }
        optimizer.load(&self.folder.join(OPTIMIZER_FILE))?;
        Ok(self.state.progress.clone())
    }
}
