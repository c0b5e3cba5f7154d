//! transformers' `TrainingArguments`, which TRL and LLaMA-Factory take whole, and Axolotl in part.

use super::draft::{Copies, Draft};
use super::keys::{Keys, Reasons, flag_of};

/// The keys that Axolotl has too.
pub const SHARED: Copies = &[
    ("gradient_accumulation_steps", "train.gradient_accumulation_steps", "1"),
    ("max_steps", "train.max_steps", ""),
    ("weight_decay", "train.weight_decay", "0.0"),
    ("max_grad_norm", "train.max_grad_norm", "1.0"),
    ("adam_beta1", "train.adam_beta1", "0.9"),
    ("adam_beta2", "train.adam_beta2", "0.999"),
    ("adam_epsilon", "train.adam_epsilon", "1e-8"),
    ("seed", "train.seed", "42"),
];

const COPIES: Copies = &[
    ("per_device_train_batch_size", "train.per_device_train_batch_size", "8"),
    ("num_train_epochs", "train.num_train_epochs", "3"),
    ("learning_rate", "train.learning_rate", "5e-5"),
    ("logging_steps", "train.logging_steps", "500"),
    ("save_total_limit", "train.save_total_limit", ""),
];

const EVALUATION: Copies = &[
    ("per_device_eval_batch_size", "train.per_device_eval_batch_size", "8"),
    ("load_best_model_at_end", "train.load_best_model_at_end", "false"),
    ("metric_for_best_model", "train.metric_for_best_model", ""),
    ("greater_is_better", "train.greater_is_better", ""),
];

pub const SPEED: &str = "speed and memory, which `peft` manages itself";
pub const DEVICES: &str = "the use of several devices, which `peft` arranges itself";
pub const LOGS: &str = "what is logged, evaluated or saved, and not what is learned";
pub const UPLOADS: &str = "uploads, remote trackers and their secrets are never carried over";
pub const NO_EVALUATION: &str = "nothing is evaluated";
pub const OTHER_OPTIMIZER: &str = "changes the optimizer or the schedule in a way that `peft` does not have";
pub const OTHER_LOSS: &str = "changes the loss in a way that `peft` does not have";
pub const KTO_ESTIMATE: &str = "KTO's KL term is estimated over a whole step, and not over each micro-batch";

const WITHOUT_EFFECT: Reasons = &[
    (
        SPEED,
        "tf32 bf16_full_eval fp16_full_eval half_precision_backend torch_compile* use_liger* liger_* use_cache
         gradient_checkpointing_kwargs activation_checkpointing_kwargs torch_empty_cache_steps auto_find_batch_size
         dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
         dataloader_multiprocessing_context dataloader_in_order remove_unused_columns length_column_name
         full_determinism attn_implementation pad_to_multiple_of dataset_num_proc low_cpu_mem_usage",
    ),
    (
        DEVICES,
        "ddp_* fsdp* accelerator_config parallelism_config local_rank average_tokens_across_devices
         log_on_each_node save_on_each_node",
    ),
    (
        LOGS,
        "logging_strategy logging_first_step logging_nan_inf_filter logging_dir log_level log_level_replica run_name
         disable_tqdm debug skip_memory_metrics include_num_input_tokens_seen include_tokens_per_second
         include_for_metrics batch_eval_metrics prediction_loss_only eval_delay eval_on_start eval_accumulation_steps
         eval_do_concat_batches eval_use_gather_object label_names save_only_model save_safetensors do_eval
         enable_jit_checkpoint ignore_data_skip restore_callback_states_from_checkpoint",
    ),
    (NO_EVALUATION, "eval_steps per_device_eval_batch_size load_best_model_at_end metric_for_best_model greater_is_better"),
    (UPLOADS, "push_to_hub hub_* project trackio_*"),
    ("a run is replaced only by `peft train --overwrite`", "overwrite_output_dir"),
    ("no code of a model's own is run", "trust_remote_code"),
];

