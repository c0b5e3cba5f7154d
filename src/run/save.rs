//! Writes a usable adapter's folder, as a finished run and each checkpoint hold it.

use std::path::Path;

use super::model_card::model_card;
use super::names::{LABELS_FILE, MODEL_CARD_FILE, PROMPTING_FILE, RECIPE_FILE};
use super::provenance::Provenance;
use crate::adapter::{self, Adapter};
use crate::config::Recipe;
use crate::error::Result;
use crate::files;

/// What such a folder holds besides the tokenizer's files.
pub const FILES: [&str; 7] = [
    adapter::CONFIG_FILE,
    adapter::WEIGHTS_FILE,
    adapter::INIT_FILE,
    RECIPE_FILE,
    PROMPTING_FILE,
    LABELS_FILE,
    MODEL_CARD_FILE,
];

pub fn write_recipe(recipe: &Recipe, folder: &Path) -> Result<()> {
    files::write(&folder.join(RECIPE_FILE), recipe.to_toml()?)
}

/// The adapter's config comes last, so that a folder that has one is whole.
pub fn write_bundle(provenance: Provenance, adapter: &Adapter, folder: &Path) -> Result<()> {
    let Provenance { recipe, base, tokenizer, train, .. } = provenance;
    write_recipe(recipe, folder)?;
    tokenizer.save(folder, train.prompting.chat)?;
    files::write_json(&folder.join(PROMPTING_FILE), &train.prompting)?;
    if !train.classes.is_empty() {
        files::write_json(&folder.join(LABELS_FILE), &train.classes)?;
    }
    files::write(&folder.join(MODEL_CARD_FILE), model_card(provenance, adapter))?;
    let origin = (&*base.files.name(), base.files.commit());
    adapter.save(folder, origin, (&base.grown_tables(), &|name, shape| base.floats(name, shape)))
}
