//! Opens a usable adapter's folder, as a finished run and each checkpoint hold it, or a whole model.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::head::{classes_of, task_of_adapter, task_of_model};
use super::load::{load_adapter, load_tokenizer};
use super::names::{BASE_FILE, LABELS_FILE, PROMPTING_FILE, RECIPE_FILE};
use super::origin::{self, Origin};
use super::publish::fetch::local_folder;
use super::recipe::{run_of, stored_layers, stored_recipe};
use super::report_inputs::{self, DataCheck};
use super::verdict::{Change, Verdict};
use crate::adapter::{self, Adapter};
use crate::config::{BASE_KEYS, HARDWARE_KEYS, Layers, Quant, Recipe, Task};
use crate::data::{Loader, Prompting, Tokenizer};
use crate::error::{Error, Result};
use crate::files::read_json;
use crate::hub;
use crate::model::{Base, OTHER_BASE_KEY};

/// These model settings hold for one command, and a run does not pass them on.
const COMMAND_KEYS: [&str; 2] = ["model.max_memory", OTHER_BASE_KEY];
const DEVICES_KEY: &str = "model.device_map";
const FRACTION_KEY: &str = "data.eval_fraction";
/// These read the further texts of a training row, which a row to predict lacks.
const PAIR_KEYS: [&str; 3] = ["data.rejected", "data.positive", "data.negative"];

/// These describe the files that a run was trained on, and no others.
pub const FILE_KEYS: [&str; 4] = ["data.columns", "data.encoding", "data.sample_by", "data.skip_bad_rows"];

/// Reads a run's data. A classifier that starts from another keeps that one's named labels.
pub fn loader<'a>(recipe: &'a Recipe, base: &'a Base, tokenizer: &'a Tokenizer) -> Result<Loader<'a>> {
    let loader = Loader::new(recipe, tokenizer, &base.architecture)?;
    let stored = recipe.lora.init_from.as_ref().map(|folder| folder.join(LABELS_FILE));
    match stored.filter(|path| recipe.train.task.has_classes() && path.is_file()) {
        Some(path) => Ok(loader.with_classes(read_json(&path)?)),
        None => Ok(loader),
    }
}

/// Some of the settings of the run in `folder`. There are none if `peft` did not write it.
pub fn own_settings(folder: &Path, is_kept: impl Fn(&str) -> bool) -> Result<Layers> {
    let mut layers = Layers::default();
    if folder.join(RECIPE_FILE).is_file() {
        layers = stored_layers(folder)?;
        layers.retain(is_kept);
    }
    Ok(layers)
}

/// Like [`own_settings`], with the templates that the run would read `file` by.
fn settings_for_file(folder: &Path, file: &Path, is_kept: impl Fn(&str) -> bool) -> Result<Layers> {
    let mut layers = own_settings(folder, |_| true)?;
    if let Ok(run) = stored_recipe(folder)
        && let Some(source) = run.data.source_like(file)
    {
        layers.read_like(source);
    }
    layers.retain(is_kept);
    Ok(layers)
}

/// The model that a command works with, as its output names it.
#[derive(Serialize)]
pub struct Subject {
    /// The adapter's folder. A base model or a merged one has none.
    adapter: Option<String>,
    model: String,
    revision: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    gguf_file: Option<String>,
    quant: Quant,
    #[serde(skip)]
    held: &'static str,
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model, held, .. } = self;
        match &self.adapter {
            Some(adapter) => write!(f, "the adapter in {adapter}, on {model} {held}"),
            None => write!(f, "{model} {held}, with no adapter"),
        }
    }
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
    /// What its head is for. Every language model has `Task::Sft`.
    pub task: Task,
    /// The names of a classifier's labels.
    pub classes: Vec<String>,
}

