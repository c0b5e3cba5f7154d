//! The adapter that a run starts from, and what the base must become for it.

use std::path::Path;

use crate::adapter::{Adapter, Kind, Settings};
use crate::config::Recipe;
use crate::error::Result;
use crate::model::Base;
use crate::run::load::{fit_base, needs_original};
use peft_kernels::random::Key;

const TARGET_KEYS: [&str; 2] = ["lora.target_modules", "lora.target_parameters"];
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

/// A hash of an adapter's weights.
pub(super) fn fingerprint(adapter: &Adapter) -> Result<u64> {
    let mut hash = 0u64;
    for (_, parameter) in adapter.parameters() {
        let values = parameter.value.to_vec()?;
        hash = hash.rotate_left(1) ^ xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&values));
    }
    Ok(hash)
}

/// The shapes of a new adapter, or the adapter of `lora.init_from`, whose shape then goes into the recipe.
/// It reads no weight of the base.
pub(super) fn outline(recipe: &mut Recipe, base: &Base) -> Result<Adapter> {
    check_sizes(base)?;
    let adapter = match recipe.lora.init_from.clone() {
        Some(folder) => continued_adapter(recipe, &folder, base)?,
        None => blank_adapter(recipe, base)?,
    };
    check_added_tokens(recipe, base, &adapter)?;
    Ok(adapter)
}

/// The headers of the weights show a wrong size in `config.json` before anything of that size is made.
fn check_sizes(base: &Base) -> Result<()> {
    // A plan needs no weights, so files that do not open, such as Git LFS pointers, are reported when they are loaded.
    let has_headers = base.has_local_weights() && base.floats(&base.embedding_name(), &[]).is_ok();
    if has_headers {
        base.weights()?;
    }
    Ok(())
}

/// Gives an `outline` its first weights. Some initializations read the base's weights, and change them.
pub(super) fn initialize(outline: Adapter, recipe: &Recipe, base: &mut Base) -> Result<Adapter> {
    if let Some(folder) = &recipe.lora.init_from {
        return fit_base(outline, folder, base).map_err(|error| error.at(recipe.place_of("lora.init_from")));
    }
    drop(outline);
    let modules = base.architecture.modules();
    let key = adapter_key(recipe);
    let settings = Settings::from_recipe(&recipe.lora);
    let held_as = (base.quant, base.format());
    let adapter = Adapter::new(settings, &modules, key, &|name, shape| base.floats(name, shape), held_as)?;
    base.init_deltas = adapter.init_deltas(base.quant);
    Ok(adapter)
}

/// The source of a new adapter's random weights.
pub(super) fn adapter_key(recipe: &Recipe) -> Key {
    Key::new(recipe.train.seed).named("adapter")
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
    let mut asked = Settings::from_recipe(&recipe.lora);
    if recipe.is_set("lora.lora_dropout") {
        adapter.settings.dropout = asked.dropout;
    }
    let mut other_targets = None;
    if let Some(key) = TARGET_KEYS.into_iter().find(|key| recipe.is_set(key)) {
        let modules = base.architecture.modules();
        if !recipe.is_set("lora.target_modules") {
            asked.targets = adapter.settings.targets.clone();
        }
        let is_same =
            adapter.has_targets_of(&asked, &modules).map_err(|error| error.at(recipe.place_of(key)))?;
        if is_same {
            asked.add_fused_patterns(&modules)?;
        } else {
            other_targets = Some(key);
        }
    }
    // Both go through the recipe, so that equal settings are spelled alike. The recipe keeps the adapter's.
    recipe.lora = asked.to_recipe(&recipe.lora);
    let asked = recipe.entries();
    recipe.lora = adapter.settings.to_recipe(&recipe.lora);
    let found = recipe.entries();

    let differing = SHAPE_KEYS.into_iter().find(|key| recipe.is_set(key) && asked[*key] != found[*key]);
    if let Some(key) = differing.or(other_targets) {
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
    if recipe.model.additional_tokens.is_empty() {
        return Ok(());
    }
    let frozen = |kind| {
        let name = frozen_table(base, adapter, kind)?;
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
