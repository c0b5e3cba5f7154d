//! Finds a base model's files: a folder or a Hub model of transformers', or a GGUF file.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::config::{self, QUANT_KEY, Quant, Recipe};
use crate::error::{Error, Result};
use crate::files::gguf::{GgufFile, part_names};
use crate::files::{damaged, read_json};
use crate::hub::ModelFiles;
use crate::model::gguf;

pub const WEIGHTS_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";
/// Each of these holds the weights, or the list of their shards.
const ENTRY_FILES: [&str; 4] =
    [WEIGHTS_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json"];

/// With a GGUF file, the config and the tokenizer are those that its keys describe.
pub fn files_of(recipe: &Recipe) -> Result<(ModelFiles, Option<GgufFile>)> {
    let config::Model { name_or_path, revision, gguf_file, quant, .. } = &recipe.model;
    let files = match gguf_file {
        Some(name) => ModelFiles::locate_gguf(name_or_path, revision, name)
            .map_err(|error| error.at(recipe.place_of("model.gguf_file")))?,
        None => ModelFiles::locate(name_or_path, revision)
            .map_err(|error| error.at(recipe.place_of("model.name_or_path")))?,
    };
    if files.commit().is_none() && *revision != config::Model::default().revision {
        let kind = if files.gguf_file().is_some() { "file" } else { "folder" };
        let cause = format!("the {kind} {name_or_path} has no revisions");
        return Err(Error::input(cause, "remove `model.revision`, or set it to \"main\""));
    }
    let Some(name) = files.gguf_file() else { return Ok((files, None)) };
    if recipe.is_set(QUANT_KEY) && *quant != Quant::None {
        let cause = "is set, but the weights of a GGUF file are used as they are stored";
        return Err(recipe.error(QUANT_KEY, cause, "remove the key, or set it to \"none\""));
    }
    let parts = part_names(name).into_iter().map(|part| files.gguf_part(&part));
    let file = GgufFile::open(&parts.collect::<Result<Vec<_>>>()?)?;
    Ok((files.with_unpacked(gguf::unpack(&file)?), Some(file)))
}

/// The files of a transformers model's weights, which are downloaded if need be.
pub fn shards(files: &ModelFiles) -> Result<Vec<PathBuf>> {
    let (name, path) = files.first_of(&ENTRY_FILES)?;
    shard_names(name, &path)?.iter().map(|name| files.required(name)).collect()
}

pub fn has_local_shards(files: &ModelFiles) -> bool {
    let names = ENTRY_FILES.iter().find_map(|name| shard_names(name, &files.local(name)?).ok());
    names.is_some_and(|names| names.iter().all(|name| files.local(name).is_some()))
}

/// `name` is one of [`ENTRY_FILES`], and lies at `path`.
fn shard_names(name: &str, path: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    if !name.ends_with(".index.json") {
        return Ok([name.to_owned()].into());
    }
    let names: BTreeSet<String> = read_json::<Index>(path)?.weight_map.into_values().collect();
    if names.is_empty() { Err(damaged(path, "it lists no tensors")) } else { Ok(names) }
}
