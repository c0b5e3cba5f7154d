//! Settings as Python's libraries spell them: those that are ours under another name, and those that mean nothing here.

use toml::Value;

/// Older and newer names of our keys, whose values mean the same.
const RENAMED: &[(&str, &str)] = &[
    ("model.model_name_or_path", "model.name_or_path"),
    ("model.pretrained_model_name_or_path", "model.name_or_path"),
    ("model.model_revision", "model.revision"),
    ("model.bnb_4bit_quant_type", "model.quant"),
    ("model.bnb_4bit_use_double_quant", "model.double_quant"),
    ("data.train_file", "data.train"),
    ("data.validation_file", "data.eval"),
    ("data.max_seq_length", "data.max_length"),
    ("train.max_seq_length", "data.max_length"),
    ("train.max_length", "data.max_length"),
    ("train.max_prompt_length", "data.max_prompt_length"),
    ("train.max_completion_length", "data.max_completion_length"),
    ("train.max_target_length", "data.max_completion_length"),
    ("data.packing", "train.packing"),
    ("train.evaluation_strategy", "train.eval_strategy"),
    ("train.activation_checkpointing", "train.gradient_checkpointing"),
    ("train.per_gpu_train_batch_size", "train.per_device_train_batch_size"),
    ("train.per_gpu_eval_batch_size", "train.per_device_eval_batch_size"),
];

/// Our keys and values for a setting that is spelt otherwise. `None` leaves it as it is.
pub fn translate(key: &str, value: &Value) -> Option<Vec<(&'static str, Value)>> {
    let order = |shuffle: bool, group: bool| {
        Some(vec![("train.shuffle", shuffle.into()), ("train.group_by_length", group.into())])
    };
    match (key, value.as_str()) {
        ("model.torch_dtype" | "model.dtype" | "model.bnb_4bit_compute_dtype", Some(name)) => {
            Some(vec![("model.compute_dtype", name.trim_start_matches("torch.").into())])
        }
        ("train.train_sampling_strategy", Some("group_by_length")) => order(true, true),
        ("train.train_sampling_strategy", Some("random")) => order(true, false),
        ("train.train_sampling_strategy", Some("sequential")) => order(false, false),
        // From 1 on, `warmup_steps` would count steps.
        ("train.warmup_ratio", _) => number(value)
            .filter(|share| (0.0..1.0).contains(share))
            .map(|share| vec![("train.warmup_steps", share.into())]),
        _ => RENAMED.iter().find(|(theirs, _)| *theirs == key).map(|(_, ours)| vec![(*ours, value.clone())]),
    }
}

fn number(value: &Value) -> Option<f64> {
    let whole = || value.as_integer().map(|whole| whole as f64);
    value.as_float().or_else(whole).or_else(|| value.as_str()?.trim().parse().ok())
}

pub fn are_equal(a: &Value, b: &Value) -> bool {
    a == b || number(a).is_some_and(|a| number(b) == Some(a))
}

