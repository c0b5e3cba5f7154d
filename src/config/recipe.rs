//! The recipe's sections and keys, with their defaults.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::choices::{ComputeDtype, Kernels, Optim, Quant, Scheduler, Strategy, Task};
use super::data::{Data, TEMPLATE_ARGUMENTS_KEY};
use super::devices::{Bytes, DeviceMap, DeviceName, Replicas};
use super::score::Score;
use super::trackers::ReportTo;
use super::values::{ClassWeights, GradientCheckpointing, Steps, Targets};
use super::variants::{Init, Patterns};
use crate::error::{Error, Result};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Recipe {
    pub model: Model,
    pub lora: Lora,
    pub data: Data,
    pub train: Train,
    pub score: Score,
    /// Where each key that the user set came from.
    #[serde(skip)]
    pub(super) origins: BTreeMap<String, String>,
    /// Whether it has all that it is to take from the run of `lora.init_from`.
    #[serde(skip)]
    pub(super) has_inherited: bool,
    /// Whether `data.system` is an earlier run's, and so is only for the rows that are chats.
    #[serde(skip)]
    pub system_is_inherited: bool,
}

impl Recipe {
    pub fn is_set(&self, key: &str) -> bool {
        self.origins.contains_key(key)
    }

    /// A key and where it was set, for messages.
    pub fn place_of(&self, key: &str) -> String {
        self.origins.get(key).map_or_else(|| format!("`{key}`"), |origin| format!("{origin}: `{key}`"))
    }

    pub fn error(&self, key: &str, cause: impl Display, hint: impl Display) -> Error {
        Error::input(format!("{} {cause}", self.place_of(key)), hint)
    }

    /// Fails unless `holds`, with an error that quotes the key's value and asks for `what`.
    pub(super) fn require(&self, holds: bool, key: &str, what: &str) -> Result<()> {
        if holds {
            return Ok(());
        }
        let value = match self.entries().remove(key) {
            // JSON has no NaN or infinity, and writes them as null.
            None | Some(serde_json::Value::Null) => "a number that is not finite".to_owned(),
            Some(value) => value.to_string(),
        };
        Err(self.error(key, format!("cannot be {value}"), format!("give {what}")))
    }

    /// Names the configuration, the split and the commit of each Hub data set, so that the recipe repeats.
    pub fn pin_data_sets(&mut self) -> Result<()> {
        self.data.train.pin("data.train").map_err(|error| error.at(self.place_of("data.train")))?;
        self.data.eval.pin("data.eval").map_err(|error| error.at(self.place_of("data.eval")))
    }

    /// The type that is asked for, and the key that asks for it.
    pub fn compute_dtype(&self) -> (&'static str, ComputeDtype) {
        match self.model.compute_dtype {
            ComputeDtype::Auto if self.train.bf16 => ("train.bf16", ComputeDtype::Bf16),
            ComputeDtype::Auto if self.train.fp16 => ("train.fp16", ComputeDtype::F16),
            asked => ("model.compute_dtype", asked),
        }
    }

    /// Whether evaluations generate answers, and grade them.
    pub fn scores_answers(&self) -> bool {
        self.score.has_graders() && self.train.task != Task::Classify
    }

    pub fn to_toml(&self) -> Result<String> {
        let mut text = toml::to_string(self)
            .map_err(|cause| Error::failure(format!("cannot write the recipe: {cause}")))?;
        // An empty table says that the arguments of `lora.init_from` are not wanted.
        if self.is_set(TEMPLATE_ARGUMENTS_KEY) && self.data.chat_template_kwargs.is_empty() {
            text += &format!("\n[{TEMPLATE_ARGUMENTS_KEY}]\n");
        }
        Ok(text)
    }

