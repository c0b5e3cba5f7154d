//! Downloads a published adapter or model, for `--from OWNER/NAME`.

use std::path::{Path, PathBuf};

use super::folder::shards;
use super::names;
use crate::adapter;
use crate::error::{Error, Result};
use crate::hub::{self, Snapshot, is_hub_id};

/// The folder that `from` means. It is a Hub id if it has that form, and its owner is not a local folder.
pub fn local_folder(from: &Path) -> Result<PathBuf> {
    let id = from.to_string_lossy();
    match id.split_once('/') {
        Some((owner, _)) if is_hub_id(&id) && !Path::new(owner).exists() && !id.ends_with(".gguf") => {
            fetch(&id)
        }
        _ => Ok(from.to_owned()),
    }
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
