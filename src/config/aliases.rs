//! The names that other trainers give to settings, and what each means here.

use toml::Value;

use self::Meaning::{Converted, Harmless, Remedy, Renamed};
use super::spelling::number;

/// Our keys, with their values.
type Ours = Vec<(&'static str, Value)>;

enum Meaning {
    /// It is our key `to`, with the same values. It is accepted in `sections`, and elsewhere `to` is suggested.
    Renamed { to: &'static str, sections: &'static [&'static str] },
    /// In `section`, the values that `convert` knows become ours. Any other use is answered with `remedy`.
    Converted { section: &'static str, convert: fn(&Value) -> Option<Ours>, remedy: &'static str },
    /// With one of these values, it asks for what is done anyway.
    Harmless(&'static [&'static str]),
    /// It has no meaning here, whatever its value.
    Remedy(&'static str),
}

const fn renamed(sections: &'static [&'static str], to: &'static str) -> Meaning {
    Renamed { to, sections }
}

/// A name that is never accepted, but is answered with our key.
const fn suggested(to: &'static str) -> Meaning {
    Renamed { to, sections: &[] }
}

/// Each row has one or more names, separated by spaces.
const ALIASES: &[(&str, Meaning)] = &[
    ("model_name_or_path pretrained_model_name_or_path", renamed(&["model"], "model.name_or_path")),
    ("model_revision", renamed(&["model"], "model.revision")),
    ("bnb_4bit_quant_type", renamed(&["model"], "model.quant")),
    ("bnb_4bit_use_double_quant", renamed(&["model"], "model.double_quant")),
    ("train_file", renamed(&["data"], "data.train")),
    ("validation_file", renamed(&["data"], "data.eval")),
    ("max_seq_length", renamed(&["data", "train"], "data.max_length")),
    ("max_length", renamed(&["train"], "data.max_length")),
    ("max_prompt_length", renamed(&["train"], "data.max_prompt_length")),
    ("max_completion_length max_target_length", renamed(&["train"], "data.max_completion_length")),
    ("packing", renamed(&["data"], "train.packing")),
    ("evaluation_strategy", renamed(&["train"], "train.eval_strategy")),
    ("activation_checkpointing", renamed(&["train"], "train.gradient_checkpointing")),
    ("per_gpu_train_batch_size", renamed(&["train"], "train.per_device_train_batch_size")),
    ("per_gpu_eval_batch_size", renamed(&["train"], "train.per_device_eval_batch_size")),
    ("teacher_model_name_or_path", renamed(&["train"], "train.teacher")),
    ("teacher_model_revision", renamed(&["train"], "train.teacher_revision")),
    ("shuffle_dataset", renamed(&["train"], "train.shuffle")),
    ("max_new_tokens", suggested("score.max_new_tokens")),
    ("rank lora_r lora_rank", suggested("lora.r")),
    ("base_model model_name model_id", suggested("model.name_or_path")),
    ("revision_of_model", suggested("model.revision")),
    ("lora_target lora_target_modules lora_target_linear", suggested("lora.target_modules")),
    ("lora_target_parameters", suggested("lora.target_parameters")),
    ("lora_modules_to_save additional_target", suggested("lora.modules_to_save")),
    ("peft_use_dora", suggested("lora.use_dora")),
    ("peft_use_rslora", suggested("lora.use_rslora")),
    ("lora_model_dir adapter_name_or_path", suggested("lora.init_from")),
    ("pissa_init", suggested("lora.init_lora_weights")),
    ("dataset datasets", suggested("data.train")),
    ("eval_dataset test_datasets", suggested("data.eval")),
    ("val_size val_set_size test_size", suggested("data.eval_fraction")),
    ("max_samples max_train_samples", suggested("data.max_rows")),
    ("cutoff_len sequence_len model_max_length block_size", suggested("data.max_length")),
    ("train_on_inputs train_on_prompt mask_history roles_to_train", suggested("data.train_on")),
    ("default_system default_system_message system_prompt", suggested("data.system")),
    ("sample_packing neat_packing", suggested("train.packing")),
    ("stage rl", suggested("train.task")),
    ("epochs num_epochs n_epochs", suggested("train.num_train_epochs")),
    ("optimizer", suggested("train.optim")),
    ("lr_scheduler scheduler", suggested("train.lr_scheduler_type")),
    ("pref_beta rl_beta dpo_beta orpo_alpha", suggested("train.beta")),
    ("evals_per_epoch", suggested("train.eval_steps")),
    ("saves_per_epoch", suggested("train.save_steps")),
    ("wandb_name", suggested("train.run_name")),
    ("lr", suggested("train.learning_rate")),
    ("batch_size micro_batch_size train_batch_size", suggested("train.per_device_train_batch_size")),
    ("eval_batch_size", suggested("train.per_device_eval_batch_size")),
    (
        "torch_dtype dtype bnb_4bit_compute_dtype",
        Converted { section: "model", convert: from_dtype, remedy: "use `model.compute_dtype`" },
    ),
    (
        "warmup_ratio",
        Converted {
            section: "train",
            convert: from_warmup_ratio,
            remedy: "use `train.warmup_steps`, where a number below 1 is a share of the run",
        },
    ),
    (
        "train_sampling_strategy",
        Converted {
            section: "train",
            convert: from_sampling_strategy,
            remedy: "use `train.shuffle` and `train.group_by_length`",
        },
    ),
    ("bias", Harmless(&["none"])),
    ("peft_type", Harmless(&["lora"])),
    ("loss_type", Harmless(&["sigmoid", "[\"sigmoid\"]", "nll", "kto"])),
    ("disable_dropout", Harmless(&["true"])),
    ("eval_packing lora_bias eval_on_start dataloader_drop_last", Harmless(&["false"])),
    ("label_smoothing label_smoothing_factor neftune_noise_alpha", Harmless(&["0", "0.0"])),
    ("lr_scheduler_kwargs", Harmless(&["{}"])),
    ("do_train", Remedy("delete this; `peft train` trains")),
    ("do_eval", Remedy("delete this; `data.eval` or `data.eval_fraction` turns evaluation on")),
    ("do_predict", Remedy("delete this, and run `peft predict`")),
    ("remove_unused_columns", Remedy("delete this; the log names the columns that are not used")),
    ("logging_strategy logging_first_step", Remedy("delete this; `train.logging_steps` says when to log")),
    ("resume_from_checkpoint", Remedy("delete this, and pass --resume")),
    ("data_seed", Remedy("use `train.seed`")),
    ("no_cuda use_cpu", Remedy("use `model.device_map`, such as \"cpu\"")),
    (
        "load_in_4bit load_in_8bit quantization_config quantization_bit quantization_method",
        Remedy("use `model.quant`: \"nf4\", \"fp4\", \"int8\" or \"none\""),
    ),
    (
        "adapter finetuning_type use_peft",
        Remedy("delete this; LoRA is always trained, and `model.quant` makes it QLoRA"),
    ),
    (
        "template",
        Remedy("delete this to use the model's own chat template, or give a file in `data.chat_template`"),
    ),
    ("wandb_project use_wandb", Remedy("use `train.report_to`, and the variable WANDB_PROJECT")),
    ("base_model_name_or_path", Remedy("use `model.name_or_path`")),
    ("reward_funcs", Remedy("use `score.metrics`, or give your own program in `score.command`")),
    ("reward_weights", Remedy("use `score.weights`, such as { number = 1.0 }")),
    (
        "generation_batch_size steps_per_generation",
        Remedy("delete this; answers are sampled for one optimizer step at a time"),
    ),
    ("num_generations_eval", Remedy("delete this; an evaluation samples one answer to each prompt")),
    ("log_completions num_completions_to_print", Remedy("delete this; the report shows sampled answers")),
    (
        "use_vllm vllm_mode vllm_gpu_memory_utilization vllm_tensor_parallel_size vllm_max_model_length",
        Remedy("delete this; the model that is trained samples its own answers"),
    ),
    ("task_type problem_type", Remedy("delete this; `train.task` says what is trained")),
    (
        "num_labels id2label label2id",
        Remedy("delete this; the classes come from the rows, or from `data.labels`"),
    ),
    ("dataset_text_field", Remedy("use `data.text`, such as \"{{ column }}\"")),
    (
        "assistant_only_loss completion_only_loss",
        Remedy("use `data.train_on`; by default only answers are trained"),
    ),
    (
        "dataset_name dataset_config dataset_config_name dataset_train_split dataset_test_split",
        Remedy(
            "use `data.train` and `data.eval`, such as { path = \"owner/name\", name = \"configuration\", split = \"train\" }",
        ),
    ),
    ("validation_split_percentage", Remedy("use `data.eval_fraction`, such as 0.05")),
    ("evaluate_during_training", Remedy("use `train.eval_strategy`")),
    ("chat_template_path", Remedy("use `data.chat_template`")),
    ("auto_find_batch_size", Remedy("delete this; a batch that does not fit is split")),
    ("trust_remote_code", Remedy("delete this; no code of a model's is ever run")),
    ("token use_auth_token hub_token hf_token", Remedy("delete this; downloads read HF_TOKEN")),
    ("cache_dir", Remedy("delete this; downloads go to HF_HOME")),
    (
        "push_to_hub hub_model_id hub_strategy hub_private_repo",
        Remedy("delete this, and run `peft push` afterwards"),
    ),
    (
        "deepspeed fsdp fsdp_config local_rank ddp_backend ddp_timeout ddp_find_unused_parameters",
        Remedy("delete this; `train.data_parallel` and `model.device_map` spread a run over devices"),
    ),
    (
        "padding padding_side padding_free pad_token pad_to_multiple_of label_pad_token_id",
        Remedy("delete this; batches have no padding"),
    ),
    (
        "attn_implementation flash_attention flash_attn use_cache low_cpu_mem_usage tf32 torch_compile use_liger_kernel fp16_opt_level \
         half_precision_backend bf16_full_eval fp16_full_eval gradient_checkpointing_kwargs dataloader_num_workers \
         dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor dataset_num_proc \
         eval_accumulation_steps prediction_loss_only label_names length_column_name disable_tqdm log_level \
         save_safetensors save_only_model full_determinism average_tokens_across_devices skip_memory_metrics \
         include_num_input_tokens_seen inference_mode fan_in_fan_out",
        Remedy("delete this"),
    ),
];

fn from_dtype(value: &Value) -> Option<Ours> {
    let name = value.as_str()?.trim_start_matches("torch.");
    Some(vec![("model.compute_dtype", name.into())])
}

fn from_warmup_ratio(value: &Value) -> Option<Ours> {
    // From 1 on, `warmup_steps` would count steps.
    let share = number(value).filter(|share| (0.0..1.0).contains(share))?;
    Some(vec![("train.warmup_steps", share.into())])
}

fn from_sampling_strategy(value: &Value) -> Option<Ours> {
    let (shuffle, group_by_length) = match value.as_str()? {
        "group_by_length" => (true, true),
        "random" => (true, false),
        "sequential" => (false, false),
        _ => return None,
    };
    Some(vec![("train.shuffle", shuffle.into()), ("train.group_by_length", group_by_length.into())])
}

fn meaning_of(name: &str) -> Option<&'static Meaning> {
    let row = ALIASES.iter().find(|(names, _)| names.split(' ').any(|known| known == name));
    row.map(|(_, meaning)| meaning)
}

/// Our keys and values for a setting under an alias, or `None` if `key` is not accepted as one.
pub fn translate(key: &str, value: &Value) -> Option<Ours> {
    let (given_section, name) = key.split_once('.')?;
    match meaning_of(name)? {
        Renamed { to, sections } if sections.contains(&given_section) => Some(vec![(to, value.clone())]),
        Converted { section, convert, .. } if *section == given_section => convert(value),
        _ => None,
    }
}

/// Each key that is accepted in place of one of ours, and the key whose values it takes, if it takes the same.
pub fn accepted() -> Vec<(String, Option<&'static str>)> {
    let mut keys = Vec::new();
    for (names, meaning) in ALIASES {
        let (sections, ours) = match meaning {
            Renamed { to, sections } => (*sections, Some(*to)),
            Converted { section, .. } => (std::slice::from_ref(section), None),
            Harmless(_) | Remedy(_) => continue,
        };
        for section in sections {
            keys.extend(names.split(' ').map(|name| (format!("{section}.{name}"), ours)));
        }
    }
    keys
}

/// The key to suggest for a name, in whichever section that stands.
pub fn our_key(name: &str) -> Option<&'static str> {
    match meaning_of(name)? {
        Renamed { to, .. } => Some(to),
        _ => None,
    }
}

/// What to do about a setting that has no meaning here, in whichever section it stands.
pub fn remedy(name: &str, value: &Value) -> Option<&'static str> {
    match meaning_of(name)? {
        Renamed { .. } => None,
        Converted { remedy, .. } | Remedy(remedy) => Some(remedy),
        Harmless(_) if is_harmless(name, value) => Some("delete this; it is so already"),
        Harmless(_) => Some("not supported with this value; delete this to train without it"),
    }
}

/// Whether the setting asks for what is done anyway.
pub fn is_harmless(name: &str, value: &Value) -> bool {
    let spelt = value.as_str().map_or_else(|| value.to_string(), str::to_owned).to_lowercase();
    matches!(meaning_of(name), Some(Harmless(values)) if values.contains(&spelt.as_str()))
}
