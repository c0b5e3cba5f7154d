//! Opens a usable adapter's folder, as a finished run and each checkpoint hold it, or a whole model.

use std::path::{Path, PathBuf};

use super::load::{load_adapter, load_tokenizer, stored_recipe};
use super::names::{LABELS_FILE, PROMPTING_FILE, RECIPE_FILE};
use crate::adapter::{self, Adapter};
use crate::config::{Layers, Quant, Recipe, Task};
use crate::data::{Loader, Prompting, Tokenizer};
use crate::error::{Error, Result};
use crate::files::{self, read_json};
use crate::hub;
use crate::model::Base;

/// The names of the labels of the adapter in `folder`, if it is a classifier. PEFT stores none.
fn classes_of(folder: &Path, base: &Base) -> Result<Option<Vec<String>>> {
    let Some(count) = Adapter::label_count(folder, base.architecture.label_layer())? else { return Ok(None) };
    let path = folder.join(LABELS_FILE);
    let names = if path.is_file() {
        Some(read_json::<Vec<String>>(&path)?)
    } else {
        base.classes().filter(|names| names.len() == count)
    };
    match names.unwrap_or_else(|| (0..count).map(|index| index.to_string()).collect()) {
        names if names.len() == count => Ok(Some(names)),
        _ => Err(files::damaged(&path, format!("the classifier has {count} labels"))),
    }
}

/// Reads a run's data. A classifier that starts from another keeps that one's named labels.
pub fn loader<'a>(recipe: &'a Recipe, base: &'a Base, tokenizer: &'a Tokenizer) -> Result<Loader<'a>> {
    let loader = Loader::new(recipe, tokenizer, &base.architecture)?;
    let stored = recipe.lora.init_from.as_ref().map(|folder| folder.join(LABELS_FILE));
    match stored.filter(|path| recipe.train.task == Task::Classify && path.is_file()) {
        Some(path) => Ok(loader.with_classes(read_json(&path)?)),
        None => Ok(loader),
    }
}

/// Some of the settings of the run in `folder`. There are none if `peft` did not write it.
fn own_settings(folder: &Path, is_kept: impl Fn(&str) -> bool) -> Result<Layers> {
    let mut layers = Layers::default();
    if folder.join(RECIPE_FILE).is_file() {
        layers.file(&folder.join(RECIPE_FILE), "")?;
        layers.retain(is_kept);
    }
    Ok(layers)
}

/// What `--from` names: an adapter of ours or of PEFT's, or a whole model.
pub struct Bundle {
    /// The adapter's folder. A whole model has none; if it is a classifier, its head serves as the adapter.
    folder: Option<PathBuf>,
    pub recipe: Recipe,
    pub base: Base,
    pub tokenizer: Tokenizer,
    pub adapter: Option<Adapter>,
    pub prompting: Prompting,
    /// The names of a classifier's labels.
    pub classes: Vec<String>,
}

