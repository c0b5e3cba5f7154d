//! PEFT's `adapter_config.json`.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::experts::{self, FUSED_PATTERN};
use super::filters::TargetFilters;
use super::module::{Kind, Module};
use super::targets::{self, CLASSIFIERS};
use crate::config::{self, Init, MAX_RANK, Patterns, Quant, Recipe, Targets};
use crate::error::{Error, Result};
use crate::files::{self, damaged, read_json, write_json};

pub const CONFIG_FILE: &str = "adapter_config.json";
/// This file lies beside a PiSSA or LoftQ adapter, and says how to take its matrices apart again.
pub const INIT_FILE: &str = "adapter_start.json";

/// Fields that may have any value, because they do not change what a saved adapter computes.
const HARMLESS: &[&str] = &[
    "auto_mapping",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "loftq_config",
    "megatron_core",
    "merge_weights",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
];

/// These are far beyond any adapter. Each pattern is compiled, and tried on every module.
const MAX_CONFIG_BYTES: u64 = 1 << 20;
const MAX_PATTERNS: usize = 4096;
const MAX_ALPHA: f64 = 1e8;

/// What PEFT targets, in one family or another, when it is told nothing.
const USUAL_TARGETS: [&str; 5] = ["q_proj", "v_proj", "c_attn", "query", "value"];

#[derive(Debug, Clone)]
pub struct Settings {
    pub sizes: Sizes,
    pub dropout: f64,
    pub targets: Targets,
    /// `target_parameters`: routers and experts.
    pub parameters: Vec<String>,
    pub(super) filters: TargetFilters,
    pub rslora: bool,
    pub dora: bool,
    /// `modules_to_save`, without a classifier's head.
    pub saved: Vec<String>,
    pub init: Init,
    /// The quantization whose error LoftQ's initialization makes up for.
    pub(super) corrected: Option<Quant>,
    /// These two follow from the model, and are only written.
    pub(super) classifies: bool,
    pub(super) transposed: bool,
    /// The model and revision that a loaded adapter names.
    pub base: Option<(String, Option<String>)>,
}

/// The ranks and the alphas.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sizes {
    pub r: usize,
    pub lora_alpha: f64,
    pub rank_pattern: Patterns<usize>,
    pub alpha_pattern: Patterns<f64>,
}

