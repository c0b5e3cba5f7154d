//! Gathers settings from recipe files, environment variables and `--set`, and merges them with figment.
//!
//! figment's own `Toml` and `Env` providers are not used: they know no line numbers, and they fix a value's type
//! before its key is known.

use std::path::{Path, PathBuf};

use figment::Figment;
use toml::de::DeTable;
use toml::{Table, Value};

use super::data::TEMPLATE_ARGUMENTS_KEY;
use super::recipe::Recipe;
use super::setting::{QUANT_KEY, Setting};
use super::sources::Source;
use super::{paths, spelling, template_arguments, unknown};
use crate::error::{Error, Result};
use crate::files::{data_names, line_at, read_text, shell_word};

/// Settings in the order given; later ones win.
#[derive(Clone, Default)]
pub struct Layers(Vec<Setting>);

impl Layers {
    /// Adds a file, and returns its path. A bare name that is not in the current folder is looked up in `folder`.
    pub fn file(&mut self, given: &Path, folder: &str) -> Result<PathBuf> {
        let path = find(given, folder)?;
        check_kind(&path)?;
        // A template of several lines must not depend on the system that saved it.
        let text = read_text(&path)?.replace("\r\n", "\n").replace('\r', "\n");
        let place = |offset| format!("{}:{}", path.display(), line_at(&text, offset));
        let invalid = |error: toml::de::Error| {
            let offset = error.span().map_or(0, |span| span.start);
            spelling::explain_syntax(error.message().trim_end(), &text, offset).at(place(offset))
        };
        let spans = DeTable::parse(&text).map_err(invalid)?;
        let values: Table = text.parse().map_err(invalid)?;

        let earlier = self.0.len();
        for (section, entries) in spans.get_ref() {
            let name: &str = section.get_ref();
            let Some(entries) = entries.get_ref().as_table() else {
                self.push(Setting::new(name, place(section.span().start), values[name].clone()));
                continue;
            };
            for key in entries.keys() {
                let value = values[name][key.get_ref().as_ref()].clone();
                self.push(Setting::new(&format!("{name}.{key}"), place(key.span().start), value));
            }
        }
        check_agreement(&self.0[earlier..])?;
        Ok(path)
    }

    /// Adds the variables named `PEFT_SECTION__KEY`.
    pub fn environment(&mut self) {
        let mut variables: Vec<_> = std::env::vars_os().collect();
        variables.sort();
        for (name, text) in variables {
            let name = name.to_string_lossy();
            if let Some((section, key)) = name.strip_prefix("PEFT_").and_then(|rest| rest.split_once("__")) {
                let key = format!("{section}.{}", key.replace("__", ".")).to_lowercase();
                self.push_text(key, name.to_string(), &text.to_string_lossy());
            } else if let Some(meant) = variable_meant(&name) {
                tracing::warn!("{name} is ignored; did you mean {meant}, with two underscores?");
            }
        }
    }

    /// Adds `KEY=VALUE`.
    pub fn set(&mut self, assignment: &str) -> Result<()> {
        let Some((key, text)) = assignment.split_once('=') else {
            let cause = format!("`--set {assignment}` has no value");
            return Err(Error::input(cause, "write `--set SECTION.KEY=VALUE`"));
        };
        self.push_text(key.trim().to_owned(), "--set".to_owned(), text);
        Ok(())
    }

    /// Adds `KEY=VALUE` for the program itself, where `origin` says why.
    pub fn imply(&mut self, key: &str, origin: &Path, text: &str) {
        self.push(Setting::new(key, origin.display().to_string(), text.into()));
    }

    /// Adds a value as a command line spells it.
    pub fn push_text(&mut self, key: String, origin: String, text: &str) {
        self.push(Setting::from_text(&key, origin, text));
    }

    pub(super) fn push(&mut self, setting: Setting) {
        self.0.extend(setting.without_alias());
    }

