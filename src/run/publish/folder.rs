//! Reads a model's files for publishing, and follows no link to a file that is not the model's.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::clean::{self, PublicBase};
use super::names;
use crate::adapter;
use crate::error::{Error, Result};
use crate::files::tensors::TensorFiles;
use crate::files::{self, damaged, json_text, read_json, read_text};
use crate::hub::Upload;
use crate::run::names::BASE_FILE;

/// The path of a file that lies in `folder`, or in the Hub's cache of which `folder` is a snapshot.
pub fn own_file(folder: &Path, name: &str) -> Result<PathBuf> {
    let path = folder.join(name);
    let real_folder = folder.canonicalize().map_err(|cause| Error::unreadable(folder, cause))?;
    let target = path.canonicalize().map_err(|cause| Error::unreadable(&path, cause))?;
    if !target.is_file() {
        return Err(damaged(&path, "it is not a file"));
    }
    if target == real_folder.join(name) || is_blob_of(&real_folder, &target) {
        return Ok(path);
    }
    let cause = format!("{} is a link to {}", path.display(), target.display());
    Err(Error::input(cause, "if that file belongs to the model, put a copy of it in place of the link"))
}

/// A snapshot is the folder `CACHE/REPOSITORY/snapshots/COMMIT`, and its files link to those in a folder `blobs`.
fn is_blob_of(folder: &Path, target: &Path) -> bool {
    let above: Vec<&Path> = folder.ancestors().skip(1).collect();
    let [snapshots, repository, cache, ..] = above[..] else { return false };
    let is_blob = [repository, cache].iter().any(|place| target.starts_with(place.join("blobs")));
    snapshots.ends_with("snapshots") && is_blob
}

pub fn first_present<'a>(folder: &Path, names: &[&'a str]) -> Result<&'a str> {
    names.iter().copied().find(|name| folder.join(name).is_file()).ok_or_else(|| {
        let cause = format!("{} has no {}", folder.display(), names[0]);
        Error::input(cause, "give a folder that has the weights too")
    })
}

pub fn settings_and_tokenizer(folder: &Path, belongs: impl Fn(&str) -> bool) -> Result<Vec<Upload>> {
    let mut files = Vec::new();
    for name in files::paths_in(folder)? {
        if names::is_own_folder(&name) && folder.join(&name).is_symlink() {
            let cause = format!("{} is a link", folder.join(&name).display());
            return Err(Error::input(cause, "put a copy of that folder in place of the link"));
        }
        if belongs(&name) {
            files.push(small_file(folder, &name)?);
        }
    }
    Ok(files)
}

pub fn small_file(folder: &Path, name: &str) -> Result<Upload> {
    let path = own_file(folder, name)?;
    // Vocabularies, labels and prompts are the model's own text, however much they look like paths.
    if !names::holds_settings(name) && name != BASE_FILE {
        return Upload::of_file(name, &path);
    }
    let stored: Value = read_json(&path)?;
    let mut cleaned = stored.clone();
    // `base.json` has a copy of the base's config, and the rest of it is ours.
    let settings = if name == BASE_FILE { cleaned.get_mut("config") } else { Some(&mut cleaned) };
    if let Some(settings) = settings {
        clean::remove_paths(settings);
    }
    if cleaned == stored {
        return Upload::of_file(name, &path);
    }
    Ok(Upload::of_bytes(name, json_text(&cleaned)?))
}

/// The text of the config that is published, and the base that it names.
pub fn adapter_config(folder: &Path) -> Result<(String, Option<PublicBase>)> {
    let path = own_file(folder, adapter::CONFIG_FILE)?;
    let mut config: Value = read_json(&path)?;
    let revision = config["revision"].as_str().map(str::to_owned);
    let base = match config["base_model_name_or_path"].as_str() {
        None | Some("") => None,
        // A run gives a commit for each base on the Hub, and the bare name of any other.
        Some(name)
            if revision.is_none() && folder.join(BASE_FILE).exists() && !name.contains(['/', '\\']) =>
        {
            Some(PublicBase::Local(name.to_owned()))
        }
        Some(name) => Some(PublicBase::of(name, revision)),
    };
    clean::remove_paths(&mut config);
    let entries = config.as_object_mut().ok_or_else(|| damaged(&path, "it is not a JSON object"))?;
    if let Some(base) = &base {
        base.write_into(entries);
    }
    Ok((json_text(&config)?, base))
}

pub fn weights(folder: &Path, name: &str) -> Result<Upload> {
    let path = own_file(folder, name)?;
    // This refuses a file that is cut short, or that is anything but tensors.
    TensorFiles::open(&[&path])?;
    if name.ends_with(".bin") { Upload::of_file(name, &path) } else { clean::safetensors(name, &path) }
}

/// The files that an index of weights names.
pub fn shards(index: &Path) -> Result<BTreeSet<String>> {
    let contents: Value = read_json(index)?;
    let map = contents["weight_map"].as_object().filter(|map| !map.is_empty());
    let mut shards = BTreeSet::new();
    for shard in map.ok_or_else(|| damaged(index, "it has no `weight_map`"))?.values() {
        let name = shard.as_str().filter(|name| !name.contains(['/', '\\', ':']));
        let name = name.ok_or_else(|| damaged(index, format!("{shard} is not a file beside it")))?;
        shards.insert(name.to_owned());
    }
    Ok(shards)
}

/// The text of the Modelfile that `peft merge` has written for the GGUF file `name` at `path`.
pub fn modelfile_of(path: &Path, name: &str) -> Result<Option<String>> {
    let first_line = format!("FROM \"./{name}\"");
    for candidate in [path.with_extension("Modelfile"), path.with_file_name("Modelfile")] {
        if !candidate.is_file() || candidate.is_symlink() {
            continue;
        }
        let text = read_text(&candidate)?;
        if text.lines().next() == Some(&first_line) {
            return Ok(Some(text));
        }
    }
    Ok(None)
}
