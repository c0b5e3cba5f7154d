//! What `peft eval` evaluates, and by which settings.

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::cli::recipe_args::{RecipeArgs, USUAL_RECIPE};
use crate::config::{ChatSettings, Layers, Recipe, Source, Task};
use crate::data::Dataset;
use crate::error::{Error, Result};
use crate::files::shell_word;
use crate::run::RECIPE_FILE;
use crate::run::bundle::{Bundle, FILE_KEYS, own_settings};
use crate::run::combined::is_combination;
use crate::run::inherit::{as_template, inherit};
use crate::run::publish::fetch::hub_id_of;
use crate::run::recipe::{folder_of_stored, has_stored_recipe, read_given, stored_recipe};
use crate::sweep::winner_or_self;

const COMMAND_KEY: &str = "score.command";
const EVAL_KEY: &str = "data.eval";
const FRACTION_KEY: &str = "data.eval_fraction";
const OUTPUT_KEY: &str = "train.output_dir";

pub struct Target {
    pub bundle: Bundle,
    /// Whether its rows are held out from the run's own sources, in the run's own way.
    is_own_hold_out: bool,
}

pub fn open(arguments: &RecipeArgs, from: Option<&Path>) -> Result<Target> {
    // In `peft eval runs/lora`, the folder can only be what is evaluated.
    let in_place_of_file = arguments.given_file().filter(|given| given.is_dir() && from.is_none());
    let in_place_of_file = in_place_of_file.map(|folder| winner_or_self(folder.to_owned()));
    let given = arguments.given_file().filter(|_| in_place_of_file.is_none());
    let from = from.or(in_place_of_file.as_deref());

    let implied_run =
        from.filter(|folder| given.is_none() && (has_stored_recipe(folder) || is_combination(folder)));
    let own_run = implied_run.or_else(|| folder_of_stored(given?));
    let mut later = arguments.later_layers(EVAL_KEY)?;
    let mut file = match (own_run, from) {
        (Some(run), _) => own_settings(run, |key| key != OUTPUT_KEY)?,
        (None, Some(_)) if given.is_none() && arguments.data().is_some() => Layers::default(),
        (None, Some(folder)) if given.is_none() => usual_recipe(folder)?,
        (None, _) => arguments.file_layers()?,
    };
    if later.has(EVAL_KEY) && (own_run.is_some() || arguments.data().is_some()) {
        suit_to_other_rows(&mut file, &mut later, own_run.is_some())?;
    }
    if let Some(run) = implied_run.filter(|_| !later.has(COMMAND_KEY)) {
        leave_out_grader(run, &mut file)?;
    }
    // A run's own recipe has all that the run has inherited.
    let may_inherit = own_run.is_none();
    let Some(folder) = from else {
        if let Some(run) = own_run {
            tracing::warn!("this evaluates the base model; for the adapter, add --from {}", shell_word(run));
        }
        let mut recipe = file.then(later).resolve()?;
        recipe.check_for_evaluation()?;
        if may_inherit {
            inherit_chat_settings(&mut recipe)?;
        }
        return Ok(Target { bundle: Bundle::of_base(recipe)?, is_own_hold_out: false });
    };
    let date = own_settings(folder, |key| key == "data.template_date")?;
    let mut bundle = Bundle::open(folder, date.then(file), later)?;
    if !bundle.task.writes_text() && !bundle.recipe.is_set("train.task") {
        bundle.recipe.train.task = bundle.task;
    }
    bundle.recipe.check_for_evaluation()?;
    let run = bundle.run_recipe();
    if may_inherit && run.as_ref().is_none_or(|run| run.lora.init_from.is_none()) {
        inherit_chat_settings(&mut bundle.recipe)?;
    }
    // A template over the training rows' columns may not suit these rows, so only its common result is taken.
    let has_own_system = run.as_ref().is_none_or(|run| run.data.system.is_some());
    let system = bundle.prompting.system.as_deref().filter(|_| has_own_system).map(as_template);
    let trained_with = match &run {
        Some(run) => {
            let inherited = ChatSettings::inherited_by(&run.data);
            let arguments = run.data.chat_template_kwargs.clone();
            ChatSettings { as_chat: inherited.as_chat, system: inherited.system.or(system), arguments }
        }
        None => {
            ChatSettings { as_chat: false, system, arguments: bundle.prompting.chat_template_kwargs.clone() }
        }
    };
    bundle.recipe.inherit(trained_with, &folder.display().to_string());
    let mut is_own_hold_out = false;
    if let Some(run) = &run {
        is_own_hold_out = check_held_out(&bundle.recipe, run)?;
    } else if bundle.recipe.data.eval_fraction.is_some() {
        tracing::warn!(
            "{} does not record its held-out rows; these are the same only if it was trained by this recipe",
            folder.display()
        );
    }
    Ok(Target { bundle, is_own_hold_out })
}

