//! Merges recipe files, environment variables and `--set`, remembering where each setting came from.

pub mod grid;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use toml::de::DeTable;
use toml::{Table, Value};

use super::{Recipe, aliases, spelling};
use crate::error::{Error, Result, closest};
use crate::files::{line_at, read_text};

/// Names that other trainers give to our keys.
const OTHER_NAMES: &[(&str, &str)] = &[
    ("rank", "lora.r"),
    ("lora_r", "lora.r"),
    ("lr", "train.learning_rate"),
    ("batch_size", "train.per_device_train_batch_size"),
    ("micro_batch_size", "train.per_device_train_batch_size"),
    ("train_batch_size", "train.per_device_train_batch_size"),
    ("eval_batch_size", "train.per_device_eval_batch_size"),
    ("evaluation_strategy", "train.eval_strategy"),
    ("max_seq_length", "data.max_length"),
];

/// Keys whose values are paths, which no shell has expanded.
const PATH_KEYS: &[&str] = &[
    "model.name_or_path",
    "lora.init_from",
    "data.train",
    "data.eval",
    "data.chat_template",
    "train.output_dir",
];

#[derive(Clone)]
struct Setting {
    key: String,
    origin: String,
    value: Value,
    /// What is tried if `value` has the wrong type: a quoted number as a number, `--set`'s as text.
    other_readings: Vec<Value>,
}

/// Settings in the order given; later ones win.
#[derive(Clone, Default)]
pub struct Layers(Vec<Setting>);

impl Layers {
    /// Adds a file. A bare name that is not in the current folder is looked up in `folder`.
    pub fn file(&mut self, given: &Path, folder: &str) -> Result<()> {
        let path = find(given, folder)?;
        // A template of several lines must not depend on the system that saved it.
        let text = read_text(&path)?.replace("\r\n", "\n").replace('\r', "\n");
        let place = |offset| format!("{}:{}", path.display(), line_at(&text, offset));
        let invalid = |error: toml::de::Error| {
            let offset = error.span().map_or(0, |span| span.start);
            spelling::explain(error.message().trim_end(), &text, offset).at(place(offset))
        };
        let (spans, values) =
            (DeTable::parse(&text).map_err(invalid)?, text.parse::<Table>().map_err(invalid)?);
        let earlier = self.0.len();
        for (section, entries) in spans.get_ref() {
            let (name, value) = (section.get_ref(), &values[&**section.get_ref()]);
            let Some(entries) = entries.get_ref().as_table() else {
                self.push(name.to_string(), place(section.span().start), value.clone());
                continue;
            };
            for key in entries.keys() {
                self.push(format!("{name}.{key}"), place(key.span().start), value[&**key.get_ref()].clone());
            }
        }
        check_agreement(&self.0[earlier..])
    }

    /// Adds the variables named `PEFT_SECTION__KEY`.
    pub fn environment(&mut self) {
        let mut variables: Vec<_> = std::env::vars_os().collect();
        variables.sort();
        for (name, text) in variables {
            let name = name.to_string_lossy();
            if let Some((section, key)) = name.strip_prefix("PEFT_").and_then(|rest| rest.split_once("__")) {
                self.push_text(
                    format!("{section}.{key}").to_lowercase(),
                    name.to_string(),
                    &text.to_string_lossy(),
                );
            } else if let Some(meant) = variable_meant(&name) {
                tracing::warn!("{name} is ignored; did you mean {meant}, with two underscores?");
            }
        }
    }

    /// Adds `KEY=VALUE`.
    pub fn set(&mut self, assignment: &str) -> Result<()> {
        let malformed =
            || Error::input(format!("`--set {assignment}` has no value"), "write `--set SECTION.KEY=VALUE`");
        let (key, text) = assignment.split_once('=').ok_or_else(malformed)?;
        self.push_text(key.trim().to_owned(), "--set".to_owned(), text);
        Ok(())
    }

    /// Adds `KEY=VALUE` for the program itself, where `origin` says why.
    pub fn imply(&mut self, key: &str, origin: &Path, text: &str) {
        self.push(key.to_owned(), origin.display().to_string(), text.into());
    }

