//! PEFT's ways to leave out some of what `target_modules` means. Only adapters that are loaded have them.

use serde::Deserialize;

use super::module::Module;
use super::targets::{ends_with, paths_of, whole_matches};
use crate::config::Targets;
use crate::error::Result;

#[derive(Debug, Clone, Deserialize)]
#[serde(untagged, expecting = "`layers_to_transform` and `layers_pattern` take one value or a list")]
enum OneOrMore<T> {
    One(T),
    More(Vec<T>),
}

fn listed<T>(given: &Option<OneOrMore<T>>) -> &[T] {
    match given {
        Some(OneOrMore::One(one)) => std::slice::from_ref(one),
        Some(OneOrMore::More(list)) => list,
        None => &[],
    }
}

#[derive(Debug, Clone, Default, Deserialize)]
pub(super) struct TargetFilters {
    exclude_modules: Option<Targets>,
    layers_to_transform: Option<OneOrMore<usize>>,
    layers_pattern: Option<OneOrMore<String>>,
}

impl TargetFilters {
    pub fn apply(&self, targets: &Targets, selected: &mut Vec<&Module>) -> Result<()> {
        match &self.exclude_modules {
            Some(Targets::Names(names)) => {
                selected.retain(|module| !names.iter().any(|name| ends_with(&module.path, name)));
            }
            Some(Targets::Pattern(pattern)) => {
                let mut is_excluded =
                    whole_matches(pattern, "fix `exclude_modules`", paths_of(selected))?.into_iter();
                selected.retain(|_| is_excluded.next() == Some(false));
            }
            None => {}
        }
        // A whole path is a target in any layer.
        if let (Targets::Names(names), layers @ [_, ..]) = (targets, listed(&self.layers_to_transform)) {
            let is_chosen = |path: &str| self.layer_of(path).is_some_and(|layer| layers.contains(&layer));
            selected.retain(|module| names.contains(&module.path) || is_chosen(&module.path));
        }
        Ok(())
    }

    fn layer_of(&self, path: &str) -> Option<usize> {
        let number = path.split('.').find(|part| part.parse::<usize>().is_ok())?;
        let (list, _) = path.split_once(&format!(".{number}."))?;
        let patterns = listed(&self.layers_pattern);
        let is_meant =
            patterns.iter().all(String::is_empty) || patterns.iter().any(|name| ends_with(list, name));
        number.parse().ok().filter(|_| is_meant)
    }
}
