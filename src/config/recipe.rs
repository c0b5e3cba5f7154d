//! The recipe's sections and keys, with their defaults.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::choices::{ComputeDtype, Kernels, Optim, Quant, Scheduler, Strategy};
use super::data::{Data, TEMPLATE_ARGUMENTS_KEY};
use super::devices::{Bytes, DeviceMap, DeviceName, Replicas};
use super::score::Score;
use super::task::{KEYS_OF_TASKS, LossType, RatioLevel, RewardScaling, RowKind, Task};
use super::trackers::ReportTo;
use super::values::{ClassWeights, GradientCheckpointing, Steps, Targets};
use super::variants::{Init, Patterns};
use crate::error::{Error, Result};

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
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
    /// Whether `model.device_map` is only where an adapter was trained, perhaps on another machine.
    #[serde(skip)]
    pub devices_are_inherited: bool,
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
        self.score.has_graders() && self.train.task.writes_text()
    }

    /// The most tokens of an answer that is sampled in training.
    pub fn sampled_length(&self) -> usize {
        self.data.max_completion_length.map_or(self.score.max_new_tokens, usize::from)
    }

    pub fn to_toml(&self) -> Result<String> {
        let unwritable = |cause| Error::failure(format!("cannot write the recipe: {cause}"));
        let mut sections = toml::Table::try_from(self).map_err(unwritable)?;
        for (section, keys) in &mut sections {
            let is_of_other_tasks = |name: &str| {
                let key = format!("{section}.{name}");
                KEYS_OF_TASKS.iter().any(|(own, tasks)| *own == key && !tasks.contains(&self.train.task))
            };
            if let Some(keys) = keys.as_table_mut() {
                keys.retain(|name, _| !is_of_other_tasks(name));
            }
        }
        let mut text = toml::to_string(&sections).map_err(unwritable)?;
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

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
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

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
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

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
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
    pub desirable_weight: f64,
    pub undesirable_weight: f64,
    pub center_rewards_coefficient: f64,
    /// What the cosines of embeddings are multiplied by.
    pub scale: f64,
    pub teacher: Option<String>,
    pub teacher_revision: Option<String>,
    /// Where it is unset, the teacher is quantized as the student is.
    pub teacher_quant: Option<Quant>,
    /// The share of distillation's steps that train on the student's own answers.
    pub lmbda: f64,
    pub temperature: f64,
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f64,
    pub repetition_penalty: f64,
    pub num_generations: usize,
    pub num_iterations: usize,
    pub loss_type: LossType,
    pub epsilon: f64,
    pub epsilon_high: Option<f64>,
    pub scale_rewards: RewardScaling,
    pub importance_sampling_level: RatioLevel,
    pub mask_truncated_completions: bool,
    pub use_bias_correction_kl: bool,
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
            desirable_weight: 1.0,
            undesirable_weight: 1.0,
            center_rewards_coefficient: 0.0,
            scale: 20.0,
            teacher: None,
            teacher_revision: None,
            teacher_quant: None,
            lmbda: 0.0,
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            num_generations: 8,
            num_iterations: 1,
            loss_type: LossType::Dapo,
            epsilon: 0.2,
            epsilon_high: None,
            scale_rewards: RewardScaling::Group,
            importance_sampling_level: RatioLevel::Token,
            mask_truncated_completions: false,
            use_bias_correction_kl: true,
        }
    }
}

impl Train {
    /// The rows that all replicas together take in one optimizer step. As in TRL, GRPO counts its answers.
    pub fn rows_a_step(&self) -> usize {
        let of_one = self.per_device_train_batch_size.saturating_mul(self.gradient_accumulation_steps);
        of_one.saturating_mul(self.data_parallel.0.unwrap_or(1))
    }

    /// How many of a step's rows each of the data's rows becomes.
    pub fn group_size(&self) -> usize {
        if self.task == Task::Grpo { self.num_generations } else { 1 }
    }

    /// The data's rows, or its packs, that one optimizer step takes.
    pub fn units_a_step(&self) -> usize {
        self.rows_a_step() / self.group_size()
    }

    /// Whether some steps train on the model's own answers.
    pub fn samples_answers(&self) -> bool {
        self.task == Task::Grpo || (self.task == Task::Distill && self.lmbda > 0.0)
    }

    /// Whether the classes' weights follow from the training rows.
    pub fn balances_classes(&self) -> bool {
        matches!(self.class_weights, Some(ClassWeights::Named(_)))
    }

    pub fn row_kind(&self) -> RowKind {
        match self.task {
            Task::Grpo => RowKind::Prompts,
            Task::Distill if self.lmbda == 1.0 => RowKind::Prompts,
            Task::Sft | Task::Kto | Task::Distill => RowKind::Answers,
            Task::Orpo | Task::Dpo | Task::Reward => RowKind::Pairs,
            Task::Classify | Task::Regress | Task::MultiLabel => RowKind::Texts,
            Task::TokenClassify => RowKind::Words,
            Task::Embed => RowKind::Matches,
        }
    }

    /// The metric of the best model, without `eval_`.
    pub fn best_metric(&self) -> &str {
        let name = self.metric_for_best_model.as_deref().unwrap_or("loss");
        name.strip_prefix("eval_").unwrap_or(name)
    }

    /// Whether more is better of the metric `name`, which has no `eval_`.
    pub fn prefers_greater(&self, name: &str) -> bool {
        let is_error = name == "mse" || name.ends_with("loss") || name.ends_with("perplexity");
        self.greater_is_better.filter(|_| name == self.best_metric()).unwrap_or(!is_error)
    }
}
