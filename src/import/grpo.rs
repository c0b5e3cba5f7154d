//! TRL's keys for sampling and for GRPO. Axolotl has them under `trl`.

use super::draft::{Copies, Draft};
use super::keys::{Keys, Reasons};
use super::training_arguments::{LOGS, OTHER_LOSS};

const SAMPLING: Copies = &[
    ("max_completion_length", "data.max_completion_length", "512"),
    ("chat_template_kwargs", "data.chat_template_kwargs", ""),
    ("temperature", "train.temperature", "1.0"),
    ("top_p", "train.top_p", "1.0"),
    ("top_k", "train.top_k", "0"),
    ("min_p", "train.min_p", ""),
    ("repetition_penalty", "train.repetition_penalty", "1.0"),
];

const LOSS: Copies = &[
    ("num_generations", "train.num_generations", "8"),
    ("num_iterations", "train.num_iterations", "1"),
    ("loss_type", "train.loss_type", "'dapo'"),
    ("epsilon", "train.epsilon", "0.2"),
    ("epsilon_high", "train.epsilon_high", ""),
    ("scale_rewards", "train.scale_rewards", "'group'"),
    ("importance_sampling_level", "train.importance_sampling_level", "'token'"),
    ("mask_truncated_completions", "train.mask_truncated_completions", "false"),
    ("use_bias_correction_kl", "train.use_bias_correction_kl", "true"),
];

const WITHOUT_EFFECT: Reasons = &[
    (
        "the model that is trained also samples",
        "use_vllm vllm_* use_transformers_* transformers_continuous_batching_config cache_implementation
         ds3_gather_for_generation cast_lm_head_to_fp32 use_liger_loss",
    ),
    (
        LOGS,
        "log_completions* log_multimodal log_unique_prompts num_completions_to_print num_generations_eval",
    ),
    (
        "it belongs to another loss, or to a feature that is off",
        "sapo_* vespo_* entropy_coef_* entropy_target ref_model_mixup_alpha ref_model_sync_steps max_tool_calling_iterations",
    ),
];

const UNSUPPORTED: Reasons = &[
    (
        OTHER_LOSS,
        "delta sync_ref_model top_entropy_quantile=1 entropy_coef use_adaptive_entropy off_policy_mask_threshold
         multi_objective_aggregation=sum_then_normalize",
    ),
    (
        "samples in a way that `peft` does not have",
        "generation_kwargs generation_batch_size steps_per_generation rollout_func vllm_structured_outputs_regex
         vllm_guided_decoding_regex",
    ),
];

fn copy_under(keys: &mut Keys, draft: &mut Draft, prefix: &str, copies: Copies) {
    for (theirs, ours, default) in copies {
        draft.copy(keys, &format!("{prefix}{theirs}"), ours, default);
    }
}

pub fn sampling(keys: &mut Keys, draft: &mut Draft, prefix: &str) {
    copy_under(keys, draft, prefix, SAMPLING);
    keys.refuse_unsupported(prefix, UNSUPPORTED);
    keys.list_without_effect(prefix, WITHOUT_EFFECT);
}

/// `rewards` are the built-in metrics that the user has chosen in place of the config's Python functions.
pub fn translate(keys: &mut Keys, draft: &mut Draft, prefix: &str, rewards: &[String]) {
    copy_under(keys, draft, prefix, LOSS);
    sampling(keys, draft, prefix);
    let key = format!("{prefix}reward_funcs");
    keys.take(&key);
    if rewards.is_empty() {
        let reason = "stands for Python code, which is never run; choose a built-in reward with `--reward`, such as \
                      `--reward number`, and later put your own grader in `score.command`";
        keys.refuse(&key, reason);
    } else {
        draft.set("score.metrics", rewards.to_vec(), "--reward");
        keys.differs(&key, "the reward is `score.metrics`, and none of these functions");
    }
    for name in ["reward_weights", "reward_model_name_or_path"] {
        keys.no_effect(&format!("{prefix}{name}"), "`--reward` replaces the config's rewards");
    }
}
