//! Reads the parts of an adapter's folder, and makes the base model suit them.

use std::path::Path;

use crate::adapter::{self, Adapter};
use crate::config::{Init, Recipe};
use crate::data::Tokenizer;
use crate::data::tokenizer::TOKENIZER_FILE;
use crate::error::{Error, Result};
use crate::hub::ModelFiles;
use crate::model::Base;

/// The tokenizer of the adapter in `folder`, or else the base's, with `model.additional_tokens`. The base's
/// tables get the rows that the adapter and those tokens need.
pub fn load_tokenizer(recipe: &Recipe, base: &mut Base, folder: Option<&Path>) -> Result<Tokenizer> {
    let folder = folder.filter(|folder| folder.join(adapter::CONFIG_FILE).is_file());
    let own = folder.filter(|folder| folder.join(TOKENIZER_FILE).is_file());
    let own = own.map(|folder| ModelFiles::locate(&folder.to_string_lossy(), "main")).transpose()?;
    let mut tokenizer = match &own {
        Some(own) => Tokenizer::load_for(&base.files, own, &recipe.data)?,
        None => Tokenizer::load(&base.files, &recipe.data)?,
    };
    let needed = tokenizer.add(&recipe.model.additional_tokens);
    let needed = needed.map_err(|error| error.at(recipe.place_of("model.additional_tokens")))?;
    if let Some(folder) = folder
        && let Some(rows) = Adapter::vocabulary(folder, &base.architecture.modules())?
    {
        if own.is_none() && rows > needed.max(base.architecture.vocabulary) {
            let cause = format!("{} has rows for added tokens, but no {TOKENIZER_FILE}", folder.display());
            let hint = "put the tokenizer's files that it was trained with there, or list the tokens in `model.additional_tokens`";
            return Err(Error::input(cause, hint));
        }
        base.architecture.vocabulary = rows;
    }
    base.grow_to(needed);
    Ok(tokenizer)
}

/// Loads an adapter, and makes `base` the model that it was trained on.
pub fn load_adapter(folder: &Path, base: &mut Base) -> Result<Adapter> {
    fit_base(Adapter::load(folder, &base.architecture.modules())?, folder, base)
}

/// Makes `base` the model that the adapter from `folder` was trained on.
pub fn fit_base(adapter: Adapter, folder: &Path, base: &mut Base) -> Result<Adapter> {
    let modules = base.architecture.modules();
    base.take_new_rows(|table| adapter.table_copy(folder, table))?;
    adapter.check_tables(folder, &modules, &|name, shape| base.floats(name, shape))?;
    base.init_deltas = adapter.init_deltas(base.quant);
    if base.is_prequantized && !base.init_deltas.is_empty() {
        return Err(needs_original(adapter.settings.init, base).at(folder.display()));
    }
    Ok(adapter)
}

/// The error for an initialization that decomposes the weights of a base that is quantized already.
pub fn needs_original(init: Init, base: &Base) -> Error {
    let init = serde_json::json!(init);
    let model = base.files.name();
    let cause =
        format!("the initialization {init} needs the original weights, but {model} is quantized already");
    Error::input(cause, "set `model.name_or_path` to the model that it was made from")
}
