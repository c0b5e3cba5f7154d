//! Axolotl's keys that need no more than a row of a table.

use crate::import::chat_formats::{ALPACA, CHATML, Format, LLAMA3, Named};
use crate::import::draft::Copies;
use crate::import::keys::Reasons;
use crate::import::training_arguments::{
    DEVICES, LOGS, NO_EVALUATION, OTHER_LOSS, OTHER_OPTIMIZER, SPEED, UPLOADS,
};

pub const ADAPTER: Copies = &[
    ("lora_r", "lora.r", ""),
    ("lora_alpha", "lora.lora_alpha", ""),
    ("lora_target_parameters", "lora.target_parameters", ""),
    ("lora_modules_to_save", "lora.modules_to_save", ""),
    ("lora_rank_pattern", "lora.rank_pattern", ""),
    ("lora_alpha_pattern", "lora.alpha_pattern", ""),
    ("peft_use_dora", "lora.use_dora", "false"),
    ("peft_use_rslora", "lora.use_rslora", "false"),
    ("peft_init_lora_weights", "lora.init_lora_weights", ""),
];

pub const TRAINING: Copies = &[
    ("micro_batch_size", "train.per_device_train_batch_size", "1"),
    ("num_epochs", "train.num_train_epochs", "1"),
    ("learning_rate", "train.learning_rate", ""),
    ("loraplus_lr_ratio", "lora.loraplus_lr_ratio", ""),
    ("sample_packing", "train.packing", "false"),
    ("group_by_length", "train.group_by_length", "false"),
    ("logging_steps", "train.logging_steps", ""),
    ("save_total_limit", "train.save_total_limit", "4"),
];

pub const EVALUATION: Copies = &[
    ("load_best_model_at_end", "train.load_best_model_at_end", "false"),
    ("early_stopping_patience", "train.early_stopping_patience", ""),
    ("metric_for_best_model", "train.metric_for_best_model", ""),
    ("greater_is_better", "train.greater_is_better", ""),
];

pub const KTO: Copies = &[
    ("kto_desirable_weight", "train.desirable_weight", "1.0"),
    ("kto_undesirable_weight", "train.undesirable_weight", "1.0"),
];

/// The modules of `axolotl.integrations` that change only speed or logging.
pub const HARMLESS_PLUGINS: [&str; 5] =
    ["cut_cross_entropy", "liger", "kernels", "expert_parallel", "swanlab"];

const GEMMA: Format = Format {
    starts_with_bos: true,
    trims: true,
    system: None,
    user: "<start_of_turn>user\n{content}<end_of_turn>\n",
    generation_prompt: "<start_of_turn>model\n",
    answer: "{content}<end_of_turn>\n",
};

const PHI3: Format = Format {
    starts_with_bos: true,
    trims: false,
    system: Some("<|system|>\n{content}<|end|>\n"),
    user: "<|user|>\n{content}<|end|>\n",
    generation_prompt: "<|assistant|>\n",
    answer: "{content}<|end|>\n",
};

pub const CHAT_TEMPLATES: &[(&str, Named)] = &[
    ("alpaca", Named::Written(ALPACA)),
    ("chatml", Named::Written(CHATML)),
    ("gemma", Named::Written(GEMMA)),
    ("llama3", Named::Written(Format { trims: true, ..LLAMA3 })),
    ("phi_3", Named::Written(PHI3)),
    ("gemma3", Named::OwnOf("gemma3")),
    ("gemma4", Named::OwnOf("gemma4")),
    ("mistral_v1", Named::OwnOf("tral")),
    ("mistral_v2v3", Named::OwnOf("tral")),
    ("mistral_v3_tekken", Named::OwnOf("tral")),
    ("mistral_v7_tekken", Named::OwnOf("tral")),
    ("phi_35", Named::OwnOf("phi3")),
    ("phi_4", Named::OwnOf("phi4")),
    ("qwen_25", Named::OwnOf("qwen2")),
    ("qwen3", Named::OwnOf("qwen3")),
    ("qwen3_5", Named::OwnOf("qwen35")),
];