/// Names, and what to do about them whatever their value.
const WITHOUT_MEANING: &[(&str, &str)] = &[
    ("do_train", "delete this; `peft train` trains"),
    ("do_eval", "delete this; `data.eval` or `data.eval_fraction` turns evaluation on"),
    ("do_predict", "delete this, and run `peft predict`"),
    ("remove_unused_columns", "delete this; the log names the columns that are not used"),
    ("logging_strategy logging_first_step", "delete this; `train.logging_steps` says when to log"),
    ("resume_from_checkpoint", "delete this, and pass --resume"),
    ("data_seed", "use `train.seed`"),
    ("no_cuda use_cpu", "use `model.device_map`, such as \"cpu\""),
    (
        "load_in_4bit load_in_8bit quantization_config",
        "use `model.quant`: \"nf4\", \"fp4\", \"int8\" or \"none\"",
    ),
    ("torch_dtype dtype bnb_4bit_compute_dtype", "use `model.compute_dtype`"),
    ("bnb_4bit_quant_type", "use `model.quant`"),
    ("bnb_4bit_use_double_quant", "use `model.double_quant`"),
    ("base_model_name_or_path model_name_or_path", "use `model.name_or_path`"),
    ("task_type", "delete this; `train.task` says what is trained"),
    ("num_labels id2label label2id", "delete this; the classes come from the rows, or from `data.labels`"),
    ("dataset_text_field", "use `data.text`, such as \"{{ column }}\""),
    ("assistant_only_loss completion_only_loss", "use `data.train_on`; by default only answers are trained"),
    (
        "dataset_name dataset_config dataset_config_name dataset_train_split dataset_test_split",
        "use `data.train` and `data.eval`, such as { path = \"owner/name\", name = \"configuration\", split = \"train\" }",
    ),
    ("validation_split_percentage", "use `data.eval_fraction`, such as 0.05"),
    ("evaluate_during_training", "use `train.eval_strategy`"),
    ("chat_template_path", "use `data.chat_template`"),
    ("warmup_ratio", "use `train.warmup_steps`, where a number below 1 is a share of the run"),
    ("train_sampling_strategy", "use `train.shuffle` and `train.group_by_length`"),
    ("auto_find_batch_size", "delete this; a batch that does not fit is split"),
    ("trust_remote_code", "delete this; no code of a model's is ever run"),
    ("token use_auth_token hub_token hf_token", "delete this; downloads read HF_TOKEN"),
    ("cache_dir", "delete this; downloads go to HF_HOME"),
    (
        "push_to_hub hub_model_id hub_strategy hub_private_repo",
        "delete this, and upload `train.output_dir` afterwards",
    ),
    (
        "deepspeed fsdp fsdp_config local_rank ddp_backend ddp_timeout ddp_find_unused_parameters",
        "delete this; `train.data_parallel` and `model.device_map` spread a run over devices",
    ),
    (
        "padding padding_side padding_free pad_token pad_to_multiple_of label_pad_token_id",
        "delete this; batches have no padding",
    ),
    (
        "attn_implementation use_cache low_cpu_mem_usage tf32 torch_compile use_liger_kernel fp16_opt_level \
         half_precision_backend bf16_full_eval fp16_full_eval gradient_checkpointing_kwargs dataloader_num_workers \
         dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor dataset_num_proc \
         eval_accumulation_steps prediction_loss_only label_names length_column_name disable_tqdm log_level \
         save_safetensors save_only_model full_determinism average_tokens_across_devices skip_memory_metrics \
         include_num_input_tokens_seen inference_mode fan_in_fan_out",
        "delete this",
    ),
];

/// Names, and the values with which they ask for what is done anyway.
const HARMLESS: &[(&str, &[&str])] = &[
    ("bias", &["none"]),
    ("peft_type", &["lora"]),
    ("loss_type", &["sigmoid", "[\"sigmoid\"]", "nll"]),
    ("disable_dropout", &["true"]),
    ("eval_packing", &["false"]),
    ("lora_bias", &["false"]),
    ("eval_on_start", &["false"]),
    ("dataloader_drop_last", &["false"]),
    ("label_smoothing", &["0", "0.0"]),
    ("label_smoothing_factor", &["0", "0.0"]),
    ("neftune_noise_alpha", &["0", "0.0"]),
    ("lr_scheduler_kwargs", &["{}"]),
];

/// What to do about a setting of Python's that is not ours, in whichever section it stands.
pub fn remedy(key: &str, value: &Value) -> Option<&'static str> {
    let name = key.rsplit('.').next()?;
    let spelt = value.as_str().map_or_else(|| value.to_string(), str::to_owned).to_lowercase();
    match HARMLESS.iter().find(|(known, _)| *known == name) {
        Some((_, values)) if values.contains(&spelt.as_str()) => Some("delete this; it is so already"),
        Some(_) => Some("not supported with this value; delete this to train without it"),
        None => {
            let found = WITHOUT_MEANING.iter().find(|(names, _)| names.split(' ').any(|known| known == name));
            found.map(|(_, remedy)| *remedy)
        }
    }
}
