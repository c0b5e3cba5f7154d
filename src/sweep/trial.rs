//! One recipe of a sweep: its name, its checks, and what they found.

use std::path::Path;

use serde_json::{Map, Value};

use crate::config::{Recipe, Strategy, Variant};
use crate::error::{Error, Result};
use crate::train::trial::TrialDevice;
use crate::train::{Corpora, Job};

/// The share of the rows that is held out where there is no evaluation set.
const HELD_OUT: f64 = 0.1;
/// In characters, which are all ASCII.
const LONGEST_VALUE: usize = 24;
const LONGEST_NAME: usize = 120;

pub struct Trial {
    pub name: String,
    /// Of the varied keys.
    pub values: Map<String, Value>,
    /// Resolved, as its `recipe.toml` has it.
    pub recipe: Recipe,
    pub steps: usize,
    pub trained_parameters: usize,
    /// Of the training rows and of the evaluation rows.
    pub fingerprints: [u64; 2],
    /// See [`Job::base_identity`].
    pub base: String,
    /// The names of those that it was placed on for its check.
    pub devices: Vec<String>,
}

impl Trial {
    pub fn check(name: &str, variant: Variant, corpora: &Corpora, trial_device: TrialDevice) -> Result<Self> {
        let in_trial = |error| in_trial(error, name);
        let (mut job, adapter) = Job::check_trial(variant.recipe, corpora).map_err(in_trial)?;
        let placements = job.place_at(trial_device, &adapter).map_err(in_trial)?;
        let devices = placements.iter().flat_map(|placement| &placement.devices);
        let (devices, replicas) =
            (devices.map(|device| device.name().to_owned()).collect(), placements.len());
        job.settle_on(placements, replicas);
        Ok(Self {
            name: name.to_owned(),
            values: variant.values,
            recipe: job.recipe.clone(),
            steps: job.schedule().steps,
            trained_parameters: adapter.trained_weights(),
            fingerprints: [job.train.fingerprint, job.eval.fingerprint],
            base: job.base_identity(),
            devices,
        })
    }

    pub fn folder(&self) -> &Path {
        &self.recipe.train.output_dir
    }
}

fn in_trial(error: Error, name: &str) -> Error {
    error.at(format!("trial {name}"))
}

/// Gives each recipe its folder and something to be judged by, and makes the checks that read no file.
pub fn complete(variants: &mut [Variant], names: &[String]) -> Result<()> {
    let mut holds_out = false;
    for (Variant { recipe, .. }, name) in variants.iter_mut().zip(names) {
        if !recipe.data.has_eval() {
            (recipe.data.eval_fraction, holds_out) = (Some(HELD_OUT), true);
        }
        recipe.check().map_err(|error| in_trial(error, name))?;
        if recipe.train.eval_strategy == Strategy::No {
            let cause = "is \"no\", but a sweep ranks its trials by their evaluation";
            return Err(recipe.error(
                "train.eval_strategy",
                cause,
                "remove it: a run then evaluates at its end",
            ));
        }
        recipe.train.output_dir.push(name);
        recipe.train.run_name = recipe.train.run_name.take().map(|common| format!("{common}-{name}"));
        recipe.train.overwrite_output_dir = false;
    }
    if holds_out {
        let percent = 100.0 * HELD_OUT;
        tracing::info!(
            "there is no evaluation set, so {percent}% of the rows are held out; `data.eval` or \
             `data.eval_fraction` changes that"
        );
    }
    Ok(())
}

/// Such as `07-r_16-learning_rate_0.0001`. The number alone keeps them apart.
pub fn names(variants: &[Variant]) -> Vec<String> {
    let width = variants.len().to_string().len();
    let name = |(number, variant): (usize, &Variant)| {
        let part = |(key, value): (&String, _)| {
            format!("-{}_{}", key.rsplit('.').next().unwrap_or(key), as_word(value))
        };
        let name = format!("{number:0width$}{}", variant.values.iter().map(part).collect::<String>());
        name[..name.len().min(LONGEST_NAME)].trim_end_matches(['.', '_']).to_owned()
    };
    (1..).zip(variants).map(name).collect()
}

/// A value as part of a file's name, on any system.
fn as_word(value: &Value) -> String {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let last = text.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    let words = last.split(|c: char| !c.is_ascii_alphanumeric() && !".-".contains(c));
    let word = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_");
    word[..word.len().min(LONGEST_VALUE)].to_owned()
}
