//! Finds a head's classes in the training rows, and refuses those that no head could learn.

use crate::config::{Recipe, Task};
use crate::data::example::{Example, Target};
use crate::data::layout::{discover_classes, discover_tags};
use crate::data::store::Examples;
use crate::error::{Result, quoted};

pub fn discover(recipe: &Recipe, train: &Examples) -> Result<Vec<String>> {
    let given: Vec<_> =
        train.summary().labels.iter().map(|(label, row_id)| (label, train.locate(*row_id))).collect();
    let task = recipe.train.task;
    let classes = match task {
        Task::Classify => discover_classes(&given, train.len())?,
        _ => discover_tags(&given, task == Task::TokenClassify)?,
    };
    if classes.is_empty() {
        return Err(recipe.error("data.train", "has no tag at all", "name the tags' column in `data.label`"));
    }
    let has_one_tag = |row: Example| matches!(row.target(), Target::Tags(tags) if tags.len() == 1);
    if task == Task::MultiLabel && classes.len() > 1 && train.iter().all(has_one_tag) {
        let hint = "set `train.task` to \"classify\"; or else set tags apart by commas, or list them in `data.labels`";
        return Err(recipe.error("data.train", "has exactly one tag in each row", hint));
    }
    let has_all_tags =
        |row: Example| matches!(row.target(), Target::Tags(tags) if tags.len() == classes.len());
    if task == Task::MultiLabel && classes.len() > 1 && train.iter().all(has_all_tags) {
        let cause = format!("has all of the tags {:.200} in each row", quoted(&classes));
        return Err(recipe.error("data.train", cause, "give the tags' names, or flags as true and false"));
    }
    if classes.len() < 2 {
        let hint = "add rows of another class, or name the right column in `data.label`";
        return Err(recipe.error("data.train", format!("has only the label {}", quoted(&classes)), hint));
    }
    tracing::info!("{} classes: {:.300}", classes.len(), quoted(&classes));
    Ok(classes)
}
