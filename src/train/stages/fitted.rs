//! Chooses what a recipe leaves to the machine's memory: the base's quantization, and the length of plain text.

use super::checked::CheckedJob;
use crate::config::{Init, QUANT_KEY, Quant, Recipe, Task};
use crate::error::Result;
use crate::memory::{Budget, Hardware, remedies};
use crate::run::origin::Origin;
use crate::run::recipe::stored_recipe;
use crate::train::batch_sizes;
use crate::train::corpus::Corpora;
use crate::train::job::Job;

/// Finer weights are not worth cutting texts into shorter pieces than this.
const SHORTEST_IN_INT8: usize = 2048;
/// Where the longest text has no layout, the devices are those that a text of this length gets.
const PLACED_TOKENS: usize = 256;

enum Fit<P> {
    /// The job fits as it is, on these devices.
    Whole(P),
    /// It fits once its texts are split at this length.
    Split(usize),
    /// It may not fit, and no splitting helps.
    Tight,
}

/// Places a job with `place`, after making it as large as fits there. Returns the job and what `place` gave.
pub fn fit<P>(
    mut checked: CheckedJob,
    corpora: &Corpora,
    place: impl Fn(&CheckedJob) -> Result<(P, Hardware)>,
) -> Result<(CheckedJob, P)> {
    let may_choose = !checked.job.recipe.is_set(QUANT_KEY);
    let mut found = None;
    if checked.job.base.is_prequantized {
        checked.job.quant_reason = Some("the base is stored so");
    } else if may_choose && let Some((quant, reason)) = implied_quant(&checked.job.recipe) {
        choose(&mut checked, quant, reason);
    } else if may_choose {
        choose(&mut checked, Quant::Int8, "the run fits with it, and NF4 would round the weights more");
        match try_placing(&mut checked, &place)? {
            in_int8 @ (Fit::Whole(_) | Fit::Split(SHORTEST_IN_INT8..)) => found = Some(in_int8),
            _ => choose(&mut checked, Quant::Nf4, "the run would not fit with int8"),
        }
    }
    let found = match found {
        Some(found) => found,
        None if may_split(&checked.job) => try_placing(&mut checked, &place)?,
        None => Fit::Tight,
    };

    match found {
        Fit::Whole(placed) => return Ok((checked, placed)),
        Fit::Split(length) => checked = split_at(checked, length, corpora)?,
        // The check of the memory, or the run's first try, says what is missing.
        Fit::Tight => {}
    }
    let (placed, _) = place(&checked)?;
    Ok((checked, placed))
}

fn try_placing<P>(
    checked: &mut CheckedJob,
    place: &impl Fn(&CheckedJob) -> Result<(P, Hardware)>,
) -> Result<Fit<P>> {
    let place = |checked: &CheckedJob| match place(checked) {
        Err(error) if error.is_out_of_memory() => Ok(None),
        outcome => outcome.map(Some),
    };
    let hardware = match place(checked)? {
        Some((placed, hardware)) if budget(checked, hardware.clone())?.fits_safely()? => {
            return Ok(Fit::Whole(placed));
        }
        _ if !may_split(&checked.job) => None,
        Some((_, hardware)) => Some(hardware),
        None => {
            checked.planned_tokens = PLACED_TOKENS;
            let for_short_texts = place(checked)?;
            checked.planned_tokens = usize::MAX;
            for_short_texts.map(|(_, hardware)| hardware)
        }
    };
    let Some(hardware) = hardware else { return Ok(Fit::Tight) };
    Ok(remedies::fitting_length(&budget(checked, hardware)?)?.map_or(Fit::Tight, Fit::Split))
}

/// Only plain text can be split. For other rows, the check of the memory names the setting that cuts them.
fn may_split(job: &Job) -> bool {
    let has_prompts = job.train.prompting.chat || job.train.sample.is_some();
    matches!(job.recipe.train.task, Task::Sft | Task::Distill)
        && !has_prompts
        && !job.recipe.is_set("data.max_length")
}

fn split_at(checked: CheckedJob, length: usize, corpora: &Corpora) -> Result<CheckedJob> {
    tracing::info!("longer texts would not fit in memory, so `data.max_length` is {length}");
    let Job { mut recipe, quant_reason, process_bytes, .. } = checked.job;
    recipe.data.max_length = length.try_into().ok();
    let mut shorter = CheckedJob::of_pinned(recipe, corpora)?;
    shorter.job.quant_reason = quant_reason;
    // The first outline is resident by now.
    shorter.job.process_bytes = process_bytes;
    Ok(shorter)
}

/// The quantization that other settings call for, and why.
fn implied_quant(recipe: &Recipe) -> Option<(Quant, &'static str)> {
    if let Some(folder) = &recipe.lora.init_from {
        let of_origin = Origin::read(folder).ok().flatten().map(|origin| origin.quant);
        let of_recipe = || stored_recipe(folder).ok().map(|stored| stored.model.quant);
        if let Some(quant) = of_origin.or_else(of_recipe) {
            return Some((quant, "the adapter of `lora.init_from` was trained so"));
        }
    }
    if recipe.lora.init_lora_weights == Init::Loftq {
        return Some((Quant::Nf4, "LoftQ makes up for 4-bit weights"));
    }
    if recipe.is_set("model.double_quant") {
        return Some((Quant::Nf4, "`model.double_quant` is a setting of 4-bit weights"));
    }
    None
}

fn choose(checked: &mut CheckedJob, quant: Quant, reason: &'static str) {
    checked.job.base.set_quant(quant);
    checked.job.recipe.model.quant = quant;
    checked.job.quant_reason = Some(reason);
}

fn budget(checked: &CheckedJob, hardware: Hardware) -> Result<Budget<'_>> {
    let job = &checked.job;
    Budget::new(job.needs(&checked.outline), hardware, |depth| batch_sizes::largest(job, depth))
}
