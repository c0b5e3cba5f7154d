//! Finds the varied keys under which the trials' scores do not measure one thing.

use std::collections::BTreeMap;

use super::trial::Trial;
use crate::config::{BASE_KEYS, Task};

pub fn warn_of_changes(metric: &str, keys: &[String], trials: &[Trial]) {
    for key in keys {
        if let Some(reason) = change(metric, key, trials) {
            tracing::warn!(
                "varying `{key}` changes what {metric} means, so the ranking may mislead: {reason}"
            );
        }
    }
}

fn change(metric: &str, key: &str, trials: &[Trial]) -> Option<&'static str> {
    let is_of = |task| trials.iter().any(|trial| trial.recipe.train.task == task);
    let (is_loss, is_reward) = (metric == "eval_loss", metric.starts_with("eval_rewards/"));
    let is_of_model = BASE_KEYS.contains(&key) || key == "model.additional_tokens";
    match key {
        _ if trials.iter().all(|trial| trial.values.get(key) == trials[0].values.get(key)) => None,
        "train.task" => Some("each task has its own"),
        "train.metric_for_best_model" | "train.greater_is_better" => {
            Some("all trials rank by the recipe's own setting")
        }
        "score.command" | "score.max_new_tokens" | "score.reference" | "score.stop" if !is_loss => {
            Some("the answers are scored in different ways")
        }
        "train.beta" if is_loss || (is_reward && !metric.ends_with("accuracies")) => Some("beta scales it"),
        "train.class_weights" | "train.desirable_weight" | "train.undesirable_weight" if is_loss => {
            Some("the classes' weights are part of it")
        }
        "train.scale" | "train.center_rewards_coefficient" if is_loss => Some("it is part of the loss"),
        "train.teacher" | "train.teacher_revision" | "train.teacher_quant" | "train.lmbda" if is_loss => {
            Some("the divergence is from another teacher, or of another kind")
        }
        "train.temperature" | "train.top_k" | "train.top_p" | "train.min_p" | "train.repetition_penalty"
            if is_loss || metric == "eval_reward" =>
        {
            Some("the evaluation uses it too")
        }
        "data.max_completion_length" if is_of(Task::Grpo) => Some("the answers are cut at different lengths"),
        _ if key.starts_with("score.") && is_of(Task::Grpo) => Some("the rewards differ"),
        _ if (is_of_model || key == "lora.init_from")
            && (is_of(Task::Dpo) || is_of(Task::Kto))
            && (is_loss || is_reward) =>
        {
            Some("DPO and KTO measure from the model that a trial starts as")
        }
        // A classifier is scored by the row, whatever its tokens.
        _ if is_of_model && trials.iter().all(|trial| !trial.recipe.train.task.writes_text()) => None,
        _ => changes_rows(key, trials).then_some("the trials are evaluated on different rows or tokens"),
    }
}

/// Whether two trials that differ in `key` alone have different evaluation sets.
fn changes_rows(key: &str, trials: &[Trial]) -> bool {
    let mut by_rest = BTreeMap::new();
    trials.iter().any(|Trial { values, eval_fingerprint: rows, .. }| {
        let rest: Vec<_> =
            values.iter().filter(|(other, _)| *other != key).map(|(_, v)| v.to_string()).collect();
        *by_rest.entry(rest).or_insert(rows) != rows
    })
}
