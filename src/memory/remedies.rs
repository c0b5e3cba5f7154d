//! The smallest changes to a recipe that make its run fit.

use std::fmt;
use std::iter::successors;

use super::change::Change;
use super::estimate::{Budget, Needs};
use crate::config::{GradientCheckpointing, Optim, Quant};
use crate::error::{Error, Result};

/// Below these, a run is hardly the one that was asked for.
const MIN_RANK: usize = 2;
const MIN_LENGTH: usize = 32;
/// This bounds the search for the divisors of a batch size.
const MAX_BATCH_SIZE: usize = 1 << 12;

/// Each remedy is a list of settings that is enough. Those that leave the result as it is come first.
#[derive(Debug, Default, serde::Serialize)]
pub struct Remedies(pub Vec<Vec<String>>);

impl fmt::Display for Remedies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str(
                "no setting is enough: choose a smaller model, or give it more memory or more devices",
            );
        }
        f.write_str(if self.0.len() == 1 { "this makes it fit:" } else { "any one of these makes it fit:" })?;
        self.0.iter().try_for_each(|settings| write!(f, "\n  --set {}", settings.join(" --set ")))
    }
}

/// Refuses a run that clearly cannot fit, and warns of one that may not.
pub fn check(budget: &Budget) -> Result<()> {
    let Some(shortfall) = budget.estimate()?.shortfall else { return Ok(()) };
    if shortfall.is_within_margin() {
        tracing::warn!("memory may run out: {shortfall}; `peft plan` lists what would help");
        return Ok(());
    }
    Err(Error::out_of_memory(shortfall).with_hint(find(budget)?))
}

/// The remedies that leave room for the estimate's error, or else those that are just enough.
pub fn find(budget: &Budget) -> Result<Remedies> {
    let safe = search(&budget.cautious())?;
    if safe.0.is_empty() { search(budget) } else { Ok(safe) }
}

/// For each setting that can save memory, its values from the mildest on.
fn options(budget: &Budget) -> Vec<Vec<Change>> {
    let Needs { recipe, base, .. } = budget.needs;
    let mut options = Vec::new();

    // Within a device's limit, the run splits its micro-batches by itself.
    if !budget.hardware.is_limited() {
        let size = recipe.train.per_device_train_batch_size;
        let divisors = (1..size.min(MAX_BATCH_SIZE)).rev().filter(|smaller| size % smaller == 0);
        let rows = divisors.map(|smaller| Change::Rows {
            size: smaller,
            accumulation: recipe.train.gradient_accumulation_steps.saturating_mul(size / smaller),
        });
        options.push(rows.collect());
    }
    if recipe.train.gradient_checkpointing == GradientCheckpointing::Off {
        options.push(vec![Change::Checkpointing]);
    }
    if recipe.train.optim != Optim::PagedAdamw8bit {
        options.push(vec![Change::Optim]);
    }
    if !base.is_prequantized {
        match base.quant {
            Quant::None => options.push(vec![Change::Quant(Quant::Int8), Change::Quant(Quant::Nf4)]),
            Quant::Int8 => options.push(vec![Change::Quant(Quant::Nf4)]),
            Quant::Nf4 | Quant::Fp4 => {}
        }
    }
    if recipe.lora.init_from.is_none() {
        let halves = successors(Some(recipe.lora.r), |rank| Some(rank / 2)).skip(1);
        options.push(halves.take_while(|rank| *rank >= MIN_RANK).map(Change::Rank).collect());
    }
    let least = budget.needs.train.least_useful_length(recipe);
    options.push(shorter_lengths(budget).take_while(|length| *length >= least).map(Change::Length).collect());

    options.retain(|values| !values.is_empty());
    options
}

/// Each length is an eighth shorter than the last, and a multiple of 8.
fn shorter_lengths(budget: &Budget) -> impl Iterator<Item = usize> + use<> {
    let Needs { recipe, train, .. } = budget.needs;
    let longest = train.examples.longest().min(recipe.data.length_limit());
    let lengths = successors(Some(longest), |length| Some(length * 7 / 8 / 8 * 8)).skip(1);
    lengths.take_while(|length| *length >= MIN_LENGTH)
}

/// The greatest length, below that of the longest row, at which the run safely fits.
pub fn fitting_length(budget: &Budget) -> Result<Option<usize>> {
    let cautious = budget.cautious();
    for length in shorter_lengths(budget) {
        if fits_after(&cautious, &[Change::Length(length)])? {
            return Ok(Some(length));
        }
    }
    Ok(None)
}

fn fits_after(budget: &Budget, changes: &[Change]) -> Result<bool> {
    Ok(budget.estimate_after(changes)?.shortfall.is_none())
}

/// The first of `values` that is enough, together with `others`.
fn mildest(budget: &Budget, values: &[Change], others: &[Change]) -> Result<Option<Change>> {
    for value in values {
        if fits_after(budget, &[others, &[*value]].concat())? {
            return Ok(Some(*value));
        }
    }
    Ok(None)
}

/// Finds the settings that are enough alone, or else one combination.
fn search(budget: &Budget) -> Result<Remedies> {
    let options = options(budget);
    let mut alone = Vec::new();
    for values in &options {
        if let Some(change) = mildest(budget, values, &[])? {
            alone.push(change.settings());
        }
    }
    let mut together: Vec<Change> = options.iter().filter_map(|values| values.last().copied()).collect();
    if !alone.is_empty() || !fits_after(budget, &together)? {
        return Ok(Remedies(alone));
    }
    // All settings start at their harshest, and those that cost the most quality are eased first.
    for (index, values) in options.iter().enumerate().rev() {
        together.remove(index);
        if !fits_after(budget, &together)?
            && let Some(needed) = mildest(budget, values, &together)?
        {
            together.insert(index, needed);
        }
    }
    Ok(Remedies(vec![together.into_iter().flat_map(Change::settings).collect()]))
}