impl Bundle {
    /// The folder's model settings replace those of `recipe`, and `overrides` come after both.
    pub fn open(folder: &Path, mut recipe: Layers, overrides: Layers) -> Result<Self> {
        let folder: &Path = &local_folder(folder)?;
        let has = |name: &str| folder.join(name).is_file();
        let is_gguf = folder.is_file() && folder.extension().is_some_and(|extension| extension == "gguf");
        let is_model = is_gguf || (has(hub::CONFIG) && !has(adapter::CONFIG_FILE));
        let mut own = Layers::default();
        if is_model {
            if let Some(key) = BASE_KEYS.into_iter().find(|key| overrides.has(key)) {
                let cause = format!("{} is a whole model, which `{key}` would replace", folder.display());
                return Err(Error::input(cause, format!("remove `{key}`, or give --from an adapter")));
            }
            own.imply("model.name_or_path", folder, &folder.to_string_lossy());
        } else {
            let named = adapter::Settings::read(folder)?.base;
            if has(RECIPE_FILE) {
                own = own_settings(folder, |key| key.starts_with("model.") && !COMMAND_KEYS.contains(&key))?;
                if recipe.has(FRACTION_KEY) || overrides.has(FRACTION_KEY) {
                    // Holding out in any other way would evaluate on rows that the run has trained.
                    let keys = [FRACTION_KEY, "data.hold_out_by", "data.max_rows", "train.seed"];
                    own = own.then(own_settings(folder, |key| keys.contains(&key))?);
                }
            } else if let Some((name, revision)) = named.filter(|_| !recipe.has("model.name_or_path")) {
                // Our own adapter names a local base by its folder's name, which may be another model's on the Hub.
                let is_elsewhere = has(BASE_FILE) && revision.is_none() && !Path::new(&name).exists();
                if is_elsewhere && !overrides.has("model.name_or_path") {
                    let kind = if name.ends_with(".gguf") { "file" } else { "folder" };
                    let cause = format!(
                        "the base of {} is a {kind} named `{name}`, which is not here",
                        folder.display()
                    );
                    return Err(Error::input(cause, "give its path with --set model.name_or_path=..."));
                }
                own.imply("model.name_or_path", folder, &name);
                own.imply("model.revision", folder, revision.as_deref().unwrap_or("main"));
            }
        }
        let has_own = own.keys().next().is_some();
        // A recipe that names the base chooses its quantization too, as it would in training.
        let takes_base_as_published = has_own || !recipe.has("model.name_or_path");
        if has_own {
            // The recipe's hardware settings stay, since only a run has its own to replace them.
            recipe.retain(|key| {
                !key.starts_with("model.") || COMMAND_KEYS.contains(&key) || HARDWARE_KEYS.contains(&key)
            });
        }
        if !is_model
            && !has(RECIPE_FILE)
            && let Some(origin) = Origin::read(folder)?
        {
            origin.imply_settings(&mut own, folder);
        }
        // A revision and a file's name mean nothing for a base in another place.
        if overrides.keys().any(|key| key == "model.name_or_path") {
            own.retain(|key| key != "model.revision" && key != "model.gguf_file");
        }
        let devices_are_inherited = own.has(DEVICES_KEY) && !overrides.has(DEVICES_KEY);
        let mut recipe = recipe.then(own).then(overrides).resolve()?;
        recipe.devices_are_inherited = devices_are_inherited;
        if takes_base_as_published && !recipe.is_set("model.quant") {
            recipe.model.quant = Quant::None;
        }
        recipe.check_model()?;

        let mut base = Base::open_as_stored(&recipe)?;
        let task_of = if is_model { task_of_model } else { task_of_adapter };
        let task = task_of(folder, &base, recipe.train.task)?;
        if base.architecture.is_encoder() && task.writes_text() {
            let cause = format!("{} is an encoder with no classifier", folder.display());
            return Err(Error::input(cause, "train one, with `train.task = \"classify\"`"));
        }
        let adapter_folder = (!is_model).then_some(folder);
        base.set_head(&recipe, task, adapter_folder)?;
        let classes = if is_model { base.classes() } else { classes_of(folder, &base)? };
        let mut bundle = Self::new(recipe, base, task, classes.unwrap_or_default(), adapter_folder)?;
        if let Some(verdict) = Verdict::read(folder).filter(|verdict| verdict.change == Change::Worse) {
            tracing::warn!("the run in {} made the model worse: {}", folder.display(), verdict.evidence);
        }
        if has(PROMPTING_FILE) {
            bundle.prompting = read_json(&folder.join(PROMPTING_FILE))?;
        }
        Ok(bundle)
    }

