//! The smallest changes to a recipe that make its run fit.

use std::fmt;

use serde_json::json;

use super::estimate::Budget;
use crate::config::{Optim, Quant};
use crate::error::Result;

/// Below these, a run is hardly the one that was asked for.
const MIN_RANK: usize = 2;
const MIN_LENGTH: usize = 32;

#[derive(Debug, Clone, Copy)]
pub enum Change {
    /// With the same rows a step.
    Rows {
        size: usize,
        accumulation: usize,
    },
    Checkpointing,
    Optim,
    Quant(Quant),
    Rank(usize),
    Length(usize),
}

impl Change {
    /// As `--set` takes them.
    fn settings(self) -> Vec<String> {
        let set =
            |key: &str, value: serde_json::Value| format!("{key}={}", value.to_string().trim_matches('"'));
        match self {
            Self::Rows { size, accumulation } => vec![
                set("train.per_device_train_batch_size", json!(size)),
                set("train.gradient_accumulation_steps", json!(accumulation)),
            ],
            Self::Checkpointing => vec![set("train.gradient_checkpointing", json!(true))],
            Self::Optim => vec![set("train.optim", json!(Optim::PagedAdamw8bit))],
            Self::Quant(quant) => vec![set("model.quant", json!(quant))],
            Self::Rank(rank) => vec![set("lora.r", json!(rank))],
            Self::Length(length) => vec![set("data.max_length", json!(length))],
        }
    }
}

/// Each is a list of settings that is enough. Those that leave the result as it is come first.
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

impl Budget<'_> {
    /// For each setting that can save memory, its values from the mildest on.
    fn options(&self) -> Vec<Vec<Change>> {
        let (recipe, base) = (&self.job.recipe, &self.job.base);
        let (size, accumulation) =
            (recipe.train.per_device_train_batch_size, recipe.train.gradient_accumulation_steps);
        let halves = |start: usize| std::iter::successors(Some(start), |last| Some(last / 2)).skip(1);
        let sizes =
            (1..size.min(1 << 12)).rev().filter(|smaller| size % smaller == 0 && !self.splits_itself());
        let rows = sizes.map(|smaller| Change::Rows {
            size: smaller,
            accumulation: accumulation.saturating_mul(size / smaller),
        });
        let quants: &[Quant] = match base.quant {
            Quant::None if !base.is_prequantized => &[Quant::Int8, Quant::Nf4],
            Quant::Int8 if !base.is_prequantized => &[Quant::Nf4],
            _ => &[],
        };
        let ranks =
            halves(recipe.lora.r).take_while(|rank| *rank >= MIN_RANK && recipe.lora.init_from.is_none());
        let lengths =
            std::iter::successors(Some(self.longest_side()), |last| Some(last * 7 / 8 / 8 * 8)).skip(1);
        vec![
            rows.collect(),
            (!recipe.train.gradient_checkpointing).then_some(Change::Checkpointing).into_iter().collect(),
            (recipe.train.optim != Optim::PagedAdamw8bit).then_some(Change::Optim).into_iter().collect(),
            quants.iter().copied().map(Change::Quant).collect(),
            ranks.map(Change::Rank).collect(),
            lengths.take_while(|length| *length >= MIN_LENGTH).map(Change::Length).collect(),
        ]
    }

    fn fits_after(&self, changes: &[Change]) -> Result<bool> {
        Ok(self.estimate_after(changes)?.shortfall.is_none())
    }

    /// The first of `values` that is enough, together with `others`.
    fn mildest(&self, values: &[Change], others: &[Change]) -> Result<Option<Change>> {
        for value in values {
            if self.fits_after(&[others, &[*value]].concat())? {
                return Ok(Some(*value));
            }
        }
        Ok(None)
    }

    pub fn remedies(&self) -> Result<Remedies> {
        let safe = self.cautious().search()?;
        if safe.0.is_empty() { self.search() } else { Ok(safe) }
    }

    /// Single settings, or else one combination.
    fn search(&self) -> Result<Remedies> {
        let mut options = self.options();
        options.retain(|values| !values.is_empty());
        let alone = options.iter().filter_map(|values| self.mildest(values, &[]).transpose());
        let alone: Vec<_> = alone.map(|change| change.map(Change::settings)).collect::<Result<_>>()?;
        let mut together: Vec<Change> = options.iter().filter_map(|values| values.last().copied()).collect();
        if !alone.is_empty() || !self.fits_after(&together)? {
            return Ok(Remedies(alone));
        }
        // From all at their harshest, the ones that cost the most quality are eased first.
        for (index, values) in options.iter().enumerate().rev() {
            together.remove(index);
            if !self.fits_after(&together)? {
                let needed = self.mildest(values, &together)?;
                together.splice(index..index, needed);
            }
        }
        Ok(Remedies(vec![together.into_iter().flat_map(Change::settings).collect()]))
    }
}
