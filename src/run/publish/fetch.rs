//! Downloads a published adapter or model, for `--from OWNER/NAME`.

use std::path::{Path, PathBuf};

use super::folder::shards;
use super::names;
use crate::adapter;
use crate::error::{Error, Result};
use crate::hub::{self, Snapshot, name_in_bare_id};

/// Runs are in this folder by default, so a path into it is a slip, and no id.
const RUNS_FOLDER: &str = "runs";

/// `owner/name`, unless `owner` is a folder here, or `name` is that of a GGUF file.
pub fn hub_id_of(from: &Path) -> Option<&str> {
    let given = from.to_str()?;
    let is_path = name_in_bare_id(given)?.ends_with(".gguf") || from.starts_with(RUNS_FOLDER);
    if is_path { None } else { Some(given) }
}

/// The folder that `from` means: itself, or a download in the Hub's cache.
pub fn local_folder(from: &Path) -> Result<PathBuf> {
    hub_id_of(from).map_or_else(|| Ok(from.to_owned()), fetch)
}

fn fetch(id: &str) -> Result<PathBuf> {
    let snapshot = Snapshot::newest(id)?;
    let has = |name: &str| snapshot.files.iter().any(|file| file == name);
    let is_adapter = has(adapter::CONFIG_FILE);
    let config = if is_adapter { adapter::CONFIG_FILE } else { hub::CONFIG };
    let candidates: &[&str] = if is_adapter { &names::ADAPTER_WEIGHTS } else { &names::MODEL_WEIGHTS };
    let belongs = if is_adapter { names::goes_with_adapter } else { names::goes_with_model };

    let weights = candidates.iter().find(|name| has(name));
    let Some(weights) = weights.filter(|_| has(config)) else {
        let cause = format!("{id} holds neither an adapter nor a model with its weights");
        return Err(Error::input(cause, "check the id; for a GGUF file, download it and give its path"));
    };
    snapshot.fetch(config)?;
    for name in snapshot.files.iter().filter(|name| belongs(name)) {
        snapshot.fetch(name)?;
    }
    let path = snapshot.fetch(weights)?;
    if weights.ends_with(".json") {
        for shard in shards(&path)? {
            snapshot.fetch(&shard)?;
        }
    }
    Ok(snapshot.folder())
}