impl Bundle {
    /// The folder's model settings replace those of `recipe`, and `overrides` come after both.
    pub fn open(folder: &Path, mut recipe: Layers, overrides: Layers) -> Result<Self> {
        let has = |name: &str| folder.join(name).is_file();
        let is_model = has(hub::CONFIG) && !has(adapter::CONFIG_FILE);
        let mut own = Layers::default();
        if is_model {
            own.imply("model.name_or_path", folder, &folder.to_string_lossy());
        } else {
            let named = adapter::Settings::read(folder)?.base;
            if has(RECIPE_FILE) {
                own.file(&folder.join(RECIPE_FILE), "")?;
                // A limit was set for training, and perhaps for another machine.
                own.retain(|key| key.starts_with("model.") && key != "model.max_memory");
            } else if let Some((name, revision)) = named.filter(|_| recipe.keys().next().is_none()) {
                own.imply("model.name_or_path", folder, &name);
                own.imply("model.revision", folder, revision.as_deref().unwrap_or("main"));
            }
        }
        let has_own = own.keys().next().is_some();
        if has_own {
            recipe.retain(|key| !key.starts_with("model.") || key == "model.max_memory");
        }
        // A revision means nothing for a base in another place.
        if overrides.keys().any(|key| key == "model.name_or_path") {
            own.retain(|key| key != "model.revision");
        }
        let mut recipe = recipe.then(own).then(overrides).resolve()?;
        if has_own && !recipe.is_set("model.quant") {
            recipe.model.quant = Quant::None;
        }
        recipe.check_model()?;

        let base = Base::open(&recipe)?;
        let classes = if is_model { base.classes() } else { classes_of(folder, &base)? };
        let classes = classes.unwrap_or_default();
        if base.architecture.is_encoder() && classes.is_empty() {
            let cause = format!("{} is an encoder with no classifier", folder.display());
            return Err(Error::input(cause, "train one, with `train.task = \"classify\"`"));
        }
        let mut bundle = Self::new(recipe, base, classes, (!is_model).then_some(folder))?;
        if has(PROMPTING_FILE) {
            bundle.prompting = read_json(&folder.join(PROMPTING_FILE))?;
        }
        Ok(bundle)
    }

    /// A recipe's base model, with no adapter.
    pub fn of_base(recipe: Recipe) -> Result<Self> {
        let base = Base::open(&recipe)?;
        let classes = base.classes().filter(|_| recipe.train.task == Task::Classify).unwrap_or_default();
        Self::new(recipe, base, classes, None)
    }

    fn new(mut recipe: Recipe, mut base: Base, classes: Vec<String>, folder: Option<&Path>) -> Result<Self> {
        base.settle(&mut recipe.model);
        base.architecture.labels = Some(classes.len()).filter(|labels| *labels > 0);
        let tokenizer = load_tokenizer(&recipe, &mut base, folder)?;
        let adapter = match folder {
            Some(folder) => Some(load_adapter(folder, &mut base)?),
            None if classes.is_empty() => None,
            None => Some(Adapter::of_classifier(&base.architecture.modules(), &|name, shape| {
                base.floats(name, shape)
            })?),
        };
        let prompting = Prompting { chat: tokenizer.has_chat_template, system: None };
        Ok(Self { folder: folder.map(Path::to_owned), recipe, base, tokenizer, adapter, prompting, classes })
    }

    /// Opens a classifier for predicting, with the run's own settings for reading rows under `overrides`.
    pub fn open_with_data(folder: &Path, overrides: Layers) -> Result<Self> {
        let is_kept = |key: &str| key.starts_with("data.") || key == "train.per_device_eval_batch_size";
        let mut bundle = Self::open(folder, own_settings(folder, is_kept)?, overrides)?;
        bundle.recipe.train.task = Task::Classify;
        Ok(bundle)
    }

    /// Opens a model for answering rows, with the run's own prompt templates under `overrides`.
    pub fn open_with_templates(folder: &Path, overrides: Layers) -> Result<Self> {
        let asking = ["data.user", "data.prompt"];
        let is_replaced = overrides.keys().any(|key| asking.contains(&key));
        let is_kept = |key: &str| {
            ["data.system", "data.messages"].contains(&key) || (asking.contains(&key) && !is_replaced)
        };
        Self::open(folder, own_settings(folder, is_kept)?, overrides)
    }

    /// All settings of the run that wrote it, if `peft` did.
    pub fn run_recipe(&self) -> Option<Recipe> {
        stored_recipe(self.folder.as_ref()?).ok()
    }

    pub fn require_adapter(&self) -> Result<&Adapter> {
        if self.folder.is_some()
            && let Some(adapter) = &self.adapter
        {
            return Ok(adapter);
        }
        let cause = format!("{} is a whole model, not an adapter", self.base.files.name());
        Err(Error::input(cause, "give the folder of a run or of a checkpoint"))
    }
}
