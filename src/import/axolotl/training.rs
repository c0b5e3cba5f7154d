//! Axolotl's keys for the optimizer, the schedule, checkpoints and evaluation.

use serde_json::Value;

use super::tables;
use crate::import::draft::Draft;
use crate::import::keys::{Keys, flag_of, number_of};
use crate::import::model;
use crate::import::training_arguments::{self, REMOTE_TRACKERS};

pub fn translate(keys: &mut Keys, draft: &mut Draft) {
    for key in ["max_steps", "save_steps", "eval_steps", "save_total_limit"] {
        keys.unset_if_zero(key);
    }
    optimization(keys, draft);
    checkpointing(keys, draft);
    saving(keys, draft);
    evaluation(keys, draft);
    trackers(keys, draft);
}

fn optimization(keys: &mut Keys, draft: &mut Draft) {
    model::set_output(keys, draft, "model-out");
    draft.copy_all(keys, tables::TRAINING);
    if keys.peek("learning_rate").is_none() {
        keys.refuse("learning_rate", "is missing, and Axolotl has no default for it");
    }
    draft.copy_all(keys, training_arguments::SHARED);
    training_arguments::optimizer(keys, draft, "optimizer");
    training_arguments::schedule(keys, draft, "lr_scheduler", "cosine");
    if keys.peek("warmup_steps").is_some() && keys.take("warmup_ratio").is_some() {
        keys.refuse("warmup_ratio", "is set beside `warmup_steps`; keep one of them");
    }
    training_arguments::warmup(keys, draft, "0.03");
    let is_given = keys.peek("warmup_steps").is_some() || keys.peek("warmup_ratio").is_some();
    match draft.get("train.warmup_steps") {
        Some(_) if !is_given => {
            keys.differs("warmup_steps", "the warm-up is 3% of the run, without Axolotl's cap of 100 steps")
        }
        // Axolotl lengthens a warm-up of one step.
        Some(toml::Value::Integer(1)) => draft.set("train.warmup_steps", 2, "warmup_steps"),
        _ => {}
    }
    let keeps_order = keys.flag("curriculum_sampling") == Some(true);
    draft.set("train.shuffle", !keeps_order, "curriculum_sampling");
}

/// Either key may also name a way to offload.
fn checkpointing(keys: &mut Keys, draft: &mut Draft) {
    let is_on = |value: &Option<Value>| value.as_ref().is_some_and(|value| flag_of(value) != Some(false));
    let checkpointing = keys.take("gradient_checkpointing");
    let offloading = keys.take("activation_offloading");
    draft.set(
        "train.gradient_checkpointing",
        is_on(&checkpointing) || is_on(&offloading),
        "gradient_checkpointing",
    );
    if checkpointing.is_some_and(|value| flag_of(&value).is_none()) {
        draft.set("train.activation_offloading", true, "gradient_checkpointing");
    } else if offloading.is_some() {
        draft.set("train.activation_offloading", is_on(&offloading), "activation_offloading");
    }
}

/// Turns a number of times an epoch into `strategy` and `steps`. Returns whether `key` gave one.
fn per_epoch(keys: &mut Keys, draft: &mut Draft, key: &str, [strategy, steps]: [&'static str; 2]) -> bool {
    let times = keys.count(key).unwrap_or(0);
    let epochs = keys.peek("num_epochs").and_then(number_of).unwrap_or(1.0);
    let share = 1.0 / (times as f64 * epochs);
    if times == 1 {
        draft.set(strategy, "epoch", key);
    } else if times > 1 && share < 1.0 {
        draft.set(steps, share, key);
    } else {
        keys.no_effect(key, "it comes to no more than once, at the end");
        return false;
    }
    true
}

fn saving(keys: &mut Keys, draft: &mut Draft) {
    let strategy = training_arguments::strategy(keys, "save_strategy");
    if per_epoch(keys, draft, "saves_per_epoch", ["train.save_strategy", "train.save_steps"]) {
        keys.no_effect("save_steps", "`saves_per_epoch` wins");
        keys.no_effect("save_strategy", "`saves_per_epoch` wins");
        return;
    }
    draft.copy(keys, "save_steps", "train.save_steps", "");
    let usual = if draft.get("train.save_steps").is_some() { "steps" } else { "epoch" };
    draft.set("train.save_strategy", strategy.unwrap_or(usual), "save_strategy");
}

fn evaluation(keys: &mut Keys, draft: &mut Draft) {
    if !draft.has_eval() {
        return;
    }
    if per_epoch(keys, draft, "evals_per_epoch", ["train.eval_strategy", "train.eval_steps"]) {
        keys.no_effect("eval_steps", "`evals_per_epoch` wins");
        keys.no_effect("eval_strategy", "`evals_per_epoch` wins");
    } else {
        draft.copy(keys, "eval_steps", "train.eval_steps", "");
        if let Some(strategy) = training_arguments::strategy(keys, "eval_strategy") {
            draft.set("train.eval_strategy", strategy, "eval_strategy");
        }
    }
    let batch_size =
        draft.get("train.per_device_train_batch_size").map(ToString::to_string).unwrap_or_default();
    draft.copy(keys, "eval_batch_size", "train.per_device_eval_batch_size", &batch_size);
    draft.copy_all(keys, tables::EVALUATION);
    if draft.get("train.early_stopping_patience").is_some() {
        draft.set("train.load_best_model_at_end", true, "early_stopping_patience");
    }
}

fn trackers(keys: &mut Keys, draft: &mut Draft) {
    if keys.is_on("use_tensorboard") {
        draft.set("train.report_to", "tensorboard", "use_tensorboard");
    }
    for key in ["wandb_project", "mlflow_experiment_name"] {
        if keys.take(key).is_some() {
            keys.differs(key, REMOTE_TRACKERS);
        }
    }
}
