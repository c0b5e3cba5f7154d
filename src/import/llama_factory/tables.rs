//! LLaMA-Factory's keys that need no more than a row of a table.

use crate::import::chat_formats::{ALPACA, CHATML, Format, LLAMA3, Named};
use crate::import::draft::Copies;
use crate::import::keys::Reasons;
use crate::import::training_arguments::{
    DEVICES, LOGS, NO_EVALUATION, OTHER_LOSS, OTHER_OPTIMIZER, SPEED, UPLOADS,
};

pub const ADAPTER: Copies = &[
    ("lora_rank", "lora.r", "8"),
    ("use_rslora", "lora.use_rslora", "false"),
    ("use_dora", "lora.use_dora", "false"),
];

pub const TRAINING: Copies = &[
    ("loraplus_lr_ratio", "lora.loraplus_lr_ratio", ""),
    ("cutoff_len", "data.max_length", "2048"),
    ("moe_aux_loss_coef", "train.router_aux_loss_coef", "0.0"),
];

pub const KTO: Copies = &[
    ("pref_beta", "train.beta", "0.1"),
    ("kto_chosen_weight", "train.desirable_weight", "1.0"),
    ("kto_rejected_weight", "train.undesirable_weight", "1.0"),
];

const DEFAULT: Format = Format {
    starts_with_bos: false,
    trims: false,
    system: Some("System: {content}{eos}\n"),
    user: "Human: {content}{eos}\n",
    generation_prompt: "Assistant:",
    answer: "{content}{eos}\n",
};

/// Each row is a template's name, its format, and the system message of a chat that has none.
pub const TEMPLATES: &[(&str, Named, &str)] = &[
    (
        "alpaca",
        Named::Written(Format { starts_with_bos: false, system: Some("{content}"), ..ALPACA }),
        "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n",
    ),
    ("default", Named::Written(DEFAULT), ""),
    ("llama3", Named::Written(LLAMA3), ""),
    ("chatml", Named::Written(CHATML), ""),
    ("qwen", Named::Written(CHATML), "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."),
    ("qwen3_nothink", Named::Written(CHATML), ""),
    ("qwen3_5_nothink", Named::Written(CHATML), ""),
    ("smollm", Named::Written(CHATML), ""),
    (
        "smollm2",
        Named::Written(CHATML),
        "You are a helpful AI assistant named SmolLM, trained by Hugging Face.",
    ),
    ("lfm2", Named::OwnOf("lfm"), "You are a helpful AI assistant."),
    ("deepseekr1", Named::OwnOf("deepseekr1"), ""),
    ("gemma", Named::OwnOf("gemma"), ""),
    ("gemma2", Named::OwnOf("gemma2"), ""),
    ("gemma3", Named::OwnOf("gemma3"), ""),
    ("gemma4", Named::OwnOf("gemma4"), "You are a helpful assistant."),
    ("gemma4n", Named::OwnOf("gemma4"), "You are a helpful assistant."),
    ("gpt_oss", Named::OwnOf("gptoss"), ""),
    ("llama2", Named::OwnOf("llama2"), ""),
    ("mistral", Named::OwnOf("tral"), ""),
    ("mistral_small", Named::OwnOf("tral"), ""),
    ("ministral", Named::OwnOf("tral"), ""),
    ("ministral3", Named::OwnOf("tral"), ""),
    ("phi", Named::OwnOf("phi3"), ""),
    ("phi4", Named::OwnOf("phi4"), ""),
    ("phi4_mini", Named::OwnOf("phi4"), ""),
    ("qwen3", Named::OwnOf("qwen3"), ""),
    ("qwen3_5", Named::OwnOf("qwen35"), ""),
    ("qwen3_6", Named::OwnOf("qwen3"), ""),
];

/// The templates for which `enable_thinking` counts.
pub const THINKING_TEMPLATES: [&str; 5] = ["qwen3", "qwen3_5", "qwen3_6", "gemma4", "gemma4n"];

pub const WITHOUT_EFFECT: Reasons = &[
    (
        SPEED,
        "flash_attn use_unsloth use_unsloth_gc enable_liger_kernel use_reentrant_gc upcast_layernorm pure_bf16
         upcast_lmhead_output use_v1_kernels use_kv_cache offload_folder quantization_device_map use_fast_tokenizer
         use_kt kt_config kt_cpu_activation mixed_precision gradient_checkpointing",
    ),
    (
        "rows are read and cached in `peft`'s own way",
        "overwrite_cache preprocessing_num_workers preprocessing_batch_size cache_dir buffer_size
         data_shared_file_system ignore_pad_token_for_loss",
    ),
    (
        DEVICES,
        "ray_* resources_per_worker placement_strategy master_addr master_port use_mca use_megatron_bridge
         use_hyper_parallel tensor_model_parallel_size pipeline_model_parallel_size expert_model_parallel_size
         context_parallel_size sequence_parallel use_distributed_optimizer overlap_param_gather overlap_grad_reduce",
    ),
    (
        "only the text model is loaded",
        "image_* video_* audio_sampling_rate use_audio_in_video crop_to_patches media_dir freeze_vision_tower
         freeze_multi_modal_projector",
    ),
    (
        LOGS,
        "plot_loss compute_accuracy include_effective_tokens_per_second print_param_status eval_on_each_dataset
         enable_torch_profiler profiler_* profile_modules do_predict predict_with_generate eval_num_beams do_sample
         temperature top_p top_k num_beams max_length max_new_tokens repetition_penalty length_penalty
         skip_special_tokens infer_backend infer_dtype vllm_* sglang_* export_*",
    ),
    (NO_EVALUATION, "early_stopping_steps"),
    (UPLOADS, "hf_hub_token ms_hub_token om_hub_token use_swanlab swanlab_*"),
    (
        "it belongs to another stage, or to a feature that is off",
        "pref_beta pref_loss kto_* simpo_gamma ppo_* reward_model* galore_* apollo_* badam_* oft_* module_dropout
         freeze_trainable_* freeze_extra_modules asft_alpha eaft_alpha loraplus_lr_embedding pissa_iter pissa_convert
         quantization_method quantization_type double_quantization create_new_adapter interleave_probs template
         default_system enable_thinking train_on_prompt mask_history init_special_tokens",
    ),
];

pub const DIFFERENCES: Reasons = &[
    ("all rows are read before the first step", "streaming"),
    ("the rows are tokenized anew, and that folder is neither read nor written", "tokenized_path"),
];

pub const UNSUPPORTED: Reasons = &[
    (OTHER_OPTIMIZER, "use_galore use_apollo use_badam use_adam_mini use_muon"),
    (OTHER_LOSS, "use_dft_loss use_asft_loss use_eaft_loss pref_ftx pref_bco_weight dpo_label_smoothing ld_alpha"),
    (
        "is a way to train that `peft` does not have",
        "use_llama_pro shift_attn mixture_of_depths train_from_scratch fp8* freeze_language_model kt_use_lora_experts
         use_packed_sequences adapter_folder",
    ),
    ("names another reference than the model that the run starts from", "ref_model*"),
    (
        "changes the model or its tokenizer as it loads; save the changed model, and name its folder",
        "rope_scaling split_special_tokens new_special_tokens_config",
    ),
    (
        "adds tokens; remove it, and then set `model.additional_tokens` in the recipe",
        "add_tokens add_special_tokens resize_vocab",
    ),
    ("interleaves the data sets; remove it, and then give each source a `weight` in the recipe", "mix_strategy=concat"),
    ("changes the chat template in a way that `peft` does not have", "tool_format preserve_thinking"),
];
