//! TRL's keys that need no more than a row of a table.

use crate::config::Task;
use crate::import::draft::Copies;
use crate::import::keys::Reasons;
use crate::import::training_arguments::{DEVICES, OTHER_LOSS, SPEED, UPLOADS};

/// Each row is a command of TRL, its task here, its learning rate, and the keys that no other command has.
pub const COMMANDS: [(&str, Task, &str, &str); 6] = [
    (
        "sft",
        Task::Sft,
        "2e-5",
        "packing packing_strategy eval_packing dataset_text_field dataset_kwargs assistant_only_loss
         completion_only_loss max_seq_length",
    ),
    (
        "dpo",
        Task::Dpo,
        "1e-6",
        "label_smoothing f_divergence_type use_weighting loss_weights ld_alpha discopop_tau",
    ),
    ("kto", Task::Kto, "1e-6", "desirable_weight undesirable_weight"),
    (
        "grpo",
        Task::Grpo,
        "1e-6",
        "scale_rewards importance_sampling_level use_bias_correction_kl top_entropy_quantile",
    ),
    ("reward", Task::Reward, "1e-4", "center_rewards_coefficient"),
    ("distillation", Task::Distill, "1e-6", "teacher_model_name_or_path"),
];

pub const ADAPTER: Copies = &[
    ("lora_r", "lora.r", "16"),
    ("lora_alpha", "lora.lora_alpha", "32"),
    ("lora_target_parameters", "lora.target_parameters", ""),
    ("use_rslora", "lora.use_rslora", "false"),
    ("use_dora", "lora.use_dora", "false"),
];

pub const TRAINING: Copies = &[
    ("logging_steps", "train.logging_steps", "10"),
    ("activation_offloading", "train.activation_offloading", "false"),
    ("router_aux_loss_coef", "train.router_aux_loss_coef", ""),
];

pub const KTO: Copies = &[
    ("beta", "train.beta", "0.1"),
    ("desirable_weight", "train.desirable_weight", "1.0"),
    ("undesirable_weight", "train.undesirable_weight", "1.0"),
];

pub const SCORED_TOKEN: &str = "the head reads the last token that is not padding. Here the model's `config.json` \
                                names that token; there this key does, or the tokenizer, or else it is EOS";

pub const WITHOUT_EFFECT: Reasons = &[
    (
        SPEED,
        "padding_free precompute_ref_log_probs precompute_ref_batch_size bnb_4bit_quant_storage eval_packing
         model_init_kwargs.attn_implementation model_init_kwargs.use_cache model_init_kwargs.dtype
         model_init_kwargs.torch_dtype model_init_kwargs.device_map model_init_kwargs.trust_remote_code",
    ),
    ("batches have no padding here", "pad_token"),
    (DEVICES, "ignore_bias_buffers accelerate_config num_machines nnodes main_process_port master_port"),
    ("variables are not copied, since they may hold secrets; set them in your shell", "env"),
    (UPLOADS, "wandb_*"),
    ("the task says this", "lora_task_type do_train do_predict"),
    (
        "it belongs to another loss, or to a feature that is off",
        "discopop_tau f_alpha_divergence_coef ref_model_mixup_alpha ref_model_sync_steps packing_strategy
         bnb_4bit_quant_type use_bnb_nested_quant dataset_test_split",
    ),
];

pub const DIFFERENCES: Reasons = &[
    ("all rows are read before the first step", "dataset_streaming streaming"),
    ("the model's own end token stays; check it with `peft preview`", "eos_token"),
];

pub const UNSUPPORTED: Reasons = &[
    (
        OTHER_LOSS,
        "loss_weights ld_alpha f_divergence_type=reverse_kl label_smoothing use_weighting sync_ref_model",
    ),
    ("keeps the end of a long row, and `peft` keeps its start", "truncation_mode=keep_start"),
    ("is a way to prepare rows that `peft` does not have", "dataset_kwargs"),
    (
        "changes the teacher as it loads; save the changed model, and name its folder",
        "teacher_model_init_kwargs",
    ),
];

pub const UNSUPPORTED_IN_MIXTURE: Reasons = &[
    ("names a folder of the data set; name its files in `data_files`", "data_dir"),
    ("is a share of the mixture; remove it, and then give each source a `weight` in the recipe", "fraction"),
];