const DIFFERENCES: Reasons = &[
    (
        "DeepSpeed's file is not read, so an optimizer, a schedule or clipping that it sets does not apply",
        "deepspeed",
    ),
    ("an epoch's last, smaller batch is trained on too", "dataloader_drop_last"),
    ("`train.seed` orders the rows", "data_seed"),
];

const UNSUPPORTED: Reasons = &[
    (OTHER_OPTIMIZER, "optim_args optim_target_modules lr_scheduler_kwargs"),
    (OTHER_LOSS, "label_smoothing_factor"),
    ("adds noise to the embeddings, which `peft` does not do", "neftune_noise_alpha"),
    (
        "names another trainer's checkpoint, which cannot be resumed; remove it, and start from its adapter with \
         `lora.init_from`",
        "resume_from_checkpoint",
    ),
];

/// Each of transformers' names with ours, and with whether the two keep AdamW's moments alike.
const OPTIMIZERS: &[(&str, (&str, bool))] = &[
    ("adamw_torch", ("adamw_torch", true)),
    ("adamw_torch_fused", ("adamw_torch", true)),
    ("adamw_hf", ("adamw_torch", true)),
    ("adamw_apex_fused", ("adamw_torch", true)),
    ("adamw_8bit", ("adamw_8bit", true)),
    ("adamw_bnb_8bit", ("adamw_8bit", true)),
    ("paged_adamw_8bit", ("paged_adamw_8bit", true)),
    ("paged_adamw_32bit", ("paged_adamw_32bit", true)),
    ("adamw_torch_8bit", ("adamw_8bit", false)),
    ("adamw_torch_4bit", ("adamw_8bit", false)),
];

const SCHEDULES: &[(&str, &str)] = &[
    ("linear", "linear"),
    ("cosine", "cosine"),
    ("constant", "constant"),
    ("constant_with_warmup", "constant_with_warmup"),
];

/// The defaults that a trainer has changed must be in `draft` already, and so must the data.
pub fn translate(keys: &mut Keys, draft: &mut Draft) {
    draft.copy_all(keys, COPIES);
    draft.copy_all(keys, SHARED);
    optimizer(keys, draft, "optim");
    schedule(keys, draft, "lr_scheduler_type", "linear");
    warmup(keys, draft, "0");
    row_order(keys, draft);
    saving(keys, draft);
    evaluation(keys, draft);
    trackers(keys, draft);
    let cpu_key = keys.first_given(&["use_cpu", "no_cuda"]);
    if keys.is_on(cpu_key) {
        draft.set("model.device_map", "cpu", cpu_key);
    }
}

pub fn optimizer(keys: &mut Keys, draft: &mut Draft, key: &str) {
    let (ours, is_alike) = keys.choice(key, OPTIMIZERS).unwrap_or(("adamw_torch", true));
    if !is_alike {
        keys.differs(key, "AdamW's moments are kept in bitsandbytes' 8 bits, and not in torchao's format");
    }
    draft.set("train.optim", ours, key);
}

pub fn schedule(keys: &mut Keys, draft: &mut Draft, key: &str, default: &'static str) {
    let schedule = keys.choice(key, SCHEDULES).unwrap_or(default);
    draft.set("train.lr_scheduler_type", schedule, key);
}

pub fn warmup(keys: &mut Keys, draft: &mut Draft, default: &str) {
    if draft.get("train.lr_scheduler_type").is_some_and(|schedule| schedule.as_str() == Some("constant")) {
        for key in ["warmup_steps", "warmup_ratio"] {
            keys.no_effect(key, "the constant schedule has no warm-up, there as here");
        }
        return;
    }
    let has_no_steps = keys.peek("warmup_steps").is_some_and(|steps| steps == 0);
    let names =
        if has_no_steps { ["warmup_ratio", "warmup_steps"] } else { ["warmup_steps", "warmup_ratio"] };
    let key = keys.first_given(&names);
    if key == "warmup_ratio" && keys.number(key).is_some_and(|share| share >= 1.0) {
        keys.refuse(key, "must be below 1");
    }
    draft.copy(keys, key, "train.warmup_steps", default);
}

