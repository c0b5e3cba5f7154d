//! A run's `recipe.toml`, which means that run and its data wherever a command starts.

use std::path::{Component, Path, PathBuf};

use serde_json::json;

use super::names::{LABELS_FILE, METRICS_FILE, RECIPE_FILE};
use crate::adapter;
use crate::config::{Layers, Recipe};
use crate::error::{Error, Result};
use crate::files::read_json;

const OUTPUT_KEY: &str = "train.output_dir";
/// Only the recipes of release 0.1.0 lack this key.
const HOLD_OUT_KEY: &str = "data.hold_out_by";
const HEADING: &str =
    "# The settings of the run in this folder. While the file lies here, that is its `train.output_dir`.\n\n";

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

/// The contents of the file. Its paths are absolute, and it leaves out the folder, which may be copied or moved.
pub fn stored_text(recipe: &Recipe) -> Result<String> {
    let failed = |cause| Error::failure(format!("cannot write the recipe: {cause}"));
    let mut sections = toml::Table::try_from(recipe.with_absolute_paths()).map_err(failed)?;
    if let Some(toml::Value::Table(train)) = sections.get_mut("train") {
        *train = train.clone().into_iter().filter(|(key, _)| key != "output_dir").collect();
    }
    Ok(format!("{HEADING}{sections}"))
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

/// Reads the file of `--adapter`. A bare name is also looked up in `adapters/`.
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
    let path = folder.join(RECIPE_FILE);
    let run = run_of(folder);
    if !layers.has(HOLD_OUT_KEY) && has_stored_recipe(folder) {
        migrate(&mut layers, folder, &run)?;
    }
    if !layers.has(OUTPUT_KEY) {
        layers.imply(OUTPUT_KEY, &path, &run.to_string_lossy());
    }
    Ok(layers)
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

/// Spells out what a recipe of release 0.1.0 meant.
fn migrate(layers: &mut Layers, folder: &Path, run: &Path) -> Result<()> {
    let path = folder.join(RECIPE_FILE);
    layers.imply(HOLD_OUT_KEY, &path, "row");
    // Its classes were all numbers up to the highest label, also those that no row had.
    if !layers.has("data.labels")
        && let Ok(classes) = read_json::<Vec<String>>(&folder.join(LABELS_FILE))
    {
        layers.push_text("data.labels".to_owned(), path.display().to_string(), &json!(classes).to_string());
    }

    let Some(named) = layers.text_of(OUTPUT_KEY).map(PathBuf::from) else { return Ok(()) };
    if let Some(start) = starting_folder(&named, run) {
        layers.rebase_inputs(&start);
    }
    // A checkpoint's copy shows whether the user has since chosen another folder.
    let mut copies =
        std::fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| {
            layers_as_written(&entry.path()).ok()?.text_of(OUTPUT_KEY).map(PathBuf::from)
        });
    let is_edited = copies.next().is_some_and(|first| first != named && copies.all(|other| other != named));
    if !is_edited {
        layers.retain(|key| key != OUTPUT_KEY);
    }
    Ok(())
}

/// Where the command started that `named` the folder `run`, unless that is the current folder.
fn starting_folder(named: &Path, run: &Path) -> Option<PathBuf> {
    let steps: Vec<_> = named.components().filter(|step| *step != Component::CurDir).collect();
    if !steps.iter().all(|step| matches!(step, Component::Normal(_))) {
        return None;
    }
    let start = run.canonicalize().ok()?.ancestors().nth(steps.len())?.to_owned();
    (Path::new(".").canonicalize().ok()? != start).then_some(start)
}