/// Suits the recipe in `file` to the rows that the command names in `later`. A run's recipe `is_stored`.
fn suit_to_other_rows(file: &mut Layers, later: &mut Layers, is_stored: bool) -> Result<()> {
    file.retain(|key| key != FRACTION_KEY);
    let mut of_data = file.clone();
    of_data.retain(|key| key.starts_with("data."));
    let data = of_data.resolve()?.data;
    let given = later.text_of(EVAL_KEY).map(PathBuf::from);
    if is_stored && !given.as_ref().is_some_and(|path| data.names_file(path)) {
        file.retain(|key| !FILE_KEYS.contains(&key));
    }
    let Some(path) = given else { return Ok(()) };
    if is_stored && data.train.0.iter().any(|source| source.names_file(&path)) {
        tracing::warn!("the run was trained on rows of {}, which flatters the result", path.display());
    }
    let has_templates = later.keys().any(|key| key.strip_prefix("data.").is_some_and(Source::is_template));
    if !has_templates && let Some(source) = data.source_like(&path).filter(|source| source.has_layout()) {
        later.set_source(EVAL_KEY, "--data", source.with_path(&path.to_string_lossy()))?;
    }
    Ok(())
}

/// The recipe of the current folder, for a model or an adapter that has none of its own.
fn usual_recipe(folder: &Path) -> Result<Layers> {
    if !folder.exists() && hub_id_of(folder).is_none() {
        return Err(Error::unreadable(folder, "there is no such folder"));
    }
    if !Path::new(USUAL_RECIPE).exists() {
        let cause = format!("{} has no recipe that names rows to evaluate on", folder.display());
        return Err(Error::input(cause, "give them with --data PATH, or name a recipe"));
    }
    tracing::info!("{} has no recipe, so {USUAL_RECIPE} names the rows", folder.display());
    read_given(Path::new(USUAL_RECIPE))
}

/// A run may have come from anywhere, so its program starts only if the command names its recipe.
fn leave_out_grader(run: &Path, settings: &mut Layers) -> Result<()> {
    let recipe = stored_recipe(run)?;
    if recipe.score.command.is_empty() {
        return Ok(());
    }
    let command = Vec::from_iter(recipe.score.command.iter().map(shell_word)).join(" ");
    let cause = format!("the run's grader is not started unless you ask: {command}");
    let remedy = format!("peft eval {} --from {}", shell_word(run.join(RECIPE_FILE)), shell_word(run));
    if recipe.train.task == Task::Grpo {
        return Err(Error::input(cause, format!("its rewards need it; if you trust it, run: {remedy}")));
    }
    tracing::warn!("{cause}; for its scores too, run: {remedy}");
    // The best metric may be one of its scores.
    let its_keys = [COMMAND_KEY, "train.metric_for_best_model", "train.greater_is_better"];
    settings.retain(|key| !its_keys.contains(&key));
    Ok(())
}

/// Has the rows read as a run of this recipe would read them. The model stays the one that is evaluated.
fn inherit_chat_settings(recipe: &mut Recipe) -> Result<()> {
    let model = recipe.model.clone();
    inherit(recipe)?;
    recipe.model = model;
    Ok(())
}

/// Refuses to call rows held out that the `run` has trained on. Returns whether they are held out as its own were.
fn check_held_out(asked: &Recipe, run: &Recipe) -> Result<bool> {
    if asked.data.eval_fraction.is_none() {
        return Ok(false);
    }
    // A run's recipe has its data sets pinned.
    let mut pinned = asked.clone();
    pinned.pin_data_sets()?;
    let [sources, trained] = [&pinned, run].map(|recipe| recipe.with_absolute_paths().data.train.0);
    let split = |Recipe { data, train, .. }: &Recipe| {
        (data.eval_fraction, data.hold_out_by, data.max_rows, train.seed)
    };
    let is_own_hold_out = json!(sources) == json!(trained) && split(asked) == split(run);
    let is_trained = |source: &Source| trained.iter().any(|other| other.identity() == source.identity());
    if is_own_hold_out || !sources.iter().any(is_trained) {
        return Ok(is_own_hold_out);
    }
    let hint = "give `data.eval` rows that it has not seen, or hold out as its recipe.toml does";
    Err(asked.error(FRACTION_KEY, "would hold out rows that the run has trained on", hint))
}

impl Target {
    /// Rows are held out by their places among all, so a set of another size gives other ones. `train` has the rest.
    pub fn check_same_rows(&self, train: &Dataset, eval: &Dataset) -> Result<()> {
        if !self.is_own_hold_out {
            return Ok(());
        }
        let Some(check) = self.bundle.data_check() else { return Ok(()) };
        if check.train.rows == train.examples.len() && check.eval_rows == eval.examples.len() {
            return Ok(());
        }
        let cause = format!(
            "would hold out rows that the run has trained on: its data gave {} rows, and now gives {}",
            check.train.rows + check.eval_rows,
            train.examples.len() + eval.examples.len()
        );
        let hint = "restore the data and its length limits, or give new rows with --data PATH";
        Err(self.bundle.recipe.error(FRACTION_KEY, cause, hint))
    }
}
