//! The adapter that a run starts from, and what the base must become for it.

use std::path::Path;

use crate::adapter::{self, Adapter, Kind, Settings};
use crate::config::{Init, Recipe};
use crate::data::Tokenizer;
use crate::data::tokenizer::TOKENIZER_FILE;
use crate::error::{Error, Result};
use crate::hub::ModelFiles;
use crate::model::Base;
use peft_kernels::random::Key;

/// The keys that an adapter to start from decides, besides its targets.
const SHAPE_KEYS: [&str; 8] = [
    "lora.r",
    "lora.lora_alpha",
    "lora.use_rslora",
    "lora.use_dora",
    "lora.rank_pattern",
    "lora.alpha_pattern",
    "lora.modules_to_save",
    "lora.init_lora_weights",
];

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
            tracing::warn!(
                "{} has rows for added tokens, but no {TOKENIZER_FILE}; list them in `model.additional_tokens`",
                folder.display()
            );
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

fn fit_base(adapter: Adapter, folder: &Path, base: &mut Base) -> Result<Adapter> {
    let modules = base.architecture.modules();
    base.take_new_rows(|table| adapter.table_copy(folder, table))?;
    adapter.check_tables(folder, &modules, &|name, shape| base.floats(name, shape))?;
    base.init_deltas = adapter.init_deltas(base.quant);
    if base.is_prequantized && !base.init_deltas.is_empty() {
        return Err(needs_original(adapter.settings.init, base).at(folder.display()));
    }
    Ok(adapter)
}

fn needs_original(init: Init, base: &Base) -> Error {
    let (init, model) = (serde_json::json!(init), base.files.name());
    let cause = format!("the start {init} needs the original weights, but {model} is quantized already");
    Error::input(cause, "set `model.name_or_path` to the model that it was made from")
}

/// A hash of an adapter's weights.
pub(super) fn fingerprint(adapter: &Adapter) -> Result<u64> {
    adapter.parameters().into_iter().try_fold(0, |hash: u64, (_, parameter)| {
        Ok(xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&parameter.value.to_vec()?)) ^ hash.rotate_left(1))
    })
}

/// The shapes of a new adapter, or the adapter of `lora.init_from`, whose shape then goes into the recipe.
/// It reads no weight of the base.
pub(super) fn outline(recipe: &mut Recipe, base: &Base) -> Result<Adapter> {
    let adapter = match recipe.lora.init_from.clone() {
        Some(folder) => continued_adapter(recipe, &folder, base)?,
        None => blank_adapter(recipe, base)?,
    };
    check_added_tokens(recipe, base, &adapter).map(|()| adapter)
}

/// The adapter that the run starts from, for its `outline`.
pub(super) fn fill(outline: Adapter, recipe: &Recipe, base: &mut Base) -> Result<Adapter> {
    if let Some(folder) = &recipe.lora.init_from {
        return fit_base(outline, folder, base).map_err(|error| error.at(recipe.place_of("lora.init_from")));
    }
    drop(outline);
    let (modules, key) = (base.architecture.modules(), Key::new(recipe.train.seed).named("adapter"));
    let (settings, held_as) = (Settings::from_recipe(&recipe.lora), (base.quant, base.format()));
    let adapter = Adapter::new(settings, &modules, key, &|name, shape| base.floats(name, shape), held_as)?;
    base.init_deltas = adapter.init_deltas(base.quant);
    Ok(adapter)
}

fn blank_adapter(recipe: &Recipe, base: &Base) -> Result<Adapter> {
    let modules = base.architecture.modules();
    Settings::check(recipe, &modules)?;
    if base.is_prequantized && recipe.lora.init_lora_weights.decomposes() {
        let error = needs_original(recipe.lora.init_lora_weights, base);
        return Err(error.at(recipe.place_of("lora.init_lora_weights")));
    }
    Adapter::blank(Settings::from_recipe(&recipe.lora), &modules)
}

fn continued_adapter(recipe: &mut Recipe, folder: &Path, base: &Base) -> Result<Adapter> {
    let loaded = Adapter::load(folder, &base.architecture.modules());
    let mut adapter = loaded.map_err(|error| error.at(recipe.place_of("lora.init_from")))?;
    let asked = Settings::from_recipe(&recipe.lora);
    if recipe.is_set("lora.lora_dropout") {
        adapter.settings.dropout = asked.dropout;
    }
    let same_targets = !recipe.is_set("lora.target_modules")
        || (adapter.has_targets_of(&asked, &base.architecture.modules()))
            .map_err(|error| error.at(recipe.place_of("lora.target_modules")))?;
    let [asked, found] = [&asked, &adapter.settings].map(|settings| {
        recipe.lora = settings.to_recipe(&recipe.lora);
        recipe.entries()
    });
    let differing = SHAPE_KEYS.into_iter().find(|key| recipe.is_set(key) && asked[*key] != found[*key]);
    if let Some(key) = differing.or((!same_targets).then_some("lora.target_modules")) {
        let cause = format!("differs from the adapter in {}, which has {}", folder.display(), found[key]);
        return Err(recipe.error(key, cause, "remove the key, or set it to that value"));
    }
    Ok(adapter)
}

/// The short name of the embedding or of the head, unless the adapter trains it.
pub(super) fn frozen_table(base: &Base, adapter: &Adapter, kind: Kind) -> Option<String> {
    let modules = base.architecture.modules();
    let table = modules.iter().find(|module| module.kind == kind && !adapter.trains(&module.path))?;
    table.path.rsplit('.').next().map(str::to_owned)
}

/// New rows are all alike until they are trained.
fn check_added_tokens(recipe: &Recipe, base: &Base, adapter: &Adapter) -> Result<()> {
    let key = "model.additional_tokens";
    let frozen = |kind| {
        let name =
            frozen_table(base, adapter, kind).filter(|_| !recipe.model.additional_tokens.is_empty())?;
        Some(format!("put \"{name}\" in `lora.modules_to_save` or in `lora.target_modules`"))
    };
    if let Some(hint) = frozen(Kind::Embedding) {
        return Err(recipe.error(key, "needs an embedding that is trained", hint));
    }
    if let Some(hint) = frozen(Kind::LanguageHead) {
        tracing::warn!(
            "the head is frozen, so the model will not learn to write `{key}`; to change that, {hint}"
        );
    }
    Ok(())
}
