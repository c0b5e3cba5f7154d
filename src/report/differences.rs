//! The settings in which several runs differ, and those that they share.

use std::collections::BTreeSet;
use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use super::compared_run::ComparedRun;
use super::numbers;
use crate::config::{NAMING_KEYS, SECTIONS};

const UNSET: &str = "not set";

#[derive(Serialize)]
pub struct Differences {
    differing: Vec<Difference>,
    shared: Vec<(String, String)>,
}

#[derive(Serialize)]
struct Difference {
    key: String,
    /// Each distinct value, with the places of the runs that have it. The commonest comes last.
    values: Vec<(String, Vec<usize>)>,
}

impl Differences {
    /// A run whose recipe is lost has no say.
    pub fn of(runs: &[ComparedRun]) -> Self {
        let with_recipe = Vec::from_iter(runs.iter().enumerate().filter(|(_, run)| !run.settings.is_empty()));
        let keys = BTreeSet::from_iter(runs.iter().flat_map(|run| run.settings.keys()));
        let mut keys = Vec::from_iter(keys.into_iter().filter(|key| !NAMING_KEYS.contains(&key.as_str())));
        keys.sort_by_key(|key| {
            SECTIONS.iter().position(|section| key.starts_with(section)).unwrap_or(SECTIONS.len())
        });
        let mut differing = Vec::new();
        let mut shared = Vec::new();
        for key in keys {
            let mut values: Vec<(Option<&Value>, Vec<usize>)> = Vec::new();
            for (place, run) in &with_recipe {
                let own = run.settings.get(key);
                match values.iter_mut().find(|(known, _)| *known == own) {
                    Some((_, places)) => places.push(*place),
                    None => values.push((own, vec![*place])),
                }
            }
            let mut values = Vec::from_iter(values.into_iter().map(|(value, places)| (shown(value), places)));
            if let [(value, _)] = &values[..] {
                shared.push((key.clone(), value.clone()));
                continue;
            }
            values.sort_by_key(|(_, places)| places.len());
            drop_common_folder(values.iter_mut().map(|(value, _)| value).collect());
            differing.push(Difference { key: key.clone(), values });
        }
        Self { differing, shared }
    }
}

fn shown(value: Option<&Value>) -> String {
    match value {
        Some(Value::String(text)) if text.is_empty() => "\"\"".to_owned(),
        Some(value) => numbers::setting(value),
        None => UNSET.to_owned(),
    }
}

/// A recipe's paths are absolute, and mostly differ only at their ends.
fn drop_common_folder(mut values: Vec<&mut String>) {
    values.retain(|value| Path::new(value).is_absolute());
    let paths = Vec::from_iter(values.iter().map(|value| Path::new(value.as_str()).to_owned()));
    let [first, _, ..] = &paths[..] else { return };
    let is_common = |folder: &&Path| paths.iter().all(|path| path.starts_with(folder) && path != folder);
    let Some(common) = first.ancestors().find(is_common).filter(|common| common.parent().is_some()) else {
        return;
    };
    for (value, path) in values.into_iter().zip(&paths) {
        *value = Path::new("…").join(path.strip_prefix(common).unwrap_or(path)).display().to_string();
    }
}