fn row_order(keys: &mut Keys, draft: &mut Draft) {
    let key = "train_sampling_strategy";
    let orders = ["random", "sequential", "group_by_length"].map(|order| (order, order));
    let order = keys.choice(key, &orders).unwrap_or("random");
    if draft.get("train.shuffle").is_none() {
        draft.set("train.shuffle", order != "sequential", key);
    }
    if order == "group_by_length" {
        draft.set("train.group_by_length", true, key);
    }
    draft.copy_all(keys, &[("group_by_length", "train.group_by_length", "false")]);
}

/// Reads `eval_strategy` or `save_strategy`, where YAML may have turned `no` into false.
pub fn strategy(keys: &mut Keys, key: &str) -> Option<&'static str> {
    if keys.peek(key).and_then(flag_of) == Some(false) {
        keys.take(key);
        return Some("no");
    }
    keys.choice(key, &[("no", "no"), ("steps", "steps"), ("epoch", "epoch")])
}

fn saving(keys: &mut Keys, draft: &mut Draft) {
    let strategy = strategy(keys, "save_strategy").unwrap_or("steps");
    draft.set("train.save_strategy", strategy, "save_strategy");
    if strategy == "steps" {
        draft.copy(keys, "save_steps", "train.save_steps", "500");
    } else {
        keys.no_effect("save_steps", "`save_strategy` is not `steps`");
    }
}

/// The key that says when to evaluate, and its value.
pub fn eval_strategy(keys: &mut Keys) -> (&'static str, &'static str) {
    let key = keys.first_given(&["eval_strategy", "evaluation_strategy"]);
    (key, strategy(keys, key).unwrap_or("no"))
}

fn evaluation(keys: &mut Keys, draft: &mut Draft) {
    let (key, strategy) = eval_strategy(keys);
    if !draft.has_eval() {
        keys.no_effect(key, NO_EVALUATION);
        return;
    }
    if strategy == "no" && keys.is_on("do_eval") {
        // With no `eval_steps`, only the last step is evaluated.
        draft.set("train.eval_strategy", "steps", "do_eval");
    } else {
        draft.set("train.eval_strategy", strategy, key);
    }
    if strategy == "steps" {
        let logging_steps = draft.get("train.logging_steps").map(ToString::to_string).unwrap_or_default();
        draft.copy(keys, "eval_steps", "train.eval_steps", &logging_steps);
    } else {
        keys.no_effect("eval_steps", format!("`{key}` is not `steps`"));
    }
    draft.copy_all(keys, EVALUATION);
}

/// Only TensorBoard, which stays on this machine, is turned on.
fn trackers(keys: &mut Keys, draft: &mut Draft) {
    let key = "report_to";
    let trackers = keys.names(key);
    if trackers.iter().any(|tracker| tracker == "tensorboard") {
        draft.set("train.report_to", "tensorboard", key);
        draft.copy_all(keys, &[("run_name", "train.run_name", ""), ("logging_dir", "train.logging_dir", "")]);
    } else {
        draft.set("train.report_to", "none", key);
    }
    if trackers.iter().any(|tracker| tracker != "tensorboard" && tracker != "none") {
        keys.differs(key, REMOTE_TRACKERS);
    }
}

pub const REMOTE_TRACKERS: &str =
    "nothing is sent to a remote tracker until you add wandb or mlflow to `train.report_to`";

/// Reads `fp16` and `bf16`. `auto` is bf16 wherever a GPU has it.
pub fn precision(keys: &mut Keys, draft: &mut Draft) {
    let is_fp16 = keys.is_on("fp16");
    if is_fp16 && keys.flag("bf16") != Some(true) {
        draft.set("model.compute_dtype", "f16", "fp16");
    } else {
        keys.flag("bf16");
        draft.set("model.compute_dtype", "auto", "bf16");
    }
}

/// Accounts for the keys of `TrainingArguments` that are still unread.
pub fn list_the_rest(keys: &mut Keys) {
    keys.refuse_unsupported("", UNSUPPORTED);
    keys.list_differences("", DIFFERENCES);
    keys.list_without_effect("", WITHOUT_EFFECT);
}