    /// A recipe's base model, with no adapter.
    pub fn of_base(recipe: Recipe) -> Result<Self> {
        let base = Base::open(&recipe)?;
        let asked = recipe.train.task;
        let classes = base.classes().filter(|_| base.stored_head() == Some(base.architecture.head));
        let fits = |classes: &Vec<String>| asked.has_classes() == (classes.len() > 1);
        if !asked.writes_text() && asked != Task::Embed && !classes.as_ref().is_some_and(fits) {
            let cause = format!("is {asked}, but the model has no head for that");
            return Err(recipe.error("train.task", cause, "give a trained one with --from"));
        }
        let task = if asked.writes_text() { Task::Sft } else { asked };
        Self::new(recipe, base, task, classes.unwrap_or_default(), None)
    }

    fn new(
        mut recipe: Recipe,
        mut base: Base,
        task: Task,
        mut classes: Vec<String>,
        folder: Option<&Path>,
    ) -> Result<Self> {
        base.settle(&mut recipe.model);
        if !task.has_classes() {
            classes.clear();
        }
        base.architecture.labels = classes.len().max(1);
        let tokenizer = load_tokenizer(&recipe, &mut base, folder)?;
        if let Some(folder) = folder {
            origin::require_same(folder, &recipe, &mut base, &tokenizer)?;
        }
        let adapter = match folder {
            Some(folder) => Some(load_adapter(folder, &mut base)?),
            None if task.writes_text() || task == Task::Embed => None,
            None => Some(Adapter::of_classifier(&base.architecture.modules(), &|name, shape| {
                base.floats(name, shape)
            })?),
        };
        let prompting = Prompting { chat: tokenizer.has_chat_template, ..Prompting::default() };
        Ok(Self {
            folder: folder.map(Path::to_owned),
            recipe,
            base,
            tokenizer,
            adapter,
            prompting,
            task,
            classes,
        })
    }

    /// Opens a model for predicting on `input`, with the run's own settings for reading rows under `overrides`.
    pub fn open_with_data(folder: &Path, input: &Path, overrides: Layers) -> Result<Self> {
        let is_own_file = stored_recipe(folder).is_ok_and(|recipe| recipe.data.names_file(input));
        let is_kept = |key: &str| {
            let is_of_rows = key.starts_with("data.") && (is_own_file || !FILE_KEYS.contains(&key));
            (is_of_rows && !PAIR_KEYS.contains(&key)) || key == "train.per_device_eval_batch_size"
        };
        let mut bundle = Self::open(folder, settings_for_file(folder, input, is_kept)?, overrides)?;
        bundle.recipe.train.task = bundle.task;
        if bundle.task == Task::Reward {
            let data = &mut bundle.recipe.data;
            if bundle.prompting.chat {
                data.as_chat.get_or_insert(true);
            }
            // The run's template for the prompt still holds, and the answer is then read as a chosen side was.
            if data.user.is_some() || data.prompt.is_some() {
                data.chosen.get_or_insert("{{ completion }}".to_owned());
            } else {
                data.chosen = None;
            }
        }
        Ok(bundle)
    }

    /// Opens a model for answering the rows of `input`, with the run's own prompt templates under `overrides`.
    pub fn open_with_templates(folder: &Path, input: &Path, overrides: Layers) -> Result<Self> {
        let asking = ["data.user", "data.prompt"];
        let is_replaced = overrides.keys().any(|key| asking.contains(&key));
        let is_kept = |key: &str| {
            ["data.system", "data.messages", "data.ignored_keys"].contains(&key)
                || (asking.contains(&key) && !is_replaced)
        };
        let bundle = Self::open(folder, settings_for_file(folder, input, is_kept)?, overrides)?;
        tracing::info!("answering with {}", bundle.subject());
        Ok(bundle)
    }

    pub fn subject(&self) -> Subject {
        Subject {
            adapter: self.folder.as_ref().map(|folder| folder.display().to_string()),
            model: self.base.files.name(),
            revision: self.base.files.commit().map(str::to_owned),
            gguf_file: self.base.files.gguf_file().map(str::to_owned),
            quant: self.base.quant,
            held: self.base.as_held(),
        }
    }

    /// All settings of the run that wrote it, if `peft` did.
    pub fn run_recipe(&self) -> Option<Recipe> {
        stored_recipe(self.folder.as_ref()?).ok()
    }

    /// What the run found in its data, if the run's folder is at hand.
    pub fn data_check(&self) -> Option<DataCheck> {
        report_inputs::read(&run_of(self.folder.as_ref()?)).ok()?
    }

    /// The tokens of the run's longest row, or a few more.
    pub fn longest_trained_row(&self) -> Option<usize> {
        Some(self.data_check()?.train.lengths.last()?.to)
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
