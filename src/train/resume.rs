//! What `--resume` carries on from, and which changes it allows.

use std::path::Path;

use super::optimizer::Optimizer;
use super::trainer::Progress;
use super::{Job, start};
use crate::adapter::{self, Adapter};
use crate::config::{Layers, Recipe};
use crate::error::{Error, Result};
use crate::files::read_json;
use crate::model::Model;
use crate::run::bundle;
use crate::run::checkpoint::{self, Checkpoint, OPTIMIZER_FILE, hex};
use crate::run::folder::{self, SUMMARY_FILE};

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

/// The recipe that `folder` was written with. Keys that were added since have their defaults.
pub fn stored_recipe(folder: &Path) -> Result<Recipe> {
    let mut layers = Layers::default();
    layers.file(&folder.join(bundle::RECIPE_FILE), "")?;
    layers
        .resolve()
        .map_err(|error| error.with_hint("resume it with the `peft` that wrote it, or a newer one"))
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

impl Job {
    /// Replaces `adapter` by that of the newest checkpoint, after all checks that need no weights of the base.
    pub(super) fn resume(&mut self, adapter: &mut Adapter) -> Result<()> {
        let run = &self.recipe.train.output_dir;
        let Some(mut checkpoint) = Checkpoint::latest(run)? else {
            self.is_finished = folder::is_finished(run);
            if self.is_finished {
                return self.check_against_finished(run);
            }
            tracing::warn!("there is no checkpoint to resume; starting afresh");
            return Ok(());
        };
        let before = stored_recipe(&checkpoint.folder)?;
        let differences = self.differences(&checkpoint, &before, adapter)?;
        if !differences.is_empty() {
            return Err(refusal(&checkpoint.folder, &differences));
        }
        self.check_schedule(&checkpoint)?;
        self.forget_stale_evaluations(&mut checkpoint, &before);
        *adapter = start::load_adapter(&checkpoint.folder, &mut self.base)?;
        tracing::info!("resuming {}", checkpoint.folder.display());
        self.resumed = Some(checkpoint);
        Ok(())
    }

    /// A finished run with no checkpoint cannot go on, but a requeued job may ask for the very same run again.
    fn check_against_finished(&self, run: &Path) -> Result<()> {
        let mut differences = changes(&stored_recipe(run)?, &self.recipe, |key| !FOLDER_KEYS.contains(&key));
        let summary: serde_json::Value = read_json(&run.join(SUMMARY_FILE))?;
        if summary["data_fingerprint"] != hex(self.train.fingerprint) {
            differences.push("the training rows' tokens".to_owned());
        }
        let hint = "it is finished and has no checkpoint: replace it with --overwrite, or start from it with \
                    `lora.init_from` and another `train.output_dir`";
        if differences.is_empty() { Ok(()) } else { Err(refusal(run, &differences).with_hint(hint)) }
    }

    fn differences(&self, checkpoint: &Checkpoint, before: &Recipe, start: &Adapter) -> Result<Vec<String>> {
        let state = &checkpoint.state;
        let mut differences = changes(before, &self.recipe, is_fixed);
        let [batch_before, batch] = [before, &self.recipe].map(|recipe| recipe.train.rows_a_step());
        if batch != batch_before {
            differences.push(format!("the rows a step, from {batch_before} to {batch}"));
        }
        let mut add = |keys: &[&str], what: String| {
            differences.extend(changes(before, &self.recipe, |key| keys.contains(&key)));
            differences.push(what);
        };
        if adapter::Settings::read(&checkpoint.folder)?.targets != start.settings.targets {
            add(&["lora.target_modules"], "the modules that have an adapter".to_owned());
        }
        if state.start_fingerprint != self.start_fingerprint.map(hex) {
            add(&["lora.init_from"], "the adapter that the run started from".to_owned());
        }
        if state.data_fingerprint != hex(self.train.fingerprint) {
            let what = match self.train.examples.len() {
                rows if rows == state.rows => format!("the tokens or the order of the {rows} training rows"),
                rows => format!("the number of training rows, from {} to {rows}", state.rows),
            };
            add(SOURCE_KEYS, what);
        }
        Ok(differences)
    }

    fn check_schedule(&self, Checkpoint { folder, state }: &Checkpoint) -> Result<()> {
        let (done, schedule) = (state.progress.step, self.schedule());
        let (steps, before) = (schedule.steps, state.total_steps);
        if done > steps {
            let cause = format!("{} is past the last step of this run, {steps}", folder.display());
            return Err(Error::input(cause, "raise `train.max_steps` or `train.num_train_epochs`"));
        }
        if steps != before {
            let [next, last] = [done.min(steps - 1), steps - 1].map(|done| schedule.learning_rate(done));
            tracing::warn!(
                "the run now has {steps} steps, not {before}; after step {done}, the learning rate goes from \
                 {next:.2e} to {last:.2e}"
            );
        }
        Ok(())
    }

    /// Scores on other rows or by another metric cannot be compared with those to come.
    fn forget_stale_evaluations(&self, checkpoint: &mut Checkpoint, before: &Recipe) {
        let (settings, state) = (&self.recipe.train, &mut checkpoint.state);
        let is_changed = state.eval_fingerprint != hex(self.eval.fingerprint)
            || !changes(before, &self.recipe, |key| MERIT_KEYS.contains(&key)).is_empty();
        let best = state.progress.best.as_ref().filter(|_| settings.load_best_model_at_end);
        let loss = best.and_then(|best| {
            checkpoint::verify(&checkpoint::folder_of(&settings.output_dir, best.step)).err()
        });
        let reason = match loss {
            _ if is_changed => "the evaluation has changed".to_owned(),
            Some(error) => format!("the best checkpoint is lost ({})", error.cause()),
            None => return,
        };
        state.progress.evaluation = None;
        if state.progress.best.take().is_some() {
            tracing::warn!("{reason}, so the best adapter and the patience count from here");
        }
    }

    /// Loads the optimizer's state, and returns how far the run had come.
    pub(super) fn restore(&self, model: &Model, optimizer: &mut Optimizer) -> Result<Progress> {
        let Some(Checkpoint { folder, state }) = &self.resumed else { return Ok(Progress::default()) };
        let is_other_table =
            state.table_fingerprint.as_ref().is_some_and(|own| *own != hex(model.table_fingerprint));
        if state.base_fingerprint != hex(model.fingerprint) || is_other_table {
            let is_of_base = |key: &str| ["model.name_or_path", "model.revision"].contains(&key);
            let mut differences = changes(&stored_recipe(folder)?, &self.recipe, is_of_base);
            differences.push("the base model's weights or config.json".to_owned());
            return Err(refusal(folder, &differences));
        }
        optimizer.load(&folder.join(OPTIMIZER_FILE))?;
        Ok(state.progress.clone())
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
