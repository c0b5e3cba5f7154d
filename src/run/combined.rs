//! The folder of an adapter that is the weighted sum of others.

use std::path::{Path, PathBuf};

use serde_json::json;
use toml::{Table, Value};

use super::bundle::Bundle;
use super::model_card::fenced;
use super::names::{BASE_FILE, LABELS_FILE, MODEL_CARD_FILE, PROMPTING_FILE, RECIPE_FILE};
use super::origin::{Origin, public_name};
use super::recipe::stored_text;
use super::{head, served};
use crate::adapter::{self, Adapter};
use crate::config::{self, Layers, NAMING_KEYS, QUANT_KEY, Recipe};
use crate::data::{Prompting, Tokenizer};
use crate::error::{Error, Result};
use crate::files::{self, Owned};

const RECIPE_HEADING: &str =
    "# Written by `peft combine`: the base, and what the adapters' runs have in common.";
const MODEL_KEYS: [&str; 6] =
    ["name_or_path", "revision", "gguf_file", "quant", "double_quant", "additional_tokens"];

/// One of the adapters that are added up.
pub struct Source {
    pub folder: PathBuf,
    pub bundle: Bundle,
    pub weight: f64,
    /// Whether the command, and not the run, has set its `model.quant`.
    pub has_chosen_quant: bool,
}

impl Source {
    pub fn open(folder: &Path, weight: f64, overrides: Layers) -> Result<Self> {
        let has_chosen_quant = overrides.has(QUANT_KEY);
        let bundle = Bundle::open(folder, Layers::default(), overrides)?;
        Ok(Self { folder: folder.to_owned(), bundle, weight, has_chosen_quant })
    }
}

pub struct Combination<'a> {
    /// There is at least one. The base, the task and the labels are those of the first.
    pub sources: &'a [Source],
    pub adapter: &'a Adapter,
    pub model: config::Model,
    pub tokenizer: &'a Tokenizer,
    pub prompting: Prompting,
}

/// Whether the recipe in `folder` is that of a sum, and so does not describe the adapter.
pub fn is_combination(folder: &Path) -> bool {
    files::read_text(&folder.join(RECIPE_FILE)).is_ok_and(|text| text.starts_with(RECIPE_HEADING))
}