impl Sizes {
    fn check(&self) -> Result<(), String> {
        if self.rank_pattern.0.len().max(self.alpha_pattern.0.len()) > MAX_PATTERNS {
            return Err(format!("`rank_pattern` and `alpha_pattern` may have {MAX_PATTERNS} entries each"));
        }
        let mut ranks = self.rank_pattern.values().chain([self.r]);
        if let Some(rank) = ranks.find(|rank| !(1..=MAX_RANK).contains(rank)) {
            return Err(format!("`r` or `rank_pattern` has {rank}, not a rank from 1 to {MAX_RANK}"));
        }
        let mut alphas = self.alpha_pattern.values().chain([self.lora_alpha]);
        if let Some(alpha) = alphas.find(|alpha| alpha.abs() > MAX_ALPHA) {
            return Err(format!(
                "`lora_alpha` or `alpha_pattern` has {alpha:e}, and the limit is {MAX_ALPHA:e}"
            ));
        }
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
struct StoredInit {
    init_lora_weights: Init,
    corrected: Option<Quant>,
    /// The ranks and alphas of training, which are not those of the file.
    sizes: Sizes,
}

#[derive(Deserialize)]
struct Stored {
    r: Option<usize>,
    lora_alpha: Option<f64>,
    lora_dropout: Option<f64>,
    target_modules: Option<Targets>,
    target_parameters: Option<Vec<String>>,
    use_rslora: Option<bool>,
    use_dora: Option<bool>,
    rank_pattern: Option<Patterns<usize>>,
    alpha_pattern: Option<Patterns<f64>>,
    modules_to_save: Option<Vec<String>>,
    base_model_name_or_path: Option<String>,
    revision: Option<String>,
    #[serde(flatten)]
    filters: TargetFilters,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// Whether a field is one that needs no attention. One that is unknown is so only while it is off.
fn is_plain(key: &str, value: &Value) -> bool {
    match (key, value) {
        ("peft_type", _) => value == "LORA",
        ("task_type", Value::String(task)) => {
            ["CAUSAL_LM", "SEQ_CLS", "TOKEN_CLS", "FEATURE_EXTRACTION"].contains(&task.as_str())
        }
        ("bias", Value::String(bias)) => bias == "none",
        // The other initializations change the base model's weights.
        ("init_lora_weights", Value::String(init)) => {
            ["gaussian", "eva", "orthogonal"].contains(&init.as_str())
        }
        ("init_lora_weights", _) | (_, Value::Null | Value::Bool(false)) => true,
        _ => HARMLESS.contains(&key) || *value == json!([]) || *value == json!({}),
    }
}

fn read_settings<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let size = path.metadata().map_err(|cause| Error::unreadable(path, cause))?.len();
    if size > MAX_CONFIG_BYTES {
        return Err(damaged(path, format!("it has {size} bytes, and the limit is {MAX_CONFIG_BYTES}")));
    }
    read_json(path)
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

/// Finds our checkpoints and those of transformers' trainer, which names them alike.
fn newest_checkpoint(run: &Path) -> Option<PathBuf> {
    let step = |path: &Path| path.file_name()?.to_str()?.strip_prefix("checkpoint-")?.parse::<usize>().ok();
    let paths = run.read_dir().ok()?.flatten().map(|entry| entry.path());
    paths
        .filter(|path| step(path).is_some() && path.join(CONFIG_FILE).is_file())
        .max_by_key(|path| step(path))
}

/// A classifier's head is saved whether it is named or not.
fn without_classifiers(names: &[String]) -> Vec<String> {
    let mut names: Vec<_> =
        names.iter().filter(|name| !CLASSIFIERS.contains(&name.as_str())).cloned().collect();
    names.sort();
    names.dedup();
    names
}

impl Settings {
    pub fn from_recipe(lora: &config::Lora) -> Self {
        let config::Lora { r, lora_alpha, rank_pattern, alpha_pattern, .. } = lora.clone();
        Self {
            sizes: Sizes { r, lora_alpha, rank_pattern, alpha_pattern },
            dropout: lora.lora_dropout,
            targets: lora.target_modules.clone(),
            parameters: lora.target_parameters.clone(),
            filters: TargetFilters::default(),
            rslora: lora.use_rslora,
            dora: lora.use_dora,
            saved: without_classifiers(&lora.modules_to_save),
            init: lora.init_lora_weights,
            corrected: None,
            classifies: false,
            transposed: false,
            base: None,
        }
    }

    /// The recipe's keys that describe an adapter of these settings, with the rest from `lora`.
    pub fn to_recipe(&self, lora: &config::Lora) -> config::Lora {
        let Sizes { r, lora_alpha, rank_pattern, alpha_pattern } = self.sizes.clone();
        config::Lora {
            r,
            lora_alpha,
            rank_pattern,
            alpha_pattern,
            lora_dropout: self.dropout,
            target_modules: self.targets.clone(),
            target_parameters: self.parameters.clone(),
            use_rslora: self.rslora,
            use_dora: self.dora,
            modules_to_save: self.saved.clone(),
            init_lora_weights: self.init,
            ..lora.clone()
        }
    }

    /// The modules that get an adapter. As in PEFT, one that is trained whole gets none.
    pub(super) fn adapted<'a>(&self, modules: &'a [Module]) -> Result<Vec<&'a Module>> {
        let parameters = self.adapted_parameters(modules)?;
        let mut selected = targets::select(&self.targets, modules, !parameters.is_empty())?;
        let whole = targets::trained_whole(&self.saved, modules)?;
        self.filters.apply(&self.targets, &mut selected)?;
        selected.extend(parameters);
        if selected.is_empty() {
            let cause = "`exclude_modules` or `layers_to_transform` leaves no target";
            return Err(Error::input(cause, "check that the adapter was made for this base model"));
        }
        selected.retain(|module| whole.iter().all(|other| other.path != module.path));
        if selected.is_empty() {
            return Err(Error::input("every target is in `modules_to_save`", "target other modules too"));
        }
        match selected.iter().find(|module| self.dora && module.kind == Kind::Embedding) {
            Some(module) => Err(Error::input(
                format!("DoRA on the embedding `{}` is not supported", module.path),
                "put the embedding in `modules_to_save`, or turn `use_dora` off",
            )),
            None => Ok(selected),
        }
    }

    /// The routers and experts that get an adapter, in the model's order.
    fn adapted_parameters<'a>(&self, modules: &'a [Module]) -> Result<Vec<&'a Module>> {
        let chosen =
            [experts::reached_by(&self.targets, modules)?, experts::named(&self.parameters, modules)?]
                .concat();
        let Some(first) = chosen.first() else { return Ok(chosen) };
        // PEFT could not load such an adapter.
        let obstacles = [
            (self.dropout > 0.0, "set `lora_dropout` to 0"),
            (self.dora, "turn `use_dora` off"),
            (self.init.decomposes(), "use another `init_lora_weights`"),
        ];
        if let Some((_, remedy)) = obstacles.iter().find(|(applies, _)| *applies) {
            return Err(Error::input(
                format!(
                    "`{}` is a target, and routers and experts take only plain LoRA, without dropout",
                    first.path
                ),
                format!("{remedy}, or target only attention's layers"),
            ));
        }
        Ok(modules.iter().filter(|module| chosen.iter().any(|one| std::ptr::eq(*one, *module))).collect())
    }

    /// As in PEFT, the experts' gate and `up` that are targeted by their own names get the rank that they would have
    /// apart.
    pub fn add_fused_patterns(&mut self, modules: &[Module]) -> Result<()> {
        if experts::reached_by(&self.targets, modules)?.iter().any(|module| module.aliases().len() > 1) {
            let Sizes { r, lora_alpha, rank_pattern, alpha_pattern } = &mut self.sizes;
            rank_pattern.add_if_absent(FUSED_PATTERN, 2 * *r);
            alpha_pattern.add_if_absent(FUSED_PATTERN, 2.0 * *lora_alpha);
        }
        Ok(())
    }

    /// The same settings as they are saved: with targets that select exactly what they do now, and with no filters.
    pub fn resolved(mut self, modules: &[Module]) -> Result<Self> {
        let (parameters, others): (Vec<_>, Vec<_>) =
            self.adapted(modules)?.into_iter().partition(|module| module.is_parameter());
        self.add_fused_patterns(modules)?;
        self.targets = targets::spell(&others, modules);
        self.parameters = experts::spell(&parameters, modules)?;
        self.filters = TargetFilters::default();
        Ok(self)
    }

    /// The rank and the scale of the adapter on each of `modules`.
    pub(super) fn ranks_and_scales(&self, modules: &[&Module]) -> Result<Vec<(usize, f32)>> {
        let Sizes { r, lora_alpha, rank_pattern: ranks, alpha_pattern: alphas } = &self.sizes;
        let of_module = |(rank, alpha): (Option<usize>, Option<usize>)| {
            let rank = rank.map_or(*r, |index| ranks.0[index].1);
            (rank, (alpha.map_or(*lora_alpha, |index| alphas.0[index].1) / self.divisor(rank)) as f32)
        };
        let matched = targets::first_matches(ranks, modules)?.into_iter();
        Ok(matched.zip(targets::first_matches(alphas, modules)?).map(of_module).collect())
    }

    /// Checks a recipe's `[lora]` against a model. It is stricter than PEFT, whose adapters still load.
    pub fn check(recipe: &Recipe, modules: &[Module]) -> Result<()> {
        let lora = &recipe.lora;
        let at = |key| move |error: Error| error.at(recipe.place_of(key));
        let settings = Self::from_recipe(lora);
        let classifies = modules.iter().any(|module| module.kind == Kind::Classifier);
        let names = if classifies { &settings.saved } else { &lora.modules_to_save };
        let whole = targets::trained_whole(names, modules).map_err(at("lora.modules_to_save"))?;
        experts::named(&settings.parameters, modules).map_err(at("lora.target_parameters"))?;
        let parameters = settings.adapted_parameters(modules).map_err(at("lora.target_modules"))?;
        let targeted = targets::select(&settings.targets, modules, !parameters.is_empty())
            .map_err(at("lora.target_modules"))?;
        let is_both = |one: &&&Module| !one.is_linear() && whole.iter().any(|other| other.path == one.path);
        if let Some(module) = targeted.iter().find(is_both) {
            let cause = format!("has `{}`, which is a target too", module.path);
            return Err(recipe.error("lora.modules_to_save", cause, "keep it in one of the two lists"));
        }
        let adapted = settings.adapted(modules).map_err(at("lora.target_modules"))?;
        targets::check_patterns(&lora.rank_pattern, &adapted).map_err(at("lora.rank_pattern"))?;
        targets::check_patterns(&lora.alpha_pattern, &adapted).map_err(at("lora.alpha_pattern"))
    }

    fn divisor(&self, rank: usize) -> f64 {
        if self.rslora { (rank as f64).sqrt() } else { rank as f64 }
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG_FILE);
        if !path.is_file() {
            return Err(no_adapter(folder));
        }
        let stored: Stored = read_settings(&path)?;
        if let Some((key, value)) = stored.others.iter().find(|(key, value)| !is_plain(key, value)) {
            let cause = format!("{}: `{key}` = {value} is not supported yet", path.display());
            let converted = "have PEFT save it with `path_initial_model_for_weight_conversion`";
            let hint = if key == "init_lora_weights" { converted } else { "use an adapter without it" };
            return Err(Error::input(cause, hint));
        }
        let is_gaussian = stored.others.get("init_lora_weights").is_some_and(|init| init == "gaussian");
        // The defaults are PEFT's.
        let mut settings = Self::from_recipe(&config::Lora {
            r: stored.r.unwrap_or(8),
            lora_alpha: stored.lora_alpha.unwrap_or(8.0),
            lora_dropout: stored.lora_dropout.unwrap_or(0.0),
            target_modules: stored
                .target_modules
                .unwrap_or_else(|| Targets::Names(USUAL_TARGETS.map(String::from).into())),
            target_parameters: stored.target_parameters.unwrap_or_default(),
            use_rslora: stored.use_rslora.unwrap_or(false),
            use_dora: stored.use_dora.unwrap_or(false),
            rank_pattern: stored.rank_pattern.unwrap_or_default(),
            alpha_pattern: stored.alpha_pattern.unwrap_or_default(),
            modules_to_save: stored.modules_to_save.unwrap_or_default(),
            init_lora_weights: if is_gaussian { Init::Gaussian } else { Init::Uniform },
            ..Default::default()
        });
        settings.filters = stored.filters;
        settings.base = stored.base_model_name_or_path.map(|name| (name, stored.revision));
        if folder.join(INIT_FILE).is_file() {
            let init: StoredInit = read_settings(&folder.join(INIT_FILE))?;
            settings.init = init.init_lora_weights;
            settings.corrected = init.corrected;
            settings.sizes = init.sizes;
        }
        settings.sizes.check().map_err(|cause| damaged(&path, cause))?;
        if !(0.0..1.0).contains(&settings.dropout) {
            return Err(damaged(
                &path,
                format!("`lora_dropout` is {}, not a rate below 1", settings.dropout),
            ));
        }
        Ok(settings)
    }

    /// With the initial weights in the file, every rank is twice that of training, and every scale the same.
    fn stored_sizes(&self) -> Sizes {
        let Sizes { r, lora_alpha, rank_pattern, alpha_pattern } = &self.sizes;
        let times = if self.init.decomposes() { 2 } else { 1 };
        Sizes {
            r: r * times,
            lora_alpha: lora_alpha * self.divisor(times),
            rank_pattern: rank_pattern.map(|rank| rank * times),
            alpha_pattern: alpha_pattern.map(|alpha| alpha * self.divisor(times)),
        }
    }

    fn write_init(&self, path: &Path) -> Result<()> {
        let init =
            StoredInit { init_lora_weights: self.init, corrected: self.corrected, sizes: self.sizes.clone() };
        if self.init.decomposes() { write_json(path, &init) } else { files::remove(path) }
    }

    /// Fields that older releases of PEFT do not know are written only where they are needed.
    pub(super) fn write(
        &self,
        folder: &Path,
        base: &str,
        revision: Option<&str>,
        task_type: &str,
    ) -> Result<()> {
        self.write_init(&folder.join(INIT_FILE))?;
        let Sizes { r, lora_alpha: alpha, rank_pattern, alpha_pattern } = self.stored_sizes();
        let classifiers = CLASSIFIERS.into_iter().filter(|_| self.classifies);
        let saved: Vec<_> = self.saved.iter().map(String::as_str).chain(classifiers).collect();
        let mut config = json!({
            "peft_type": "LORA",
            "task_type": task_type,
            "modules_to_save": (!saved.is_empty()).then_some(saved),
            "base_model_name_or_path": base,
            "revision": revision,
            "r": r,
            "lora_alpha": if alpha.fract() == 0.0 { json!(alpha as i64) } else { json!(alpha) },
            "lora_dropout": self.dropout,
            "target_modules": self.targets,
            "bias": "none",
            "fan_in_fan_out": self.transposed,
            "inference_mode": true,
        });
        for (key, is_needed, value) in [
            ("target_parameters", !self.parameters.is_empty(), json!(self.parameters)),
            ("use_rslora", self.rslora, json!(true)),
            ("use_dora", self.dora, json!(true)),
            ("rank_pattern", !rank_pattern.0.is_empty(), json!(rank_pattern)),
            ("alpha_pattern", !alpha_pattern.0.is_empty(), json!(alpha_pattern)),
            ("init_lora_weights", self.init == Init::Gaussian, json!(self.init)),
        ] {
            if is_needed {
                config[key] = value;
            }
        }
        write_json(&folder.join(CONFIG_FILE), &config)
    }
}
