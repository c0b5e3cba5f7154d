//! What `--resume` carries on from, and which changes it allows.

use std::path::Path;

use super::job::Job;
use crate::adapter::{self, Adapter};
use crate::config::Recipe;
use crate::error::{Error, Result};
use crate::files::read_json;
use crate::model::Model;
use crate::run::SUMMARY_FILE;
use crate::run::checkpoint::{self, Checkpoint, hex};
use crate::run::load::stored_recipe;

/// These say where a run lies, and nothing about it.
const FOLDER_KEYS: &[&str] = &["train.output_dir", "train.overwrite_output_dir"];
/// These decide which evaluation is the best.
const MERIT_KEYS: &[&str] = &["train.greater_is_better", "train.metric_for_best_model"];
/// These say where the training rows come from, and are checked by the tokens that they come to.
const SOURCE_KEYS: &[&str] = &["data.chat_template", "data.train"];
/// The other keys that a resumed run may change. A key that is in none of these lists may not.
const FREE_KEYS: &[&str] = &[
    // Logging, saving and evaluation.
    "train.logging_dir",
    "train.logging_steps",
    "train.report_to",
    "train.run_name",
    "train.save_steps",
    "train.save_strategy",
    "train.save_total_limit",
    "data.eval",
    "train.early_stopping_patience",
    "train.early_stopping_threshold",
    "train.eval_steps",
    "train.eval_strategy",
    "train.load_best_model_at_end",
    "train.per_device_eval_batch_size",
    // The number of steps.
    "train.max_steps",
    "train.num_train_epochs",
    // The hardware, which changes only rounding.
    "model.device_map",
    "model.kernels",
    "model.max_memory",
    "train.activation_offloading",
    "train.gradient_checkpointing",
    // Checked by what they come to: the total batch, the base, the starting adapter and the adapted modules.
    "train.data_parallel",
    "train.gradient_accumulation_steps",
    "train.per_device_train_batch_size",
    "model.name_or_path",
    "model.revision",
    "lora.init_from",
    "lora.target_modules",
];

fn is_fixed(key: &str) -> bool {
    ![FOLDER_KEYS, MERIT_KEYS, SOURCE_KEYS, FREE_KEYS].iter().any(|keys| keys.contains(&key))
}

/// A line for each key that `matters` and has another value now.
fn changes(before: &Recipe, now: &Recipe, matters: impl Fn(&str) -> bool) -> Vec<String> {
    let shown =
        |value: &serde_json::Value| if value.is_null() { "unset".to_owned() } else { value.to_string() };
    let (before, now) = (before.entries(), now.entries());
    let changed = now.iter().filter(|(key, value)| matters(key) && before[*key] != **value);
    changed.map(|(key, value)| format!("`{key}`, from {} to {}", shown(&before[key]), shown(value))).collect()
}

fn refusal(folder: &Path, differences: &[String]) -> Error {
    Error::input(
        format!(
            "cannot resume {}, because these have changed:\n  {}",
            folder.display(),
            differences.join("\n  ")
        ),
        "undo the changes, or start a new run from it with `lora.init_from` and another `train.output_dir`",
    )
}

/// Refuses a checkpoint that `job` cannot carry on, as far as that shows without the base's weights. `start` is
/// the adapter that a new run would start from. Evaluations that no longer compare are dropped from its progress.
pub fn accept(
    job: &Job,
    checkpoint: &mut Checkpoint,
    start: &Adapter,
    start_fingerprint: Option<u64>,
) -> Result<()> {
    let before = stored_recipe(&checkpoint.folder)?;
    let state = &checkpoint.state;
    let changes_of = |keys: &[&str]| changes(&before, &job.recipe, |key| keys.contains(&key));

    let mut differences = changes(&before, &job.recipe, is_fixed);
    let batch_before = before.train.rows_a_step();
    let batch = job.recipe.train.rows_a_step();
    if batch != batch_before {
        differences.push(format!("the rows a step, from {batch_before} to {batch}"));
    }
    if adapter::Settings::read(&checkpoint.folder)?.targets != start.settings.targets {
        differences.extend(changes_of(&["lora.target_modules"]));
        differences.push("the modules that have an adapter".to_owned());
    }
    if state.start_fingerprint != start_fingerprint.map(hex) {
        differences.extend(changes_of(&["lora.init_from"]));
        differences.push("the adapter that the run started from".to_owned());
    }
    if state.data_fingerprint != hex(job.train.fingerprint) {
        let rows = job.train.examples.len();
        differences.extend(changes_of(SOURCE_KEYS));
        differences.push(if rows == state.rows {
            format!("the tokens or the order of the {rows} training rows")
        } else {
            format!("the number of training rows, from {} to {rows}", state.rows)
        });
    }
    if !differences.is_empty() {
        return Err(refusal(&checkpoint.folder, &differences));
    }
    check_schedule(job, checkpoint)?;
    forget_stale_evaluations(job, checkpoint, &before);
    Ok(())
}

