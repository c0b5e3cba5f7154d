//! Checkpoints: a loadable adapter, plus all that resuming needs.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::names::RECIPE_FILE;
use super::progress::Progress;
use crate::adapter;
use crate::config::Train;
use crate::error::{Error, Result};
use crate::files::{self, damaged, read_json};

/// Raise it with any change to these files or to their meaning, and keep reading the older ones. Every format
/// keeps the version in [`STATE_FILE`] and that file's checksum in [`CHECKSUMS_FILE`], so that any release can
/// tell a later format from damage.
pub const FORMAT_VERSION: u64 = 1;
const PREFIX: &str = "checkpoint-";
const STATE_FILE: &str = "state.json";
const CHECKSUMS_FILE: &str = "checksums.json";
pub const OPTIMIZER_FILE: &str = "optimizer.safetensors";
/// What resuming reads. Only some adapters have the last.
const CHECKED_FILES: [&str; 6] = [
    STATE_FILE,
    OPTIMIZER_FILE,
    RECIPE_FILE,
    adapter::CONFIG_FILE,
    adapter::WEIGHTS_FILE,
    adapter::INIT_FILE,
];

/// The contents of [`STATE_FILE`].
#[derive(Serialize, Deserialize)]
pub struct State {
    pub format_version: u64,
    #[serde(flatten)]
    pub progress: Progress,
    pub total_steps: usize,
    pub rows: usize,
    pub data_fingerprint: String,
    pub eval_fingerprint: String,
    pub base_fingerprint: String,
    pub table_fingerprint: String,
    /// The fingerprint of the adapter of `lora.init_from`.
    pub start_fingerprint: Option<String>,
}

pub fn hex(hash: u64) -> String {
    format!("{hash:016x}")
}

/// The XXH3 of a file, if it is there.
fn checksum(path: &Path) -> Result<Option<String>> {
    if !path.exists() {
        return Ok(None);
    }
    let hash = fs::File::open(path).and_then(files::checksum);
    Ok(Some(hex(hash.map_err(|cause| Error::unreadable(path, cause))?)))
}

fn write_checksums(folder: &Path) -> Result<()> {
    let mut checksums = BTreeMap::new();
    for name in CHECKED_FILES {
        checksums.extend(checksum(&folder.join(name))?.map(|checksum| (name, checksum)));
    }
    files::write_json(&folder.join(CHECKSUMS_FILE), &checksums)
}

fn verify_files(folder: &Path, names: &[&str]) -> Result<()> {
    let checksums: BTreeMap<String, String> = read_json(&folder.join(CHECKSUMS_FILE))?;
    for (name, path) in names.iter().map(|name| (*name, folder.join(name))) {
        match (checksum(&path)?, checksums.get(name)) {
            (None, None) if name == adapter::INIT_FILE => {}
            (None, _) => return Err(damaged(&path, "it is missing")),
            (found, stored) if found.as_ref() == stored => {}
            _ => return Err(damaged(&path, "it does not match its checksum")),
        }
    }
    Ok(())
}

/// Fails unless all that resuming reads is as it was written.
pub fn verify(folder: &Path) -> Result<()> {
    verify_files(folder, &CHECKED_FILES)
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

/// Writes a checkpoint into `run`, whole or not at all. `write_weights` writes the adapter's bundle and
/// [`OPTIMIZER_FILE`] into the folder that it is given.
pub fn save(run: &Path, state: &State, write_weights: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = folder_of(run, state.progress.step);
    files::write_folder(&folder, |folder| {
        write_weights(folder)?;
        files::write_json(&folder.join(STATE_FILE), state)?;
        write_checksums(folder)
    })
    .map_err(|error| {
        let hint =
            "free some space or fix the permissions, then add --resume; earlier checkpoints are intact";
        let error = error.at(format!("{} is not saved", folder.display()));
        if error.is_bad_input() || error.is_out_of_memory() { error } else { error.with_hint(hint) }
    })?;
    Ok(folder)
}

/// Removes the checkpoints beyond `save_total_limit`, except the best.
pub fn prune(settings: &Train, progress: &Progress) -> Result<()> {
    let best = progress.best.as_ref().filter(|_| settings.load_best_model_at_end).map(|best| best.step);
    let surplus =
        list(&settings.output_dir).into_iter().rev().skip(settings.save_total_limit.unwrap_or(usize::MAX));
    surplus.filter(|(step, _)| Some(*step) != best).try_for_each(|(_, old)| files::discard(&old))
}

pub struct Checkpoint {
    pub folder: PathBuf,
    pub state: State,
}

impl Checkpoint {
    /// The newest checkpoint that is whole.
    pub fn latest(run: &Path) -> Result<Option<Self>> {
        let all = list(run);
        for (_, folder) in all.iter().rev() {
            refuse_later_format(folder)?;
            match verify(folder) {
                Ok(()) => {
                    return Ok(Some(Self {
                        folder: folder.clone(),
                        state: read_json(&folder.join(STATE_FILE))?,
                    }));
                }
                Err(error) => tracing::warn!("passing over a damaged checkpoint: {}", error.cause()),
            }
        }
        if all.is_empty() {
            return Ok(None);
        }
        let cause = format!("no checkpoint in {} is whole", run.display());
        Err(Error::input(cause, "start afresh with --overwrite"))
    }
}

fn refuse_later_format(folder: &Path) -> Result<()> {
    let state = verify_files(folder, &[STATE_FILE])
        .and_then(|()| read_json::<serde_json::Value>(&folder.join(STATE_FILE)));
    let version = state.ok().and_then(|state| state["format_version"].as_u64());
    if let Some(version) = version
        && version > FORMAT_VERSION
    {
        let cause = format!(
            "{} has the format {version}; this version reads up to {FORMAT_VERSION}",
            folder.display()
        );
        return Err(Error::input(cause, "resume it with a newer `peft`"));
    }
    Ok(())
}
