//! Which task an adapter or a whole model serves, and the files that say so.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::names::{LABELS_FILE, TASK_FILE};
use crate::adapter::{self, Adapter};
use crate::config::{Recipe, Task};
use crate::data::tokenizer::TextFile;
use crate::error::Result;
use crate::files::{self, json_text, read_json};
use crate::model::{Architecture, Base, HeadKind, MODULES_FILE};

/// Several tasks have heads of one shape, and PEFT's files do not tell them apart.
#[derive(Serialize, Deserialize)]
struct StoredTask {
    task: Task,
}

/// What an adapter's folder and a merge have for a task that neither writes text nor picks one class.
pub fn task_files(task: Task, model: &Architecture) -> Result<Vec<TextFile<'static>>> {
    let mut texts = Vec::new();
    if !task.writes_text() && task != Task::Classify {
        texts.push((TASK_FILE, json_text(&StoredTask { task })?));
    }
    for (name, contents) in model.sentences.iter().flat_map(|sentences| sentences.files(model.hidden)) {
        texts.push((name, json_text(&contents)?));
    }
    Ok(texts.into_iter().map(|(name, text)| (name, text.into_bytes().into())).collect())
}

fn stored_task(folder: &Path) -> Result<Option<Task>> {
    let path = folder.join(TASK_FILE);
    if !path.is_file() {
        return Ok(None);
    }
    Ok(Some(read_json::<StoredTask>(&path)?.task))
}

/// The task of a head for rows that has so many `outputs`, where no file names it.
fn task_of_outputs(outputs: usize, base: &Base, asked: Task) -> Task {
    let problem = &base.config["problem_type"];
    match outputs {
        1 if asked == Task::Regress || problem == "regression" || base.architecture.is_encoder() => {
            Task::Regress
        }
        1 => Task::Reward,
        _ if problem == "multi_label_classification" || asked == Task::MultiLabel => Task::MultiLabel,
        _ => Task::Classify,
    }
}

/// Every language model counts as one of `Task::Sft`. The task that is `asked` for settles what the files leave open.
pub(super) fn task_of_adapter(folder: &Path, base: &Base, asked: Task) -> Result<Task> {
    if let Some(task) = stored_task(folder)? {
        return Ok(task);
    }
    let task_type = &read_json::<Value>(&folder.join(adapter::CONFIG_FILE))?["task_type"];
    if task_type == HeadKind::Token.task_type() {
        return Ok(Task::TokenClassify);
    }
    if task_type == HeadKind::Embedding.task_type() || folder.join(MODULES_FILE).is_file() {
        return Ok(Task::Embed);
    }
    Ok(match Adapter::label_count(folder, base.architecture.label_layer())? {
        None => Task::Sft,
        Some(_) if folder.join(LABELS_FILE).is_file() => Task::Classify,
        Some(outputs) => task_of_outputs(outputs, base, asked),
    })
}

/// The same, for the whole model in `folder`.
pub(super) fn task_of_model(folder: &Path, base: &Base, asked: Task) -> Result<Task> {
    if let Some(task) = stored_task(folder)? {
        return Ok(task);
    }
    Ok(match (base.stored_head(), base.classes()) {
        (Some(HeadKind::Token), _) => Task::TokenClassify,
        (_, Some(classes)) => task_of_outputs(classes.len(), base, asked),
        _ if asked == Task::Embed || folder.join(MODULES_FILE).is_file() => Task::Embed,
        _ => Task::Sft,
    })
}

/// Refuses to start from an adapter whose head is of another kind than the task's.
pub fn check_start(recipe: &Recipe, base: &Base) -> Result<()> {
    let asked = recipe.train.task;
    // An adapter that cannot be read is reported where it is loaded.
    let found = recipe.lora.init_from.as_ref().and_then(|folder| task_of_adapter(folder, base, asked).ok());
    let head_of = |task: Task| (HeadKind::of(task), task.has_classes());
    let Some(found) = found.filter(|found| head_of(*found) != head_of(asked)) else { return Ok(()) };
    let purpose = if found.writes_text() { "a language model".to_owned() } else { found.to_string() };
    let hint = "make a whole model of it with `peft merge`, and give that as `model.name_or_path`";
    Err(recipe.error(
        "lora.init_from",
        format!("is an adapter for {purpose}, whose head does not suit {asked}"),
        hint,
    ))
}

/// The names of the labels of the adapter in `folder`, if it has a head. PEFT stores none.
pub(super) fn classes_of(folder: &Path, base: &Base) -> Result<Option<Vec<String>>> {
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
