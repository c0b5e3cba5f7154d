//! Checks all trials before any is trained, and gives them the same defaults.

use std::collections::BTreeSet;

use serde_json::json;

use super::trial::{Trial, TrialDevice, WeightCheck};
use crate::config::{QUANT_KEY, Quant, Variant};
use crate::error::Result;
use crate::run::{checkpoint, folder};
use crate::train::{Corpora, resume};

pub struct Checker<'a> {
    pub corpora: &'a Corpora,
    pub device: TrialDevice,
    /// Whether an earlier sweep goes once these trials have passed.
    pub is_replacing: bool,
    pub is_resuming: bool,
    /// Whether the sweep was begun by the release that guessed encodings.
    pub may_have_guessed: bool,
}

impl Checker<'_> {
    pub fn check_all(&self, names: &[String], mut variants: Vec<Variant>) -> Result<Vec<Trial>> {
        let trials = self.check_each(names, &variants)?;
        // Left to itself, a larger rank might get coarser weights, and lose for that.
        let has_chosen =
            |trial: &Trial, quant| !trial.recipe.is_set(QUANT_KEY) && trial.recipe.model.quant == quant;
        let mut has_changed = false;
        for (variant, trial) in variants.iter_mut().zip(&trials) {
            let has_same_base =
                |other: &Trial| other.recipe.model.name_or_path == trial.recipe.model.name_or_path;
            let needs_nf4 = trials.iter().any(|other| has_same_base(other) && has_chosen(other, Quant::Nf4));
            if needs_nf4 && has_chosen(trial, Quant::Int8) {
                variant.recipe.require_quant(Quant::Nf4, "the sweep");
                has_changed = true;
            }
        }
        let choices: BTreeSet<_> = trials.iter().filter_map(|trial| trial.quant_choice.as_ref()).collect();
        for choice in choices {
            tracing::info!("{choice}");
        }
        if !has_changed {
            return Ok(trials);
        }
        tracing::info!("some trials need NF4, so all on their base take it");
        self.check_each(names, &variants)
    }

    fn check_each(&self, names: &[String], variants: &[Variant]) -> Result<Vec<Trial>> {
        let mut read_bases = BTreeSet::new();
        let mut trials = Vec::new();
        for (name, Variant { recipe, values }) in names.iter().zip(variants) {
            let base = json!([
                recipe.model.name_or_path,
                recipe.model.revision,
                recipe.model.gguf_file,
                recipe.lora.init_from
            ])
            .to_string();
            let folder = &recipe.train.output_dir;
            let has_trained = folder::is_finished(folder) || !checkpoint::list(folder).is_empty();
            let must_be_same = self.is_resuming && has_trained && !recipe.model.allow_other_base;
            let mut weights = WeightCheck::Headers;
            if self.is_replacing && read_bases.insert(base.clone()) {
                weights = WeightCheck::Whole;
            } else if must_be_same && read_bases.insert(base) {
                weights = WeightCheck::AsTrained;
            }
            trials.push(resume::read_inputs(recipe.clone(), self.may_have_guessed, |recipe| {
                let variant = Variant { recipe, values: values.clone() };
                Trial::check(name, variant, self.corpora, self.device, weights)
            })?);
        }
        Ok(trials)
    }
}