/// Refuses a checkpoint of other base weights, whose fingerprints are known once they are loaded.
pub fn check_same_base(job: &Job, checkpoint: &Checkpoint, model: &Model) -> Result<()> {
    let Checkpoint { folder, state } = checkpoint;
    if state.base_fingerprint == hex(model.fingerprint)
        && state.table_fingerprint == hex(model.table_fingerprint)
    {
        return Ok(());
    }
    let is_of_base = |key: &str| ["model.name_or_path", "model.revision"].contains(&key);
    let mut differences = changes(&stored_recipe(folder)?, &job.recipe, is_of_base);
    differences.push("the base model's weights or config.json".to_owned());
    Err(refusal(folder, &differences))
}

/// A finished run with no checkpoint cannot go on, but a requeued job may ask for the very same run again.
pub fn check_same_as_finished(job: &Job) -> Result<()> {
    let run = &job.recipe.train.output_dir;
    let mut differences = changes(&stored_recipe(run)?, &job.recipe, |key| !FOLDER_KEYS.contains(&key));
    let summary: serde_json::Value = read_json(&run.join(SUMMARY_FILE))?;
    if summary["data_fingerprint"] != hex(job.train.fingerprint) {
        differences.push("the training rows' tokens".to_owned());
    }
    if differences.is_empty() {
        return Ok(());
    }
    let hint = "it is finished and has no checkpoint: replace it with --overwrite, or start from it with \
                `lora.init_from` and another `train.output_dir`";
    Err(refusal(run, &differences).with_hint(hint))
}

fn check_schedule(job: &Job, checkpoint: &Checkpoint) -> Result<()> {
    let schedule = job.schedule();
    let steps = schedule.steps;
    let steps_before = checkpoint.state.total_steps;
    let done = checkpoint.state.progress.step;
    if done > steps {
        let cause = format!("{} is past the last step of this run, {steps}", checkpoint.folder.display());
        return Err(Error::input(cause, "raise `train.max_steps` or `train.num_train_epochs`"));
    }
    if steps != steps_before {
        let next = schedule.learning_rate(done.min(steps - 1));
        let last = schedule.learning_rate(steps - 1);
        tracing::warn!(
            "the run now has {steps} steps, not {steps_before}; after step {done}, the learning rate goes from \
             {next:.2e} to {last:.2e}"
        );
    }
    Ok(())
}

/// Scores on other rows or by another metric cannot be compared with those to come.
fn forget_stale_evaluations(job: &Job, checkpoint: &mut Checkpoint, before: &Recipe) {
    let settings = &job.recipe.train;
    let state = &mut checkpoint.state;
    let has_changed = state.eval_fingerprint != hex(job.eval.fingerprint)
        || !changes(before, &job.recipe, |key| MERIT_KEYS.contains(&key)).is_empty();
    let reason = if has_changed {
        "the evaluation has changed".to_owned()
    } else if settings.load_best_model_at_end
        && let Some(best) = &state.progress.best
        && let Err(error) = checkpoint::verify(&checkpoint::folder_of(&settings.output_dir, best.step))
    {
        format!("the best checkpoint is lost ({})", error.cause())
    } else {
        return;
    };
    state.progress.evaluation = None;
    if state.progress.best.take().is_some() {
        tracing::warn!("{reason}, so the best adapter and the patience count from here");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_that_may_change_exists() {
        let known = Recipe::default().entries();
        for key in [FOLDER_KEYS, MERIT_KEYS, SOURCE_KEYS, FREE_KEYS].concat() {
            assert!(known.contains_key(key), "{key}");
        }
    }
}
