//! The paths in a recipe, which count from the folder where the command started.

use std::path::{Component, Path, PathBuf};

use toml::Value;

use super::recipe::Recipe;

/// The keys that name what a run reads, besides its base.
pub(super) const INPUT_KEYS: [&str; 4] = ["lora.init_from", "data.train", "data.eval", "data.chat_template"];

impl Recipe {
    /// The same recipe, for a command that starts in any folder.
    pub fn with_absolute_paths(&self) -> Self {
        let mut recipe = self.clone();
        let Ok(here) = std::env::current_dir() else { return recipe };
        if !recipe.score.command.is_empty() {
            recipe.score.command_dir.get_or_insert_default();
        }
        let paths = [
            &mut recipe.lora.init_from,
            &mut recipe.data.chat_template,
            &mut recipe.train.logging_dir,
            &mut recipe.score.command_dir,
        ];
        for path in paths.into_iter().flatten() {
            *path = here.join(&path).components().collect();
        }
        recipe.train.output_dir = here.join(&recipe.train.output_dir).components().collect();
        for source in recipe.data.train.0.iter_mut().chain(&mut recipe.data.eval.0) {
            if source.on_hub().is_none() {
                source.set_path(pattern_under(&here, source.path()));
            }
        }
        recipe
    }
}

/// The path or the glob `given`, under `folder`.
fn pattern_under(folder: &Path, given: &str) -> String {
    let mut folder = folder.to_owned();
    if !folder.join(given).exists() {
        folder = folder.components().map(escaped).collect();
    }
    folder.join(given).components().collect::<PathBuf>().to_string_lossy().into_owned()
}

/// A pattern that matches only this part of a path. The `?` in a drive such as `\\?\C:` is no wildcard.
fn escaped(part: Component) -> PathBuf {
    match part {
        Component::Normal(name) => glob::Pattern::escape(&name.to_string_lossy()).into(),
        other => other.as_os_str().into(),
    }
}

/// Makes the paths in `value` count from `folder`, where they name something there.
pub(super) fn rebase(value: &mut Value, folder: &Path) {
    match value {
        Value::String(given) => {
            let under = pattern_under(folder, given);
            if Path::new(&under).exists() || glob::glob(&under).is_ok_and(|mut found| found.next().is_some())
            {
                *given = under;
            }
        }
        Value::Array(values) => values.iter_mut().for_each(|value| rebase(value, folder)),
        _ => {}
    }
}
