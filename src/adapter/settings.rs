//! PEFT's `adapter_config.json`.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Module, targets};
use crate::config::{self, MAX_RANK, Targets};
use crate::error::{Error, Result};
use crate::files::{damaged, read_json, write_json};

pub const CONFIG_FILE: &str = "adapter_config.json";

/// Fields that may have any value, because they do not change what a saved adapter computes.
const HARMLESS: &[&str] = &[
    "auto_mapping",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
];

/// What PEFT adds to `modules_to_save` for a classifier.
const CLASSIFIERS: [&str; 3] = ["classifier", "pre_classifier", "score"];

#[derive(Debug, Clone)]
pub struct Settings {
    pub rank: usize,
    pub alpha: f64,
    pub dropout: f64,
    pub targets: Targets,
    /// These two follow from the model, and are only written.
    pub(super) classifies: bool,
    pub(super) transposed: bool,
    /// The model and revision that a loaded adapter names.
    pub base: Option<(String, Option<String>)>,
}

#[derive(Deserialize)]
struct Stored {
    r: Option<usize>,
    lora_alpha: Option<f64>,
    lora_dropout: Option<f64>,
    target_modules: Option<Targets>,
    base_model_name_or_path: Option<String>,
    revision: Option<String>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// Whether a field leaves the adapter a plain LoRA. One that is unknown does so only while it is off.
fn is_plain(key: &str, value: &Value) -> bool {
    match (key, value) {
        ("peft_type", _) => value == "LORA",
        ("task_type", Value::String(task)) => task == "CAUSAL_LM" || task == "SEQ_CLS",
        ("modules_to_save", Value::Array(names)) => {
            names.iter().all(|name| CLASSIFIERS.iter().any(|known| name == known))
        }
        ("bias", Value::String(bias)) => bias == "none",
        // The other starts change the base model's weights.
        ("init_lora_weights", Value::String(start)) => {
            ["gaussian", "eva", "orthogonal"].contains(&start.as_str())
        }
        ("init_lora_weights", _) | (_, Value::Null | Value::Bool(false)) => true,
        _ => HARMLESS.contains(&key) || *value == json!([]) || *value == json!({}),
    }
}

fn no_adapter(folder: &Path) -> Error {
    let cause = format!("there is no adapter in {}: it has no {CONFIG_FILE}", folder.display());
    let hint = match newest_checkpoint(folder) {
        Some(newest) => format!(
            "its run is not finished: give {}, or carry on with `peft train --resume`",
            newest.display()
        ),
        None => "give the folder of a finished run, of a checkpoint, or of a PEFT adapter".to_owned(),
    };
    Error::input(cause, hint)
}

/// Of ours, or of transformers' trainer, which names them alike.
fn newest_checkpoint(run: &Path) -> Option<PathBuf> {
    let step = |path: &Path| path.file_name()?.to_str()?.strip_prefix("checkpoint-")?.parse::<usize>().ok();
    let paths = run.read_dir().ok()?.flatten().map(|entry| entry.path());
    paths
        .filter(|path| step(path).is_some() && path.join(CONFIG_FILE).is_file())
        .max_by_key(|path| step(path))
}

impl Settings {
    pub fn from_recipe(lora: &config::Lora) -> Self {
        let targets = lora.target_modules.clone();
        Self {
            rank: lora.r,
            alpha: lora.lora_alpha,
            dropout: lora.lora_dropout,
            targets,
            classifies: false,
            transposed: false,
            base: None,
        }
    }

    pub fn check_targets(&self, modules: &[Module]) -> Result<()> {
        targets::select(&self.targets, modules).map(drop)
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG_FILE);
        if !path.is_file() {
            return Err(no_adapter(folder));
        }
        let stored: Stored = read_json(&path)?;
        if let Some((key, value)) = stored.others.iter().find(|(key, value)| !is_plain(key, value)) {
            let cause = format!("{}: `{key}` = {value} is not supported yet", path.display());
            return Err(Error::input(cause, "use a plain LoRA adapter"));
        }
        // The defaults are PEFT's.
        let settings = Self {
            rank: stored.r.unwrap_or(8),
            alpha: stored.lora_alpha.unwrap_or(8.0),
            dropout: stored.lora_dropout.unwrap_or(0.0),
            targets: stored
                .target_modules
                .unwrap_or_else(|| Targets::Names(vec!["q_proj".into(), "v_proj".into()])),
            classifies: false,
            transposed: false,
            base: stored.base_model_name_or_path.map(|name| (name, stored.revision)),
        };
        if !(1..=MAX_RANK).contains(&settings.rank) || !(0.0..1.0).contains(&settings.dropout) {
            return Err(damaged(&path, "`r` or `lora_dropout` is out of range"));
        }
        Ok(settings)
    }

    /// Writes only fields that every release of PEFT knows.
    pub(super) fn write(&self, folder: &Path, base: &str, revision: Option<&str>) -> Result<()> {
        let alpha = if self.alpha.fract() == 0.0 { json!(self.alpha as i64) } else { json!(self.alpha) };
        let config = json!({
            "peft_type": "LORA",
            "task_type": if self.classifies { "SEQ_CLS" } else { "CAUSAL_LM" },
            "modules_to_save": self.classifies.then_some(CLASSIFIERS),
            "base_model_name_or_path": base,
            "revision": revision,
            "r": self.rank,
            "lora_alpha": alpha,
            "lora_dropout": self.dropout,
            "target_modules": self.targets,
            "bias": "none",
            "fan_in_fan_out": self.transposed,
            "inference_mode": true,
        });
        write_json(&folder.join(CONFIG_FILE), &config)
    }
}
