//! A run's `recipe.toml`, which means that run and its data wherever a command starts.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::checkpoint;
use super::names::{LABELS_FILE, METRICS_FILE, RECIPE_FILE};
use crate::adapter;
use crate::config::{Layers, Recipe};
use crate::error::Result;
use crate::files::owned::checksum_of;
use crate::files::{Owned, read_json};

const OUTPUT_KEY: &str = "train.output_dir";
/// Only the recipes of release 0.1.0 lack this key.
const HOLD_OUT_KEY: &str = "data.hold_out_by";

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

/// The contents of the file, whose paths are absolute.
pub fn stored_text(recipe: &Recipe) -> Result<String> {
    recipe.with_absolute_paths().to_toml()
}

fn layers_as_written(folder: &Path) -> Result<Layers> {
    let mut layers = Layers::default();
    layers.file(&folder.join(RECIPE_FILE), "")?;
    Ok(layers)
}

/// Whether `folder` has a recipe that a run wrote. Other programs write files of that name too.
pub fn has_stored_recipe(folder: &Path) -> bool {
    let is_in_run = [METRICS_FILE, adapter::CONFIG_FILE].iter().any(|name| folder.join(name).exists());
    is_in_run && layers_as_written(folder).is_ok_and(|layers| TELLTALE_KEYS.iter().all(|key| layers.has(key)))
}

/// Whether the run in `folder` was begun by release 0.1.0.
pub fn is_of_first_release(folder: &Path) -> bool {
    has_stored_recipe(folder) && layers_as_written(folder).is_ok_and(|layers| !layers.has(HOLD_OUT_KEY))
}

/// Reads the recipe that a command names. A bare name is also looked up in `adapters/`.
pub fn read_given(given: &Path) -> Result<Layers> {
    let mut layers = Layers::default();
    let path = layers.file(given, "adapters")?;
    folder_of_stored(&path).map_or(Ok(layers), stored_layers)
}

/// The folder of the run or the checkpoint whose recipe `path` is, if it is one's.
pub fn folder_of_stored(path: &Path) -> Option<&Path> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    (path.ends_with(RECIPE_FILE) && has_stored_recipe(folder)).then_some(folder)
}

/// The settings of the run or the checkpoint in `folder`.
pub fn stored_layers(folder: &Path) -> Result<Layers> {
    let mut layers = layers_as_written(folder)?;
    if !has_stored_recipe(folder) {
        return Ok(layers);
    }
    let run = run_of(folder);
    let named = layers.text_of(OUTPUT_KEY).map(PathBuf::from);
    if !layers.has(HOLD_OUT_KEY) {
        migrate(&mut layers, folder, &run, named.as_deref());
    }
    let path = folder.join(RECIPE_FILE);
    match named {
        Some(named) if !means_own_run(folder, &run, &named) => {
            // With no checkpoint to tell an edit from a copy, either guess could replace the wrong run.
            if checkpoint::list(&run).is_empty() && has_stored_recipe(&named) {
                let origin =
                    format!("{} lies in one run and names another, {}", path.display(), named.display());
                layers.push_text(OUTPUT_KEY.to_owned(), origin, "\"\"");
            }
        }
        _ => layers.imply(OUTPUT_KEY, &path, &run.to_string_lossy()),
    }
    Ok(layers)
}

/// Whether the folder that the recipe in `folder` has `named` is the one that its `run` wrote there. The run may
/// since have been moved or copied. Any other folder is the user's own choice.
fn means_own_run(folder: &Path, run: &Path, named: &Path) -> bool {
    let is_here =
        run.canonicalize().is_ok_and(|run| run.ends_with(named) || named.canonicalize().ok() == Some(run));
    let names_the_same = |(_, checkpoint): &(usize, PathBuf)| {
        let layers = layers_as_written(checkpoint).unwrap_or_default();
        layers.text_of(OUTPUT_KEY).map(Path::new) == Some(named)
            && checkpoint::verify_recipe(checkpoint).is_ok()
    };
    is_here
        || Owned::open(folder).is_ok_and(|owned| owned.owns(RECIPE_FILE))
        || checkpoint::list(run).iter().any(names_the_same)
        || checksum_of(&named.join(RECIPE_FILE)) == checksum_of(&folder.join(RECIPE_FILE))
}

/// The recipe that `folder` was written with. Keys that were added since have their defaults.
pub fn stored_recipe(folder: &Path) -> Result<Recipe> {
    let recipe = stored_layers(folder)?.resolve();
    recipe.map_err(|error| error.with_hint("resume it with the `peft` that wrote it, or a newer one"))
}

/// The run that `folder` is a checkpoint of, or else `folder` itself.
pub(super) fn run_of(folder: &Path) -> PathBuf {
    let above = match folder.parent() {
        Some(parent) if folder.file_name().is_some() && !parent.as_os_str().is_empty() => parent.to_owned(),
        _ => folder.join(".."),
    };
    let is_checkpoint = !folder.join(METRICS_FILE).exists() && above.join(METRICS_FILE).exists();
    if is_checkpoint { above } else { folder.to_owned() }
}

/// Spells out what a recipe of release 0.1.0 meant. It has `named` its run's folder.
fn migrate(layers: &mut Layers, folder: &Path, run: &Path, named: Option<&Path>) {
    let path = folder.join(RECIPE_FILE);
    layers.imply(HOLD_OUT_KEY, &path, "row");
    layers.push_text("data.raw_tokenizer".to_owned(), path.display().to_string(), "true");
    // Its classes were all numbers up to the highest label, also those that no row had.
    if !layers.has("data.labels")
        && let Ok(classes) = read_json::<Vec<String>>(&folder.join(LABELS_FILE))
    {
        layers.push_text("data.labels".to_owned(), path.display().to_string(), &json!(classes).to_string());
    }
    if let Some(start) = named.and_then(|named| starting_folder(named, run)) {
        layers.rebase_inputs(&start);
    }
}

/// Where the command started: the nearest folder above `run` from which the `named` one is a run.
fn starting_folder(named: &Path, run: &Path) -> Option<PathBuf> {
    if named.is_absolute() {
        return None;
    }
    let run = run.canonicalize().ok()?;
    run.ancestors().find(|start| has_stored_recipe(&start.join(named))).map(Path::to_owned)
}
