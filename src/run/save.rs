//! Writes a usable adapter's folder, as a finished run and each checkpoint hold it.

use std::path::Path;

use super::model_card::model_card;
use super::names::{BASE_FILE, LABELS_FILE, MODEL_CARD_FILE, PROMPTING_FILE, RECIPE_FILE};
use super::origin::{self, Origin};
use super::provenance::Provenance;
use super::{head, recipe, served};
use crate::adapter::Adapter;
use crate::data::tokenizer::TextFile;
use crate::error::Result;
use crate::files::{self, json_text};

/// The files that say how the run reads and writes text.
pub(super) fn text_files(provenance: Provenance<'_>) -> Result<Vec<TextFile<'_>>> {
    let Provenance { recipe, base, tokenizer, train, .. } = provenance;
    let mut texts = served::adapter_files(tokenizer, &train.prompting, base.architecture.writes_text())?;
    texts.extend(head::task_files(recipe.train.task, &base.architecture)?);
    texts.push((PROMPTING_FILE, json_text(&train.prompting)?.into_bytes().into()));
    if !train.classes.is_empty() {
        texts.push((LABELS_FILE, json_text(&train.classes)?.into_bytes().into()));
    }
    Ok(texts)
}

/// About how many bytes each of the folder's larger files takes.
pub(super) fn bundle_sizes(provenance: Provenance, adapter: &Adapter) -> Result<Vec<usize>> {
    let mut weights = adapter.trained_weights();
    // An initialization that came from the base's weights is stored with the adapter.
    if adapter.settings.init.decomposes() {
        weights *= 2;
    }
    let grown = provenance.base.grown_tables();
    let copied = grown.iter().filter(|table| adapter.saved(&table.path).is_none());
    weights += copied.map(|table| table.shape[0] * table.shape[1]).sum::<usize>();

    let mut sizes = vec![weights * size_of::<f32>()];
    sizes.extend(text_files(provenance)?.iter().map(|(_, contents)| contents.len()));
    Ok(sizes)
}

/// `folder` is new and empty.
pub fn write_bundle(provenance: Provenance, adapter: &Adapter, folder: &Path) -> Result<()> {
    let Provenance { recipe, base, tokenizer, .. } = provenance;
    files::write(&folder.join(RECIPE_FILE), recipe::stored_text(recipe)?)?;
    let mut text_names = Vec::new();
    for (name, contents) in text_files(provenance)? {
        files::write_in(folder, name, contents)?;
        text_names.push(name);
    }
    files::write_json(&folder.join(BASE_FILE), &Origin::of(recipe, base, tokenizer)?)?;
    files::write(&folder.join(MODEL_CARD_FILE), model_card(provenance, adapter, &text_names))?;
    let named = (&*origin::public_name(base), base.files.commit());
    let task_type = base.architecture.head.task_type();
    adapter.save(folder, named, task_type, (&base.grown_tables(), &|name, shape| base.floats(name, shape)))
}
