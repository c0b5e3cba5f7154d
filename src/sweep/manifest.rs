//! What a sweep was begun as. Whoever joins or resumes it must be asking for the same.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::halving::Halving;
use super::trial::Trial;
use crate::config::Variant;
use crate::error::{Error, Result};
use crate::files;
use crate::run::Merit;
use crate::run::checkpoint::hex;

const FILE: &str = "sweep.json";
/// Raise it with any change to this file, to a trial's record or to how survivors are chosen, and keep
/// reading the older ones.
const FORMAT_VERSION: u64 = 1;
/// These change no more than rounding, so that a sweep can move to other hardware.
const FREE_KEYS: [&str; 14] = [
    "model.device_map",
    "model.kernels",
    "model.max_memory",
    "train.activation_offloading",
    "train.gradient_checkpointing",
    "train.logging_dir",
    "train.logging_steps",
    "train.output_dir",
    "train.per_device_eval_batch_size",
    "train.report_to",
    "train.run_name",
    "train.save_steps",
    "train.save_strategy",
    "train.save_total_limit",
];

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format_version: u64,
    metric: String,
    greater_is_better: bool,
    /// How many trials go on from each rung; empty without pruning.
    quotas: Vec<usize>,
    trials: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    name: String,
    data_fingerprint: String,
    eval_fingerprint: String,
    settings: BTreeMap<String, Value>,
}

impl Manifest {
    pub fn new(trials: &[Trial], merit: &Merit, halving: &Halving) -> Self {
        let entry = |trial: &Trial| {
            let mut settings = trial.recipe.entries();
            settings.retain(|key, _| trial.values.contains_key(key) || !FREE_KEYS.contains(&key.as_str()));
            Entry {
                name: trial.name.clone(),
                data_fingerprint: hex(trial.data_fingerprint),
                eval_fingerprint: hex(trial.eval_fingerprint),
                settings,
            }
        };
        Self {
            format_version: FORMAT_VERSION,
            metric: merit.metric.clone(),
            greater_is_better: merit.greater_is_better,
            quotas: halving.quotas.clone(),
            trials: trials.iter().map(entry).collect(),
        }
    }

    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE);
        if !path.exists() {
            return Ok(None);
        }
        let unusable = |cause: String| {
            let cause = format!("{} is damaged, or is no sweep's: {cause}", path.display());
            Error::input(cause, "choose another `train.output_dir`, or delete this one")
        };
        let stored: Value =
            serde_json::from_str(&files::read_text(&path)?).map_err(|cause| unusable(cause.to_string()))?;
        if let Some(version) = stored["format_version"].as_u64().filter(|version| *version > FORMAT_VERSION) {
            let cause = format!(
                "{} has the format {version}; this version reads up to {FORMAT_VERSION}",
                path.display()
            );
            return Err(Error::input(cause, "use a newer `peft`"));
        }
        let manifest: Self = serde_json::from_value(stored).map_err(|cause| unusable(cause.to_string()))?;
        // Overwriting removes the folders of these names.
        let is_inside =
            |name: &str| matches!(Vec::from_iter(Path::new(name).components())[..], [Component::Normal(_)]);
        if let Some(name) = manifest.names().find(|name| !is_inside(name)) {
            return Err(unusable(format!("`{name}` is no trial's name")));
        }
        Ok(Some(manifest))
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        files::write_json(&folder.join(FILE), self)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.trials.iter().map(|trial| trial.name.as_str())
    }

    /// Today's date would change the rows of a sweep that began on another day.
    pub fn pin_dates(&self, variants: &mut [Variant]) {
        for (Variant { recipe, .. }, begun) in variants.iter_mut().zip(&self.trials) {
            let date = || Some(begun.settings.get("data.template_date")?.as_str()?.to_owned());
            recipe.data.template_date = recipe.data.template_date.take().or_else(date);
        }
    }

    /// A line for each thing that `now` has otherwise. Keys that are newer than this manifest do not count.
    pub fn differences(&self, now: &Self) -> Vec<String> {
        if !self.names().eq(now.names()) {
            return vec![format!("the trials, which were {:.300}", Vec::from_iter(self.names()).join(", "))];
        }
        let mut found = BTreeSet::new();
        if self.quotas != now.quotas {
            found.insert(format!("pruning, which was {}", if self.quotas.is_empty() { "off" } else { "on" }));
        }
        if (&self.metric, self.greater_is_better) != (&now.metric, now.greater_is_better) {
            found.insert(format!("the ranking, which was by {}", self.metric));
        }
        let shown = |value: &Value| if value.is_null() { "unset".to_owned() } else { value.to_string() };
        for (before, now) in self.trials.iter().zip(&now.trials) {
            for (key, old) in &before.settings {
                let new = now.settings.get(key).filter(|new| *new != old);
                found.extend(new.map(|new| format!("`{key}`, from {} to {}", shown(old), shown(new))));
            }
            if before.data_fingerprint != now.data_fingerprint {
                found.insert("the training rows".to_owned());
            }
            if before.eval_fingerprint != now.eval_fingerprint {
                found.insert("the evaluation rows".to_owned());
            }
        }
        found.into_iter().collect()
    }
}
