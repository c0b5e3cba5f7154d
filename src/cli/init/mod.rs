//! `peft init`

mod draft;
mod proposal;

use std::path::{Path, PathBuf};

use clap::Args;

use self::draft::Draft;
use super::console::print;
use super::recipe_args::USUAL_RECIPE;
use crate::config::{Layers, Recipe, Source, Task};
use crate::data::survey;
use crate::error::{Error, Result};
use crate::files::{self, shell_word};
use crate::model::Base;
use crate::run::bundle;
use crate::run::load::load_tokenizer;

/// A file's name and its contents.
type File<'a> = (&'a str, &'a str);

macro_rules! sample {
    ($name:literal) => {
        (concat!("data/sample-", $name), include_str!(concat!("../../../data/sample-", $name)))
    };
}

const FIRST_RECIPE: &str = include_str!("../../../adapters/lora.toml");

#[derive(Args)]
pub struct InitArgs {
    /// The folder to write into
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// Your rows: a file, a glob, a folder or a Hub data set [default: a small sample]
    #[arg(long, value_name = "PATH")]
    data: Option<PathBuf>,
    /// The base model: a Hub id or a folder [default: a small one that suits the task]
    #[arg(long, value_name = "ID")]
    model: Option<PathBuf>,
    /// sft, dpo, orpo, kto, grpo, distill, reward, classify, regress, multi_label, token_classify or embed [default: by the columns]
    #[arg(long, value_name = "TASK")]
    task: Option<String>,
    /// A further setting to write into the recipe, such as data.encoding=windows-1251
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl InitArgs {
    fn settings(&self) -> Result<Layers> {
        let mut layers = Layers::default();
        if let Some(task) = &self.task {
            layers.imply("train.task", Path::new("--task"), &task.replace('-', "_"));
        }
        for (key, flag, path) in
            [("model.name_or_path", "--model", &self.model), ("data.train", "--data", &self.data)]
        {
            if let Some(path) = path {
                layers.imply(key, Path::new(flag), &path.to_string_lossy());
            }
        }
        for assignment in &self.set {
            layers.set(assignment)?;
        }
        Ok(layers)
    }
}

pub fn run(arguments: &InitArgs) -> Result<()> {
    let folder = &arguments.dir;
    if folder.exists() && !folder.is_dir() {
        let hint = format!("give a folder; if it holds your rows: peft init --data {}", shell_word(folder));
        return Err(Error::input(format!("{} is a file", folder.display()), hint));
    }
    let settings = arguments.settings()?;
    if settings.keys().next().is_none() {
        write(folder, &[(USUAL_RECIPE, FIRST_RECIPE), sample!("train.jsonl"), sample!("eval.jsonl")])?;
    } else if settings.has("data.train") {
        let draft = for_own_data(folder, settings)?;
        write(folder, &[(USUAL_RECIPE, &draft.to_string())])?;
        print(draft.summary())?;
    } else {
        let (draft, sample) = for_sample(folder, settings)?;
        write(folder, &[(USUAL_RECIPE, &draft.to_string()), sample])?;
    }
    let enter =
        if folder == Path::new(".") { String::new() } else { format!("cd {} && ", shell_word(folder)) };
    print(format_args!("next: {enter}peft train\n"))
}

fn for_own_data(folder: &Path, settings: Layers) -> Result<Draft> {
    let given = settings.resolve()?;
    let Some(source) = given.data.train.0.first().cloned() else {
        return Err(given.error("data.train", "names no rows", "give them with --data PATH"));
    };
    let mut survey = survey(&given.for_source("data.train", &source), &source).map_err(with_way_to_set)?;
    // What suits the first source's columns would be wrong for the others.
    if given.data.train.0.len() > 1 {
        survey.settings.clear();
    }
    let draft = proposal::draft(&with_paths_for(folder, given), &survey);
    try_out(&draft.recipe()?).map_err(with_way_to_set)?;
    Ok(draft)
}

fn for_sample(folder: &Path, settings: Layers) -> Result<(Draft, File<'static>)> {
    let mut given = settings.resolve()?;
    let sample = match given.train.task {
        Task::Sft | Task::Distill => sample!("train.jsonl"),
        Task::Dpo | Task::Orpo | Task::Reward => sample!("pairs.jsonl"),
        Task::Kto => sample!("verdicts.jsonl"),
        Task::Grpo => sample!("sums.jsonl"),
        Task::Classify => sample!("moods.jsonl"),
        Task::Regress => sample!("stars.jsonl"),
        Task::MultiLabel => sample!("topics.jsonl"),
        Task::TokenClassify => sample!("entities.conll"),
        Task::Embed => sample!("matches.jsonl"),
    };
    let (name, contents) = sample;
    // Nothing is written into `folder` before the recipe is known to be good.
    let scratch = tempfile::tempdir().map_err(|cause| Error::unwritable(&std::env::temp_dir(), cause))?;
    let copy = scratch.path().join(files::data_names::file_name(name));
    files::write(&copy, contents)?;
    let survey = survey(&given, &Source::at(&copy.to_string_lossy()))?;
    given = with_paths_for(folder, given);
    given.data.train.0 = vec![Source::at(name)];
    let draft = proposal::draft(&given, &survey);
    draft.recipe()?.check().map_err(with_way_to_set)?;
    Ok((draft, sample))
}

/// The recipe is used from its own folder, while the flags' paths count from the current one.
fn with_paths_for(folder: &Path, given: Recipe) -> Recipe {
    if folder == Path::new(".") {
        return given;
    }
    let mut recipe = given.with_absolute_paths();
    recipe.train.output_dir = given.train.output_dir;
    let model = Path::new(&given.model.name_or_path);
    if let Some(path) = std::path::absolute(model).ok().filter(|path| path.exists()) {
        recipe.model.name_or_path = path.to_string_lossy().into_owned();
    }
    recipe
}

/// Reads every row as training would. It loads no weights.
fn try_out(recipe: &Recipe) -> Result<()> {
    recipe.check()?;
    let mut base = match Base::open(recipe) {
        Ok(base) => base,
        // The recipe may be meant for another machine, or for when the network is back.
        Err(error) if !Path::new(&recipe.model.name_or_path).exists() => {
            tracing::warn!("the rows are not tried, because the model is not at hand: {error}");
            return Ok(());
        }
        Err(error) => return Err(error),
    };
    base.check_task(recipe)?;
    let tokenizer = load_tokenizer(recipe, &mut base, recipe.lora.init_from.as_deref())?;
    bundle::loader(recipe, &base, &tokenizer)?.both().map(drop)
}

/// A hint that names a key speaks of a recipe, and there is none yet.
fn with_way_to_set(error: Error) -> Error {
    let names_key =
        |hint: &&str| ["`data.", "[data]", "`train.", "`score."].iter().any(|key| hint.contains(key));
    match error.hint().filter(names_key) {
        Some(hint) => {
            let hint = format!("{hint}\n`peft init` takes any such setting as --set SECTION.KEY=VALUE");
            error.with_hint(hint)
        }
        None => error,
    }
}

fn write(folder: &Path, contents: &[File]) -> Result<()> {
    for (name, text) in contents {
        let path = folder.join(name);
        if path.exists() && std::fs::read(&path).ok().as_deref() != Some(text.as_bytes()) {
            let cause = format!("{} exists already, with other contents", path.display());
            return Err(Error::input(cause, "move it away, or give another folder: `peft init DIR`"));
        }
    }
    for (name, text) in contents {
        let path = folder.join(name);
        files::create_folder(path.parent().unwrap_or(folder))?;
        files::write(&path, text)?;
        print(format_args!("wrote {}\n", path.strip_prefix(".").unwrap_or(&path).display()))?;
    }
    Ok(())
}
