//! The arguments that give a command its recipe.

use std::path::{Path, PathBuf};

use clap::Args;

use crate::config::{BASE_KEYS, Layers, Recipe};
use crate::error::{Error, Result};
use crate::files::shell_word;
use crate::run::{RECIPE_FILE, recipe};

pub const USUAL_RECIPE: &str = "lora.toml";

#[derive(Args)]
pub struct RecipeArgs {
    /// The recipe; a bare name is also looked up in adapters/ [default: lora.toml]
    #[arg(value_name = "FILE")]
    file: Option<PathBuf>,
    /// Another way to give FILE
    #[arg(long, value_name = "FILE", conflicts_with = "file")]
    adapter: Option<PathBuf>,
    /// The base model: a Hub id or a folder. Together with --data, it needs no recipe
    #[arg(long, value_name = "ID")]
    model: Option<PathBuf>,
    /// The rows to train on, or for `eval` to evaluate on: a file, a glob, a folder or a Hub data set
    #[arg(long, value_name = "PATH")]
    data: Option<PathBuf>,
    /// More settings on top of the recipe; a bare name is also looked up in configs/
    #[arg(long, value_name = "FILE")]
    config: Vec<PathBuf>,
    /// One setting on top of those, such as lora.r=8
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl RecipeArgs {
    /// The recipe that the command names, if it names one.
    pub fn given_file(&self) -> Option<&Path> {
        self.file.as_deref().or(self.adapter.as_deref())
    }

    pub fn data(&self) -> Option<&Path> {
        self.data.as_deref()
    }

    /// The recipe's file, and all that comes after it.
    fn layers(&self) -> Result<(Layers, Layers)> {
        Ok((self.file_layers()?, self.later_layers("data.train")?))
    }

    pub fn file_layers(&self) -> Result<Layers> {
        let mut layers = self.read_file()?;
        // A revision and a file's name are those of the recipe's own model.
        if self.model.is_some() {
            layers.retain(|key| !BASE_KEYS.contains(&key));
        }
        Ok(layers)
    }

    fn read_file(&self) -> Result<Layers> {
        let usual = Path::new(USUAL_RECIPE);
        match self.given_file() {
            Some(folder) if folder.is_dir() => Err(not_a_recipe(folder)),
            Some(file) => recipe::read_given(file),
            // Another job's templates and evaluation rows would not suit this data.
            None if self.model.is_some() && self.data.is_some() => {
                if usual.exists() {
                    tracing::warn!(
                        "{USUAL_RECIPE} is not read beside --model and --data; to use it, name it"
                    );
                }
                Ok(Layers::default())
            }
            None if usual.exists() || Path::new("adapters").join(usual).exists() => recipe::read_given(usual),
            None => Err(Error::input(
                format!("there is no {USUAL_RECIPE} in the current folder"),
                "write one with `peft init --data PATH`; or name a recipe; or give both --model ID and --data PATH",
            )),
        }
    }

    /// `data_key` is the key that `--data` sets.
    pub fn later_layers(&self, data_key: &str) -> Result<Layers> {
        let mut later = Layers::default();
        for config in &self.config {
            later.file(config, "configs")?;
        }
        later.environment();
        if let Some(model) = &self.model {
            later.imply("model.name_or_path", Path::new("--model"), &model.to_string_lossy());
        }
        if let Some(data) = &self.data {
            later.imply(data_key, Path::new("--data"), &data.to_string_lossy());
        }
        for assignment in &self.set {
            later.set(assignment)?;
        }
        Ok(later)
    }

    pub fn recipe(&self) -> Result<Recipe> {
        let (file, later) = self.layers()?;
        file.then(later).resolve()
    }
}

/// The arguments of a command that writes a run or a sweep.
#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    recipe: RecipeArgs,
    /// The folder to write, in place of the recipe's train.output_dir
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
}

impl RunArgs {
    pub fn layers(&self) -> Result<(Layers, Layers)> {
        let (file, mut later) = self.recipe.layers()?;
        if let Some(folder) = &self.output {
            later.imply("train.output_dir", Path::new("--output"), &folder.to_string_lossy());
        }
        Ok((file, later))
    }

    pub fn recipe(&self) -> Result<Recipe> {
        let (file, later) = self.layers()?;
        file.then(later).resolve()
    }
}

fn not_a_recipe(folder: &Path) -> Error {
    let hint = if recipe::has_stored_recipe(folder) {
        format!("this run's recipe is {}", shell_word(folder.join(RECIPE_FILE)))
    } else {
        "name a TOML file; a model's folder goes after --model, and a folder of rows after --data".to_owned()
    };
    Error::input(format!("{} is a folder, not a recipe", folder.display()), hint)
}
