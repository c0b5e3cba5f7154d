//! The length limit of a recipe on a model, and the errors for the rows that cannot keep to it.

use std::num::NonZeroUsize;

use crate::config::{Data, Overlong, Recipe, RowKind};
use crate::data::check::{Finding, NAMED_ROWS, list_locations};
use crate::data::store::Examples;
use crate::error::{Error, Result};
use crate::model::Architecture;

const MAX_LENGTH: &str = "data.max_length";
/// Packs of a model's whole context would make an epoch of very few steps.
const DEFAULT_PACK_LENGTH: usize = 1024;

/// The most tokens of a row: the recipe's limit, or else the model's.
pub fn limit(recipe: &Recipe, model: &Architecture) -> Result<usize> {
    let asked = recipe.data.length_limit();
    if !recipe.is_set(MAX_LENGTH) {
        return Ok(asked.min(model.context_length()).min(model.served_length().unwrap_or(usize::MAX)));
    }
    // A limit beyond rotary positions does no harm until a row is that long, which `check_positions` finds.
    match model.position_limit() {
        Some(positions) if asked > positions => Err(recipe.error(
            MAX_LENGTH,
            format!("is {asked}, but the model has positions for {positions} tokens"),
            format!("give at most {positions}"),
        )),
        _ => Ok(asked),
    }
}

/// The recipe's settings with values that mean the same once all of them are written out.
pub fn resolve(recipe: &Recipe, model: &Architecture) -> Result<Data> {
    let mut data = recipe.data.clone();
    let limit = limit(recipe, model)?;
    data.max_length = NonZeroUsize::new(limit);
    if recipe.is_set(MAX_LENGTH) {
        return Ok(data);
    }
    if data.overlong == Overlong::Auto {
        data.overlong = Overlong::Split;
    }
    let limits_both_parts = data.max_prompt_length.is_some() && data.max_completion_length.is_some();
    if recipe.train.packing && data.pack_length.is_none() && !limits_both_parts {
        data.pack_length = NonZeroUsize::new(DEFAULT_PACK_LENGTH);
    }
    Ok(data)
}

/// Refuses the rows that are over the limit, and may be neither split nor cut. `limit` is the resolved one.
pub fn check_fit(recipe: &Recipe, model: &Architecture, limit: usize, examples: &Examples) -> Result<()> {
    let summary = examples.summary();
    let count = summary.findings.count(Finding::Unfit);
    if count == 0 {
        return Ok(());
    }
    let positions = model.context_length();
    let (bound, raise) = if limit >= positions {
        (format!("the model's {positions} positions"), String::new())
    } else if recipe.is_set(MAX_LENGTH) {
        (format!("`{MAX_LENGTH}` = {limit}"), format!("raise `{MAX_LENGTH}`, up to {positions}; or "))
    } else {
        (format!("the {limit} tokens that fit in memory"), "give the run more memory; or ".to_owned())
    };
    let rows = if recipe.train.row_kind() == RowKind::Pairs { "pairs" } else { "rows" };
    let cause = format!(
        "{count} of {} {rows} are longer than {bound}, {}; the longest has {} tokens",
        summary.rows_read,
        summary.findings.locations(Finding::Unfit, |row_id| examples.locate(row_id)),
        summary.longest_unfit
    );
    let hint =
        format!("{raise}set `data.overlong = \"truncate\"` to cut them, or `\"drop\"` to leave them out");
    Err(Error::input(cause, hint))
}

/// Refuses the rows that a raised limit has let past the model's positions.
pub fn check_positions(recipe: &Recipe, model: &Architecture, examples: &Examples) -> Result<()> {
    let positions = model.context_length();
    let summary = examples.summary();
    if summary.longest <= positions {
        return Ok(());
    }
    let is_beyond = |row: &usize| examples.get(*row).longest() > positions;
    let beyond: Vec<usize> = examples.row_starts().filter(is_beyond).collect();
    let first = beyond.iter().take(NAMED_ROWS).map(|row| examples.get(*row).location);
    let cause = format!(
        "is {}, but the model has {positions} positions, and {} of {} rows are longer, {}; the longest has {} tokens",
        recipe.data.length_limit(),
        beyond.len(),
        summary.rows_read,
        list_locations(first, beyond.len()),
        summary.longest_unfit
    );
    Err(recipe.error(MAX_LENGTH, cause, format!("remove it, or give at most {positions}")))
}