pub const WITHOUT_EFFECT: Reasons = &[
    (
        SPEED,
        "flash_attention flash_attn_* flash_optimum xformers_attention sdp_attention eager_attention flex_attention
         flex_attn_compile_kwargs sage_attention sdpa_varlen large_head_attention fused_attn_kernel
         gemma4_hybrid_attn_impl experts_implementation use_kernels use_scattermoe use_sonicmoe cut_cross_entropy
         chunked_cross_entropy* tiled_mlp* lora_mlp_kernel lora_qkv_kernel lora_o_kernel lora_embedding_kernel
         unsloth_* dpo_use_liger_kernel dpo_padding_free precompute_ref_log_probs selective_checkpointing
         layer_offloading lora_on_cpu gc_steps gc_collect_steps embeddings_skip_upcast fp32_norms fp32_norm_classes
         experimental_skip_move_to_device peft_autocast_adapter_dtype quantize_moe_experts torchdistx_path
         model_quantization_config model_quantization_config_kwargs gpu_memory_limit max_memory
         resize_token_embeddings_to_32x mean_resizing_embeddings",
    ),
    ("batches have no padding here", "pad_to_sequence_len batch_flattening"),
    (
        "rows are read, cached and packed in `peft`'s own way",
        "dataset_prepared_path dataset_processes dataset_keep_in_memory skip_prepare_dataset eval_sample_packing
         num_dataset_shards_to_save sample_packing_* multipack_real_batches shuffle_merged_datasets
         shuffle_before_merging_datasets",
    ),
    (
        DEVICES,
        "ddp device device_map world_size deepcompile dp_shard_size dp_replicate_size tensor_parallel_size
         context_parallel_size expert_parallel_size sequence_parallel_degree heads_k_stride ring_attn_func
         qlora_sharded_model_loading use_ray ray_* resources_per_worker",
    ),
    (
        "the model's own files say this",
        "model_type type_of_model tokenizer_type tokenizer_use_fast processor_type lora_fan_in_fan_out eot_tokens
         is_llama_derived_model is_mistral_derived_model is_qwen_derived_model is_falcon_derived_model",
    ),
    ("only the text model is loaded", "freeze_mm_modules image_size image_resize_algorithm"),
    (
        LOGS,
        "strict do_causal_lm_eval eval_causal_lm_metrics do_bench_eval bench_dataset bench_split eval_table_size
         eval_max_new_tokens generate_samples num_generation_samples generation_* include_tkps profiler_steps*
         save_first_step dynamic_checkpoint tokenizer_save_jinja_files gradio_* merge_method",
    ),
    (NO_EVALUATION, "evals_per_epoch eval_strategy eval_batch_size early_stopping_patience"),
    ("`peft train --resume` goes on with a run", "auto_resume_from_checkpoints"),
    (
        UPLOADS,
        "wandb_* use_wandb mlflow_* use_mlflow hf_mlflow_log_artifacts comet_* use_comet swanlab_* use_swanlab
         use_trackio otel_* use_otel_metrics push_dataset_to_hub hf_use_auth_token",
    ),
    (
        "it belongs to another task, or to a feature that is off",
        "rl_beta dpo_beta orpo_alpha kto_* center_rewards_coefficient num_labels max_prompt_len loraplus_lr_embedding
         relora_* jagged_restart_* gptq_* eaft_* lisa_* loss_watchdog_patience simpo_gamma cpo_alpha",
    ),
];

pub const DIFFERENCES: Reasons = &[
    ("rows that repeat are counted in a warning, and not removed", "dataset_exact_deduplication"),
    ("a run stops when its loss is not finite, and not when it is high", "loss_watchdog_threshold"),
    (
        "the model's `tokenizer.json` and chat template are used, and not mistral-common",
        "tokenizer_use_mistral_common",
    ),
    (
        "the model's `tokenizer_config.json` says whether a space follows a special token",
        "tokenizer_legacy=unset",
    ),
    ("all rows are read before the first step", "streaming"),
    ("`data.max_length` limits the evaluation rows too", "eval_sequence_len"),
];

pub const UNSUPPORTED: Reasons = &[
    (
        OTHER_OPTIMIZER,
        "lr_quadratic_warmup cosine_min_lr_ratio cosine_constant_lr_ratio lr_div_factor lr_groups embedding_lr
         embedding_lr_scale adam_beta3 adam_epsilon2 dion_* qgalore_* jagged_restart_steps",
    ),
    (OTHER_LOSS, "use_eaft dpo_use_weighting dpo_label_smoothing dpo_loss_type=sigmoid dpo_loss_weights dpo_norm_loss rpo_alpha"),
    (
        "is a way to train that `peft` does not have",
        "relora relora_steps lisa_n_layers qat fp8 use_pose process_reward_model trainer_cls reinit_weights ebft vllm
         nvfp4_merge_aware use_onebitllms scaling_softmax* s2_attention fix_untrained_tokens merge_lora",
    ),
    (
        "trains other weights than `peft` can",
        "unfrozen_parameters peft_layers_to_transform peft_layers_pattern peft_layer_replication
         peft_trainable_token_indices peft_ensure_weight_tying",
    ),
    ("asks for a quantization that `peft` does not have; use the original model, with `adapter: qlora`", "gptq quantization"),
    (
        "changes the model or its tokenizer as it loads; save the changed model, and name its folder in `base_model`",
        "base_model_config cls_model_config tokenizer_config model_kwargs overrides_of_model_kwargs rope_scaling
         overrides_of_model_config added_tokens_overrides shrink_embeddings",
    ),
    ("streams its rows; list it under `datasets`, with `type: completion`", "pretraining_dataset"),
    ("chooses rows in a way that `peft` does not have", "dataset_shard_num dataset_shard_idx min_sample_len"),
    ("edits the chat template; give the edited one as `chat_template_jinja`", "default_system_message"),
    ("must be given as `micro_batch_size` and `gradient_accumulation_steps`", "batch_size"),
];