    /// Forgets the settings so far whose keys `keep` rejects.
    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|setting| keep(&setting.key));
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|setting| setting.key.as_str())
    }

    pub fn then(mut self, later: Self) -> Self {
        self.0.extend(later.0);
        self
    }

    fn push(&mut self, key: String, origin: String, value: Value) {
        let other_readings = spelling::other_readings(&value);
        self.push_readings(Setting { key, origin, value, other_readings });
    }

    /// Adds a value as a command line spells it.
    pub fn push_text(&mut self, key: String, origin: String, text: &str) {
        match text.parse() {
            Ok(Value::Datetime(_)) | Err(_) => self.push(key, origin, text.into()),
            // A data set's table with a wrong key is not the name of a file.
            Ok(table @ Value::Table(_)) if PATH_KEYS.contains(&key.as_str()) => self.push(key, origin, table),
            Ok(value) => {
                let other_readings = [vec![text.into()], spelling::other_readings(&value)].concat();
                self.push_readings(Setting { key, origin, value, other_readings });
            }
        }
    }

    /// A setting under one of Python's names becomes ours here, so that it overrides ours and is overridden.
    fn push_readings(&mut self, mut setting: Setting) {
        setting.key = setting.key.to_lowercase().replace(['-', ' '], "_");
        let Some(ours) = aliases::translate(&setting.key, &setting.value) else {
            return self.0.push(setting);
        };
        self.0.extend(ours.into_iter().map(|(key, value)| Setting {
            key: key.to_owned(),
            origin: format!("{} (as `{}`)", setting.origin, setting.key),
            value,
            other_readings: setting.other_readings.clone(),
        }));
    }

    pub fn resolve(mut self) -> Result<Recipe> {
        if let Some(Setting { origin, .. }) = self.take_sweep().first() {
            tracing::warn!("{origin}: [sweep] has no effect here; `peft sweep` reads it");
        }
        let known = Recipe::default().entries();
        let (mut unknown, mut meaningless) = (Vec::new(), Vec::new());
        for Setting { key, origin, value, .. } in
            self.0.iter().filter(|setting| !known.contains_key(&setting.key))
        {
            if let Some(remedy) = aliases::remedy(key, value) {
                meaningless.push(format!("\n  {origin}: `{key}`: {remedy}"));
            } else {
                let (cause, hint) = explain_unknown(key, &known);
                unknown.push(Error::input(cause, hint).at(origin));
            }
        }
        if !meaningless.is_empty() {
            let cause = format!("these settings have no meaning here:{}", meaningless.concat());
            unknown.push(Error::input(cause, "change or delete each, as its line says"));
        }
        if let Some(error) = unknown.into_iter().reduce(Error::and) {
            return Err(error);
        }
        let winners: BTreeMap<_, _> = self.0.iter().map(|setting| (setting.key.clone(), setting)).collect();
        let mut merged = Table::new();
        for setting in winners.values() {
            let mut value = setting.typed()?.clone();
            if PATH_KEYS.contains(&setting.key.as_str()) {
                spelling::normalize_paths(&mut value)
                    .map_err(|error| error.at(format!("{}: `{}`", setting.origin, setting.key)))?;
            }
            insert(&mut merged, &setting.key, value);
        }
        let mut recipe: Recipe = merged.try_into().map_err(Error::failure)?;
        recipe.origins = winners.into_iter().map(|(key, setting)| (key, setting.origin.clone())).collect();
        Ok(recipe)
    }
}

impl Setting {
    /// The reading of its value that fits its key. Each is tried alone, so that an error has one place.
    fn typed(&self) -> Result<&Value> {
        let fits = |value: &Value| {
            let mut alone = Table::new();
            insert(&mut alone, &self.key, value.clone());
            alone.try_into::<Recipe>()
        };
        let Err(error) = fits(&self.value) else { return Ok(&self.value) };
        self.other_readings.iter().find(|value| fits(value).is_ok()).ok_or_else(|| {
            let expected =
                error.message().rsplit_once("expected ").map_or(error.message(), |(_, expected)| expected);
            let expected = match expected.trim_end() {
                "usize" | "u64" => "a whole number that is not negative",
                "a nonzero usize" => "a whole number above 0",
                "i64" => "a whole number",
                "f64" => "a number",
                "a boolean" => "true or false",
                "string or table" | "path string" | "a string" => "text in quotes",
                other => other,
            };
            Error::input(format!("`{}` cannot be {}", self.key, self.value), format!("give {expected}"))
                .at(&self.origin)
        })
    }
}

/// One file may set a key under two names, but not to two values: neither line comes "later" to its reader.
fn check_agreement(settings: &[Setting]) -> Result<()> {
    for (at, one) in settings.iter().enumerate() {
        let differs =
            |other: &&Setting| other.key == one.key && !aliases::are_equal(&other.value, &one.value);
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

fn insert(recipe: &mut Table, key: &str, value: Value) {
    let (section, name) = key.split_once('.').unwrap_or_default();
    if let Value::Table(section) = recipe.entry(section).or_insert_with(|| Table::new().into()) {
        section.insert(name.to_owned(), value);
    }
}

fn explain_unknown(key: &str, known: &BTreeMap<String, serde_json::Value>) -> (String, String) {
    fn bare(key: &str) -> &str {
        key.rsplit('.').next().unwrap_or(key)
    }
    let name = bare(key).to_owned();
    let section = key.strip_suffix(bare(key)).unwrap_or_default();
    // Of equally good names, those in the same section come first.
    let mut keys: Vec<&str> = known.keys().map(String::as_str).collect();
    keys.sort_by_key(|known| !known.starts_with(section));
    let by_name = |name: &str| keys.iter().copied().find(|known| bare(known) == name);
    let meant = (OTHER_NAMES.iter().find(|(other, _)| *other == name).map(|(_, ours)| *ours))
        .or_else(|| by_name(&format!("lora_{name}")).filter(|_| section == "lora."))
        .or_else(|| by_name(closest(&name, keys.iter().map(|known| bare(known)))?))
        .or_else(|| keys.iter().copied().find(|known| name.len() > 3 && bare(known).contains(&name)));
    let neighbours: Vec<_> = keys.iter().filter_map(|known| known.strip_prefix(section)).collect();
    let hint = match meant {
        Some(meant) => format!("did you mean `{meant}`?"),
        None if section.is_empty() || neighbours.is_empty() => {
            "keys go under [model], [lora], [data] or [train]".to_owned()
        }
        None => format!("the keys of this section are {}", neighbours.join(", ")),
    };
    (format!("unknown key `{key}`"), hint)
}

fn find(given: &Path, folder: &str) -> Result<PathBuf> {
    let in_folder = Path::new(folder).join(given);
    match given.components().count() {
        1 if !given.exists() && in_folder.exists() => Ok(in_folder),
        1 if !given.exists() => Err(Error::input(
            format!("there is no {} in the current folder or in {folder}/", given.display()),
            "check the name; `peft init` writes a recipe to start from",
        )),
        _ => Ok(given.to_owned()),
    }
}
