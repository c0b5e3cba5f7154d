//! Recipes from the YAML files of other trainers.
//!
//! A trainer's module reads [`keys::Keys`] into a [`draft::Draft`]. Each key is translated, listed or refused.

mod axolotl;
mod chat_formats;
mod draft;
mod grpo;
mod jinja;
mod keys;
mod llama_factory;
mod messages;
mod model;
mod recipe_text;
mod sources;
mod training_arguments;
mod trl;
mod yaml;

use std::path::Path;

use self::draft::Draft;
use self::keys::{Keys, Remark};
use crate::config::{Layers, Task};
use crate::error::{Error, Result};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Trainer {
    Axolotl,
    LlamaFactory,
    Trl,
}

/// Each trainer with keys that the others do not have.
const SIGNS: [(Trainer, &str); 3] = [
    (Trainer::Axolotl, "base_model"),
    (
        Trainer::LlamaFactory,
        "stage finetuning_type dataset dataset_dir template cutoff_len lora_rank lora_target train_dataset",
    ),
    (Trainer::Trl, "dataset_name use_peft"),
];

impl Trainer {
    pub fn name(self) -> &'static str {
        match self {
            Self::Axolotl => "Axolotl",
            Self::LlamaFactory => "LLaMA-Factory",
            Self::Trl => "TRL",
        }
    }
}

/// What the user says where the file does not.
pub struct Choices<'a> {
    pub trainer: Option<Trainer>,
    /// TRL's command.
    pub task: Option<&'a str>,
    /// The built-in metrics that are GRPO's rewards.
    pub rewards: &'a [String],
    /// Where the chat template is to be written, if the recipe needs one.
    pub template_path: &'a Path,
}

pub struct Imported {
    pub trainer: Trainer,
    pub recipe: String,
    pub chat_template: Option<String>,
    /// Lines on what differs, and on the keys that have no effect.
    pub remarks: Vec<String>,
}

pub fn import(file: &Path, choices: &Choices) -> Result<Imported> {
    let mut keys = Keys::default();
    keys.add(file, "", &yaml::read(file)?);
    let trainer = match choices.trainer {
        Some(trainer) => trainer,
        None => recognize(&keys, file)?,
    };
    if choices.task.is_some() && trainer != Trainer::Trl {
        let cause = format!("`--task` is for TRL, and a config of {} names its own task", trainer.name());
        return Err(Error::input(cause, "remove the flag"));
    }
    let mut draft = Draft::new(file);
    match trainer {
        Trainer::Axolotl => axolotl::translate(&mut keys, &mut draft, choices.rewards),
        Trainer::LlamaFactory => llama_factory::translate(&mut keys, &mut draft),
        Trainer::Trl => trl::translate(&mut keys, &mut draft, choices.task, choices.rewards)?,
    }
    if !choices.rewards.is_empty() && draft.task != Task::Grpo {
        return Err(Error::input(
            format!("`--reward` is for GRPO, and this task is {}", draft.task),
            "remove the flag",
        ));
    }
    let mut chat_template = None;
    if let Some((template, from)) = draft.chat_template.take() {
        draft.set("data.chat_template", choices.template_path.display().to_string(), &from);
        chat_template = Some(template);
    }
    keys.refuse_unknown(trainer.name());
    keys.sort();
    check(&draft, &keys, trainer)?;
    Ok(Imported {
        trainer,
        recipe: recipe_text::render(&draft, &keys, trainer.name()),
        chat_template,
        remarks: recipe_text::remarks(&keys, trainer.name()),
    })
}

fn recognize(keys: &Keys, file: &Path) -> Result<Trainer> {
    let has_sign = |signs: &str| signs.split(' ').any(|key| keys.has(key));
    let mut fitting: Vec<_> =
        SIGNS.iter().filter(|(_, signs)| has_sign(signs)).map(|(trainer, _)| *trainer).collect();
    if fitting.is_empty() && keys.has("model_name_or_path") && keys.has("datasets") {
        fitting.push(Trainer::Trl);
    }
    let cause = match fitting[..] {
        [only] => return Ok(only),
        [] => "has no key that says which trainer it is for".to_owned(),
        _ => format!(
            "has keys of {}",
            fitting.iter().map(|trainer| trainer.name()).collect::<Vec<_>>().join(" and ")
        ),
    };
    let hint = "add `--trainer axolotl`, `--trainer llama-factory` or `--trainer trl`";
    Err(Error::input(format!("{} {cause}", file.display()), hint))
}

/// Fails with all refusals at once. The recipe's own checks name the line that a setting comes from.
fn check(draft: &Draft, keys: &Keys, trainer: Trainer) -> Result<()> {
    let place_of = |place: Option<String>| place.unwrap_or_else(|| draft.file.display().to_string());
    let mut faults = Vec::new();
    for Remark { key, place, text, .. } in &keys.refusals {
        faults.push(format!("{}: `{key}` {text}", place_of(place.clone())));
    }
    let mut settings: Vec<_> =
        draft.settings.iter().map(|setting| (setting.key, setting.value.clone(), &setting.from)).collect();
    for (key, sources) in [("data.train", &draft.train), ("data.eval", &draft.eval)] {
        if let Some(first) = sources.first() {
            let tables: Vec<_> = sources.iter().map(|source| source.table.clone()).collect();
            settings.push((key, tables.into(), &first.from));
        }
    }
    let describe = |error: Error| format!("{}; {}", error.cause(), error.hint().unwrap_or_default());
    let mut layers = Layers::default();
    for (key, value, from) in settings {
        // Resolving stops at its first fault, so each setting is tried alone.
        let mut alone = Layers::default();
        alone.push_text(key.to_owned(), place_of(keys.place(from)), &value.to_string());
        match alone.clone().resolve() {
            Ok(_) => layers = layers.then(alone),
            Err(error) => faults.push(describe(error)),
        }
    }
    if faults.is_empty() {
        match layers.resolve().and_then(|recipe| recipe.check()) {
            Ok(()) => return Ok(()),
            Err(error) => faults.push(describe(error)),
        }
    }
    let cause = format!("this config of {} cannot be imported:\n  {}", trainer.name(), faults.join("\n  "));
    Err(Error::input(cause, "change or remove these keys in a copy of the config, and import that"))
}