    /// Every key with its value, which is null where it is unset.
    pub fn entries(&self) -> BTreeMap<String, serde_json::Value> {
        let sections: BTreeMap<String, BTreeMap<String, serde_json::Value>> =
            serde_json::to_value(self).and_then(serde_json::from_value).unwrap_or_default();
        let keys = |(section, keys): (String, BTreeMap<_, _>)| {
            keys.into_iter().map(move |(key, value)| (format!("{section}.{key}"), value))
        };
        let mut entries: BTreeMap<_, _> = sections.into_iter().flat_map(keys).collect();
        // These are not written while they are empty.
        for key in [TEMPLATE_ARGUMENTS_KEY, "data.ignored_keys"] {
            entries.entry(key.to_owned()).or_default();
        }
        entries
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Model {
    pub name_or_path: String,
    pub revision: String,
    pub gguf_file: Option<String>,
    /// `"auto"` leaves the key unset, and a job then chooses.
    pub quant: Quant,
    pub double_quant: bool,
    pub additional_tokens: Vec<String>,
    /// Read it through [`Recipe::compute_dtype`].
    pub compute_dtype: ComputeDtype,
    pub kernels: Kernels,
    pub device_map: DeviceMap,
    pub max_memory: BTreeMap<DeviceName, Bytes>,
    pub dropout: Option<f64>,
    /// Whether an adapter may be loaded on a base that it was not trained on.
    pub allow_other_base: bool,
}

impl Default for Model {
    fn default() -> Self {
        Self {
            name_or_path: String::new(),
            revision: "main".to_owned(),
            gguf_file: None,
            quant: Quant::Int8,
            double_quant: true,
            additional_tokens: Vec::new(),
            compute_dtype: ComputeDtype::Auto,
            kernels: Kernels::Fused,
            device_map: DeviceMap::Auto,
            max_memory: BTreeMap::new(),
            dropout: None,
            allow_other_base: false,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Lora {
    pub r: usize,
    pub lora_alpha: f64,
    pub lora_dropout: f64,
    pub target_modules: Targets,
    pub target_parameters: Vec<String>,
    pub use_rslora: bool,
    pub use_dora: bool,
    pub rank_pattern: Patterns<usize>,
    pub alpha_pattern: Patterns<f64>,
    pub modules_to_save: Vec<String>,
    pub init_lora_weights: Init,
    pub loraplus_lr_ratio: f64,
    pub init_from: Option<PathBuf>,
}

impl Default for Lora {
    fn default() -> Self {
        Self {
            r: 16,
            lora_alpha: 32.0,
            lora_dropout: 0.0,
            target_modules: Targets::all_linear(),
            target_parameters: Vec::new(),
            use_rslora: false,
            use_dora: false,
            rank_pattern: Patterns::default(),
            alpha_pattern: Patterns::default(),
            modules_to_save: Vec::new(),
            init_lora_weights: Init::Uniform,
            loraplus_lr_ratio: 1.0,
            init_from: None,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Train {
    pub task: Task,
    pub output_dir: PathBuf,
    pub overwrite_output_dir: bool,
    pub per_device_train_batch_size: usize,
    pub gradient_accumulation_steps: usize,
    /// A job resolves `auto`.
    pub data_parallel: Replicas,
    pub num_train_epochs: f64,
    /// It counts only if it is positive, as in transformers.
    pub max_steps: i64,
    pub learning_rate: f64,
    pub lr_scheduler_type: Scheduler,
    pub warmup_steps: Steps,
    pub weight_decay: f64,
    pub max_grad_norm: f64,
    pub optim: Optim,
    pub adam_beta1: f64,
    pub adam_beta2: f64,
    pub adam_epsilon: f64,
    pub gradient_checkpointing: GradientCheckpointing,
    pub activation_offloading: bool,
    pub bf16: bool,
    pub fp16: bool,
    pub group_by_length: bool,
    pub shuffle: bool,
    pub packing: bool,
    pub seed: u64,
    pub logging_steps: Steps,
    pub report_to: ReportTo,
    pub run_name: Option<String>,
    pub logging_dir: Option<PathBuf>,
    pub per_device_eval_batch_size: usize,
    pub eval_strategy: Strategy,
    /// If this is unset, evaluation comes only at the end.
    pub eval_steps: Option<Steps>,
    pub save_strategy: Strategy,
    /// If this is unset, checkpoints are written by the clock.
    pub save_steps: Option<Steps>,
    pub save_total_limit: Option<usize>,
    pub metric_for_best_model: Option<String>,
    pub greater_is_better: Option<bool>,
    pub load_best_model_at_end: bool,
    pub early_stopping_patience: Option<NonZeroUsize>,
    pub early_stopping_threshold: f64,
    pub beta: f64,
    pub class_weights: Option<ClassWeights>,
    pub l1_coef: f64,
    /// Where it is unset, the task and the model's config decide.
    pub router_aux_loss_coef: Option<f64>,
}

impl Default for Train {
    fn default() -> Self {
        Self {
            task: Task::Sft,
            output_dir: "runs/lora".into(),
            overwrite_output_dir: false,
            per_device_train_batch_size: 4,
            gradient_accumulation_steps: 1,
            data_parallel: Replicas(None),
            num_train_epochs: 1.0,
            max_steps: -1,
            learning_rate: 2e-4,
            lr_scheduler_type: Scheduler::Linear,
            warmup_steps: Steps::whole(0),
            weight_decay: 0.0,
            max_grad_norm: 1.0,
            optim: Optim::PagedAdamw8bit,
            adam_beta1: 0.9,
            adam_beta2: 0.999,
            adam_epsilon: 1e-8,
            gradient_checkpointing: GradientCheckpointing::Auto,
            activation_offloading: false,
            bf16: false,
            fp16: false,
            group_by_length: true,
            shuffle: true,
            packing: false,
            seed: 42,
            logging_steps: Steps::whole(1),
            report_to: ReportTo::Only(Vec::new()),
            run_name: None,
            logging_dir: None,
            per_device_eval_batch_size: 8,
            eval_strategy: Strategy::Steps,
            eval_steps: None,
            save_strategy: Strategy::Steps,
            save_steps: None,
            save_total_limit: None,
            metric_for_best_model: None,
            greater_is_better: None,
            load_best_model_at_end: false,
            early_stopping_patience: None,
            early_stopping_threshold: 0.0,
            beta: 0.1,
            class_weights: None,
            l1_coef: 0.0,
            router_aux_loss_coef: None,
        }
    }
}

impl Train {
    /// The rows that all replicas together take in one optimizer step.
    pub fn rows_a_step(&self) -> usize {
        let of_one = self.per_device_train_batch_size.saturating_mul(self.gradient_accumulation_steps);
        of_one.saturating_mul(self.data_parallel.0.unwrap_or(1))
    }
}