impl Combination<'_> {
    /// `output` is absent or empty. The adapter appears there whole or not at all.
    pub fn write(&self, output: &Path) -> Result<()> {
        let Bundle { base, task, classes, .. } = &self.sources[0].bundle;
        let mut texts = served::adapter_files(self.tokenizer, &self.prompting, task.writes_text())?;
        texts.extend(head::task_files(*task, &base.architecture)?);
        Owned::open(output)?.write(&[adapter::CONFIG_FILE], |folder| {
            for (name, contents) in texts {
                files::write_in(folder, name, contents)?;
            }
            files::write_json(&folder.join(PROMPTING_FILE), &self.prompting)?;
            if !classes.is_empty() {
                files::write_json(&folder.join(LABELS_FILE), classes)?;
            }
            if let Some(origin) = self.origin()? {
                files::write_json(&folder.join(BASE_FILE), &origin)?;
            }
            files::write(&folder.join(RECIPE_FILE), self.recipe()?)?;
            files::write(&folder.join(MODEL_CARD_FILE), self.model_card())?;
            let named = (&*public_name(base), base.files.commit());
            let tensors = |name: &str, shape: &[usize]| base.floats(name, shape);
            self.adapter.save(
                folder,
                named,
                base.architecture.head.task_type(),
                (&base.grown_tables(), &tensors),
            )
        })
    }

    /// The first record of the base. Where the bases may differ, only the first adapter's describes the sum's.
    fn origin(&self) -> Result<Option<Origin>> {
        let witnesses = if self.model.allow_other_base { &self.sources[..1] } else { self.sources };
        for source in witnesses {
            if let Some(origin) = Origin::read(&source.folder)? {
                return Ok(Some(origin.held_as(&self.model)));
            }
        }
        Ok(None)
    }

    fn recipe(&self) -> Result<String> {
        let files = &self.sources[0].bundle.base.files;
        let mut recipe = Recipe::default();
        recipe.model = self.model.clone();
        recipe.model.name_or_path = files.name();
        match files.commit() {
            Some(commit) => recipe.model.revision = commit.to_owned(),
            // The name of a local GGUF file is a part of its path.
            None => recipe.model.gguf_file = None,
        }
        let mut model = Table::try_from(&recipe.model).map_err(Error::failure)?;
        model.retain(|key, _| MODEL_KEYS.contains(&key));

        let mut sections = Table::from_iter([("model".to_owned(), Value::Table(model))]);
        let runs: Option<Vec<Recipe>> =
            self.sources.iter().map(|source| source.bundle.run_recipe()).collect();
        if let Some(runs) = runs {
            sections.extend(shared_settings(&runs)?);
        }
        Ok(format!("{RECIPE_HEADING}\n\n{}", toml::to_string(&sections).map_err(Error::failure)?))
    }

    /// It holds no row and no private path.
    fn model_card(&self) -> String {
        let Bundle { base, task, .. } = &self.sources[0].bundle;
        let base_name = json!(public_name(base));
        // The Hub rejects a card whose `base_model` is not one of its ids.
        let base_model = base.files.commit().map_or(String::new(), |_| format!("base_model: {base_name}\n"));
        let term = |source: &Source| {
            let whole = source.folder.canonicalize().unwrap_or_else(|_| source.folder.clone());
            format!(
                "{} × {}",
                source.weight as f32,
                json!(whole.file_name().unwrap_or_default().to_string_lossy())
            )
        };
        let terms = Vec::from_iter(self.sources.iter().map(term));
        let command = if task.writes_text() {
            r#"generate --from . --prompt "Hello""#
        } else {
            "predict --from . --input rows.jsonl"
        };
        format!(
            "---
{base_model}library_name: peft
tags:
- lora
- merge
---

# A combined LoRA adapter

`peft combine` made it from the weighted sum of these adapters' updates:

{terms}
It has {weights} weights, and belongs to the base model {base_name}, {held}. Run these from this folder.

```sh
peft {command}
peft merge --from . --output merged
```

`{RECIPE_FILE}` has local paths, so do not publish it.
",
            terms = fenced("text", &terms.join("\n")),
            weights = self.adapter.trained_weights(),
            held = if base.is_prequantized { base.as_held() } else { self.model.quant.as_held() },
        )
    }
}

/// The settings for reading and scoring rows that all `runs` have alike.
fn shared_settings(runs: &[Recipe]) -> Result<Table> {
    let mut tables = Vec::new();
    for run in runs {
        tables.push(stored_text(run)?.parse::<Table>().map_err(Error::failure)?);
    }
    // This gives the keys of a section that all have alike, and the names of the others.
    let compare = |name: &str| {
        let sections = Vec::from_iter(tables.iter().map(|table| table.get(name).and_then(Value::as_table)));
        let mut alike = Table::new();
        let mut differing = Vec::new();
        for (key, value) in sections.iter().flatten().copied().flatten() {
            if sections.iter().all(|section| section.and_then(|own| own.get(key)) == Some(value)) {
                alike.insert(key.clone(), value.clone());
            } else {
                differing.push(key.as_str());
            }
        }
        (alike, differing)
    };
    let (mut data, other_data) = compare("data");
    let (mut train, other_train) = compare("train");
    let (score, other_scores) = compare("score");
    let has_one_task = !other_train.contains(&"task");
    train.retain(|key, _| has_one_task && !NAMING_KEYS.contains(&format!("train.{key}").as_str()));

    // With some of their settings missing, the evaluation rows would be read as no run has read them.
    let reads_alike = other_data.iter().all(|key| *key == "train") && has_one_task;
    if !reads_alike {
        data.remove("eval");
    }
    // One run may have trained on the rows that another held out.
    if !reads_alike || !other_data.is_empty() || other_train.contains(&"seed") {
        data.remove("eval_fraction");
    }
    let mut sections = vec![("data", data), ("train", train)];
    if other_scores.is_empty() && !score.is_empty() {
        sections.push(("score", score));
    }
    Ok(sections.into_iter().map(|(name, keys)| (name.to_owned(), Value::Table(keys))).collect())
}
