//! Checkpoints: a loadable adapter, plus all that resuming needs.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use super::names::OPTIMIZER_FILE;
use super::names::{BASE_FILE, CHECKSUMS_FILE, RECIPE_FILE, STATE_FILE, checkpoint_files};
use super::progress::Progress;
use crate::adapter;
use crate::config::Train;
use crate::error::{Error, Result};
use crate::files::owned::{self, RECORD_FILE};
use crate::files::{self, Owned, damaged, read_json};

/// Raise it with any change to these files or to their meaning, and keep reading the older ones. Every format
/// keeps the version in [`STATE_FILE`] and that file's checksum in [`CHECKSUMS_FILE`], so that any release can
/// tell a later format from damage.
pub const FORMAT_VERSION: u64 = 2;
const PREFIX: &str = "checkpoint-";
/// What resuming reads. Only some have the last two.
const CHECKED_FILES: [&str; 7] = [
    STATE_FILE,
    OPTIMIZER_FILE,
    RECIPE_FILE,
    adapter::CONFIG_FILE,
    adapter::WEIGHTS_FILE,
    adapter::INIT_FILE,
    BASE_FILE,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub teacher_fingerprint: Option<String>,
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
            (None, None) if [adapter::INIT_FILE, BASE_FILE].contains(&name) => {}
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

pub fn verify_recipe(folder: &Path) -> Result<()> {
    verify_files(folder, &[RECIPE_FILE])
}

/// The state of the checkpoint in `folder`, or of the newest one of the run there, if it can be read.
pub fn state_of(folder: &Path) -> Option<State> {
    let newest = list(folder).pop().map_or(folder.to_owned(), |(_, newest)| newest);
    read_json(&newest.join(STATE_FILE)).ok()
}

pub fn folder_of(run: &Path, step: usize) -> PathBuf {
    run.join(format!("{PREFIX}{step}"))
}

/// All in `run` that has a checkpoint's name, oldest first.
fn named_like_checkpoints(run: &Path) -> Vec<(usize, PathBuf)> {
    let step = |path: &Path| path.file_name()?.to_str()?.strip_prefix(PREFIX)?.parse().ok();
    let paths = fs::read_dir(run).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut found: Vec<_> = paths.filter_map(|path| Some((step(&path)?, path))).collect();
    found.sort();
    found
}

/// Whether `peft` made the folder. Without a record, two of our three files tell, since one may be lost.
fn is_ours(folder: &Path) -> bool {
    let telling = [STATE_FILE, CHECKSUMS_FILE, OPTIMIZER_FILE];
    folder.join(RECORD_FILE).exists() || telling.iter().filter(|name| folder.join(name).exists()).count() >= 2
}

/// The checkpoints in a run's folder, oldest first. A folder that stays only for the user's files is none.
pub fn list(run: &Path) -> Vec<(usize, PathBuf)> {
    let mut found = named_like_checkpoints(run);
    found.retain(|(_, folder)| {
        is_ours(folder) && [STATE_FILE, CHECKSUMS_FILE].iter().any(|name| folder.join(name).exists())
    });
    found
}

/// Something with a checkpoint's name that another program wrote. A folder with only folders in it is not in the way.
pub(super) fn first_foreign(run: &Path) -> Option<PathBuf> {
    let has_files = |folder: &Path| match fs::read_dir(folder) {
        Ok(entries) => entries.flatten().any(|entry| !entry.path().is_dir()),
        Err(_) => folder.symlink_metadata().is_ok(),
    };
    let mut paths = named_like_checkpoints(run).into_iter().map(|(_, path)| path);
    paths.find(|path| !is_ours(path) && has_files(path))
}

fn discard(folder: &Path) -> Result<()> {
    // A link may lead into another run.
    if folder.is_symlink() {
        return owned::keep_aside(folder);
    }
    files::remove_abandoned(folder, true);
    Owned::open(folder)?.discard(&checkpoint_files())
}

pub(super) fn discard_all(run: &Path) -> Result<()> {
    for (_, folder) in named_like_checkpoints(run) {
        if is_ours(&folder) {
            discard(&folder)?;
        }
    }
    Ok(())
}

/// Renames the checkpoints after `step`, which are damaged, so that their names are free.
pub(super) fn set_aside_after(run: &Path, step: usize) -> Result<()> {
    for (_, folder) in list(run).iter().filter(|(later, _)| *later > step) {
        let aside = owned::move_aside(folder, |number| match number {
            1 => folder.with_extension("damaged"),
            _ => folder.with_extension(format!("damaged-{number}")),
        })?;
        tracing::warn!("{} is damaged, and is now {}", folder.display(), aside.display());
    }
    Ok(())
}

/// Writes a checkpoint into `run`, whole or not at all. `write_weights` writes the adapter's bundle and
/// [`OPTIMIZER_FILE`] into the folder that it is given.
pub fn save(run: &Path, state: &State, write_weights: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = folder_of(run, state.progress.step);
    let fill = |folder: &Path| {
        write_weights(folder)?;
        files::write_json(&folder.join(STATE_FILE), state)?;
        write_checksums(folder)
    };
    Owned::open(&folder)?.write(&[adapter::CONFIG_FILE, STATE_FILE, CHECKSUMS_FILE], fill).map_err(
        |error| {
            let hint =
                "free some space or fix the permissions, then add --resume; earlier checkpoints are intact";
            let error = error.at(format!("{} is not saved", folder.display()));
            if error.is_bad_input() || error.is_out_of_memory() { error } else { error.with_hint(hint) }
        },
    )?;
    Ok(folder)
}

/// Removes the checkpoints beyond `save_total_limit`, except the best.
pub fn prune(settings: &Train, progress: &Progress) -> Result<()> {
    let best = progress.best.as_ref().filter(|_| settings.load_best_model_at_end).map(|best| best.step);
    let surplus =
        list(&settings.output_dir).into_iter().rev().skip(settings.save_total_limit.unwrap_or(usize::MAX));
    surplus.filter(|(step, _)| Some(*step) != best).try_for_each(|(_, old)| discard(&old))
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
        let hint = if run.join(adapter::WEIGHTS_FILE).exists() {
            "train its adapter further with `lora.init_from` and another `train.output_dir`"
        } else {
            "start afresh with --overwrite"
        };
        Err(Error::input(cause, hint))
    }
}

fn refuse_later_format(folder: &Path) -> Result<()> {
    let state = verify_files(folder, &[STATE_FILE])
        .and_then(|()| read_json::<serde_json::Value>(&folder.join(STATE_FILE)));
    let checked = files::check_format(folder, &state.unwrap_or_default(), FORMAT_VERSION);
    checked.map_err(|error| error.with_hint("resume it with a newer `peft`"))
}