    /// Forgets the settings so far whose keys `keep` rejects.
    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|setting| keep(&setting.key));
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|setting| setting.key.as_str())
    }

    pub fn has(&self, key: &str) -> bool {
        self.winner(key).is_some()
    }

    /// The value of a key that is set to text.
    pub fn text_of(&self, key: &str) -> Option<&str> {
        self.winner(key)?.value.as_str()
    }

    /// Makes the paths of the data and of the starting adapter count from `folder`, where they are found there.
    pub fn rebase_inputs(&mut self, folder: &Path) {
        for setting in &mut self.0 {
            if paths::INPUT_KEYS.contains(&setting.key.as_str()) {
                paths::rebase(&mut setting.value, folder);
            }
        }
    }

    pub fn set_source(&mut self, key: &str, origin: &str, source: Source) -> Result<()> {
        self.push(Setting::new(key, origin.to_owned(), Value::try_from(source).map_err(Error::failure)?));
        Ok(())
    }

    /// Puts the layout of `source` in place of the settings that it replaces.
    pub fn read_like(&mut self, source: &Source) {
        self.retain(|key| !key.strip_prefix("data.").is_some_and(|name| source.replaces(name)));
        for (name, text) in &source.layout {
            let origin = format!("the source {}", source.path());
            self.push(Setting::new(&format!("data.{name}"), origin, text.as_str().into()));
        }
    }

    pub fn then(mut self, later: Self) -> Self {
        self.0.extend(later.0);
        self
    }

    /// Removes the settings of the `[sweep]` section, and returns them.
    pub(super) fn take_sweep(&mut self) -> Vec<Setting> {
        self.0.extract_if(.., |setting| setting.key.starts_with("sweep.")).collect()
    }

    pub fn resolve(mut self) -> Result<Recipe> {
        if let Some(Setting { origin, .. }) = self.take_sweep().first() {
            tracing::warn!("{origin}: [sweep] has no effect here; `peft sweep` reads it");
        }
        unknown::check_keys(&self.0)?;
        let is_auto = |setting: &Setting| {
            setting.key == QUANT_KEY
                && setting.value.as_str().is_some_and(|text| text.eq_ignore_ascii_case("auto"))
        };
        if self.winner(QUANT_KEY).is_some_and(is_auto) {
            self.retain(|key| key != QUANT_KEY);
        }
        self.0.retain(|setting| !is_auto(setting));
        let arguments: Vec<_> =
            self.0.extract_if(.., |setting| setting.key == TEMPLATE_ARGUMENTS_KEY).collect();
        let mut figment = Figment::new();
        for setting in &self.0 {
            figment = setting.merge_into(figment)?;
        }
        let mut recipe: Recipe = figment.extract().map_err(|error| self.explain(&error))?;
        for key in self.keys() {
            if let Some(metadata) = figment.find_metadata(key) {
                recipe.origins.insert(key.to_owned(), metadata.name.to_string());
            }
        }
        recipe.data.chat_template_kwargs = template_arguments::merge(&arguments)?;
        if let Some(last) = arguments.last() {
            recipe.origins.insert(TEMPLATE_ARGUMENTS_KEY.to_owned(), last.origin.clone());
        }
        // figment sorts a table's keys, but the first pattern that matches a module must win.
        recipe.lora.rank_pattern.sort_as(&self.table_keys("lora.rank_pattern"));
        recipe.lora.alpha_pattern.sort_as(&self.table_keys("lora.alpha_pattern"));
        recipe.settle_task_defaults();
        Ok(recipe)
    }

    fn winner(&self, key: &str) -> Option<&Setting> {
        self.0.iter().rfind(|setting| setting.key == key)
    }

    /// The keys of the table that `key` is set to, in the order in which they were written.
    fn table_keys(&self, key: &str) -> Vec<&str> {
        match self.winner(key) {
            Some(Setting { value: Value::Table(table), .. }) => table.keys().map(String::as_str).collect(),
            _ => Vec::new(),
        }
    }

    fn explain(&self, error: &figment::Error) -> Error {
        if let [section, name, ..] = &error.path[..]
            && let Some(setting) = self.winner(&format!("{section}.{name}"))
        {
            return setting.explain(error);
        }
        Error::failure(error)
    }
}

/// Refuses a file whose name shows that it is no recipe.
fn check_kind(path: &Path) -> Result<()> {
    let word = shell_word(path);
    let (kind, hint) = match data_names::extension(&path.to_string_lossy()).as_str() {
        "yaml" | "yml" => {
            ("YAML", format!("if it is of Axolotl, LLaMA-Factory or TRL, translate it: peft import {word}"))
        }
        "csv" | "tsv" | "jsonl" | "parquet" => {
            ("data", format!("write a recipe for it: peft init --data {word}"))
        }
        _ => return Ok(()),
    };
    Err(Error::input(format!("{} is {kind}, but a recipe is TOML", path.display()), hint))
}

/// One file may set a key under two names, but not to two values: neither line comes "later" to its reader.
fn check_agreement(settings: &[Setting]) -> Result<()> {
    for (at, one) in settings.iter().enumerate() {
        let differs = |other: &&Setting| {
            other.key == one.key && other.entry == one.entry && !spelling::are_equal(&other.value, &one.value)
        };
        if let Some(other) = settings[..at].iter().find(differs) {
            let cause =
                format!("`{}` is {} here, and {} at {}", one.key, one.value, other.value, other.origin);
            return Err(Error::input(cause, "keep one of them").at(&one.origin));
        }
    }
    Ok(())
}

/// The variable of the key that `name` spells with one underscore. Other programs have `PEFT_` variables too.
fn variable_meant(name: &str) -> Option<String> {
    let (section, key) = name.strip_prefix("PEFT_")?.split_once('_')?;
    let is_key = Recipe::default().entries().contains_key(&format!("{section}.{key}").to_lowercase());
    is_key.then(|| format!("PEFT_{section}__{key}"))
}

fn find(given: &Path, folder: &str) -> Result<PathBuf> {
    let is_bare_name = given.components().count() == 1;
    if !is_bare_name || given.exists() {
        return Ok(given.to_owned());
    }
    let in_folder = Path::new(folder).join(given);
    if in_folder.exists() {
        return Ok(in_folder);
    }
    Err(Error::input(
        format!("there is no {} in the current folder or in {folder}/", given.display()),
        "check the name; `peft init` writes a recipe to start from",
    ))
}
