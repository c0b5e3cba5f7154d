//! The settings of a command that takes a run, and no recipe.

use crate::config::Layers;
use crate::error::{Error, Result};

/// The model's variables, and then the `--set` flags, whose keys must be of the `sections`.
pub fn overrides(set: &[String], sections: &[&str]) -> Result<Layers> {
    let mut layers = Layers::default();
    layers.environment();
    // Variables are set for a whole shell, and those of other sections are meant for `train`.
    layers.retain(|key| key.starts_with("model."));
    set.iter().try_for_each(|assignment| layers.set(assignment))?;
    if let Some(key) = layers.keys().find(|key| !sections.iter().any(|section| key.starts_with(section))) {
        return Err(Error::input(
            format!("`--set {key}` has no meaning for this command"),
            format!("only `{}*` keys have", sections.join("*` and `")),
        ));
    }
    Ok(layers)
}
