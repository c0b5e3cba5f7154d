//! The recipe of a run, or else the config of a PEFT adapter.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::numbers;
use crate::adapter::CONFIG_FILE;
use crate::config::Recipe;
use crate::error::Result;
use crate::files;
use crate::run::recipe::stored_recipe;
use crate::run::{RECIPE_FILE, combined};

/// These are listed even where they have their defaults.
const ESSENTIAL: [&str; 8] = [
    "model.quant",
    "lora.r",
    "lora.lora_alpha",
    "lora.target_modules",
    "train.task",
    "train.learning_rate",
    "train.lr_scheduler_type",
    "train.per_device_train_batch_size",
];

#[derive(Serialize)]
pub struct Settings {
    file: &'static str,
    text: String,
    /// Each section's keys and values that are worth a look.
    sections: Vec<(String, Vec<(String, String)>)>,
    /// The few that say what was trained.
    pub headline: Vec<String>,
}

impl Settings {
    /// A recipe is not checked, so that one of any release can be shown.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        match [RECIPE_FILE, CONFIG_FILE].map(|name| folder.join(name)) {
            [recipe, _] if recipe.exists() && !combined::is_combination(folder) => {
                Self::of_recipe(&recipe).map(Some)
            }
            [_, config] if config.exists() => Self::of_config(&config).map(Some),
            _ => Ok(None),
        }
    }

    fn of_recipe(path: &Path) -> Result<Self> {
        let text = files::read_text(path)?;
        let recipe = parse(&text, path)?;
        let defaults: BTreeMap<_, _> = Recipe::default().entries();
        let sections = recipe.as_object().into_iter().flatten().map(|(section, keys)| {
            let is_notable = |key: &str, value: &Value| {
                let key = format!("{section}.{key}");
                ESSENTIAL.contains(&key.as_str()) || defaults.get(&key) != Some(value)
            };
            (section.clone(), listed(keys.as_object(), is_notable))
        });
        let quant = Some(&recipe["model"]["quant"]).filter(|quant| *quant != "none").unwrap_or(&Value::Null);
        let headline = headline([
            ("", &recipe["model"]["name_or_path"]),
            ("", quant),
            ("", &recipe["train"]["task"]),
            ("rank ", &recipe["lora"]["r"]),
            ("learning rate ", &recipe["train"]["learning_rate"]),
        ]);
        Ok(Self { file: RECIPE_FILE, sections: sections.collect(), text, headline })
    }

    fn of_config(path: &Path) -> Result<Self> {
        let config: Value = files::read_json(path)?;
        let off = [Value::Null, json!(false), json!([]), json!({})];
        let sections = vec![(String::new(), listed(config.as_object(), |_, value| !off.contains(value)))];
        let headline = headline([
            ("", &config["base_model_name_or_path"]),
            ("", &config["task_type"]),
            ("rank ", &config["r"]),
            ("alpha ", &config["lora_alpha"]),
        ]);
        Ok(Self { file: CONFIG_FILE, text: files::read_text(path)?, sections, headline })
    }
}

fn parse(recipe: &str, path: &Path) -> Result<Value> {
    Ok(json!(recipe.parse::<toml::Table>().map_err(|cause| files::damaged(path, cause.message()))?))
}

/// The values of the recipe in `folder`, by keys such as `lora.r`.
pub fn entries(folder: &Path) -> Result<BTreeMap<String, Value>> {
    let path = folder.join(RECIPE_FILE);
    // The keys that an earlier release lacked get their defaults. A later release's recipe is taken as it is.
    let text =
        stored_recipe(folder).and_then(|recipe| recipe.to_toml()).or_else(|_| files::read_text(&path))?;
    let recipe = parse(&text, &path)?;
    let mut entries = BTreeMap::new();
    for (section, keys) in recipe.as_object().into_iter().flatten() {
        for (key, value) in keys.as_object().into_iter().flatten() {
            entries.insert(format!("{section}.{key}"), value.clone());
        }
    }
    Ok(entries)
}

fn listed(
    keys: Option<&Map<String, Value>>,
    is_kept: impl Fn(&str, &Value) -> bool,
) -> Vec<(String, String)> {
    let kept = keys.into_iter().flatten().filter(|(key, value)| is_kept(key, value));
    kept.map(|(key, value)| (key.clone(), numbers::setting(value))).collect()
}

fn headline<const N: usize>(facts: [(&str, &Value); N]) -> Vec<String> {
    let known = facts.into_iter().filter(|(_, value)| !value.is_null());
    known.map(|(label, value)| format!("{label}{}", numbers::setting(value))).collect()
}
