//! A training run: its checks, its one loop, and what it leaves.

pub mod bundle;
mod checkpoint;
mod events;
mod fit;
mod folder;
mod gradients;
mod loss_scale;
mod objective;
mod optimizer;
mod schedule;
#[cfg(test)]
mod tests;
mod trainer;

use std::sync::atomic::AtomicBool;

use serde_json::json;

use self::checkpoint::Checkpoint;
pub use self::events::{Event, Listener, StepReport};
use self::folder::{Metrics, SUMMARY_FILE, joined};
pub use self::objective::{Evaluation, NextToken, Objective, evaluate};
use self::optimizer::Optimizer;
use self::schedule::Schedule;
pub use self::trainer::Progress;
use self::trainer::Trainer;
use crate::adapter::{self, Adapter};
use crate::config::{Recipe, Task};
use crate::data::{Dataset, Loader, Tokenizer};
use crate::error::Result;
use crate::files;
use crate::model::{Base, Model};
use crate::random::Key;

/// What to do with a run that `output_dir` holds already.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Existing {
    Refuse,
    Resume,
    Overwrite,
}

/// A run whose inputs have all been checked. No weight of the base is loaded, and nothing written.
pub struct Job {
    /// Resolved: the base is pinned, and the adapter's shape is that of `lora.init_from`.
    pub recipe: Recipe,
    pub base: Base,
    pub tokenizer: Tokenizer,
    pub train: Dataset,
    pub eval: Dataset,
    pub adapter: Adapter,
    resumed: Option<Checkpoint>,
}

pub enum Outcome {
    Finished(Progress),
    /// Stopped on request, after saving a checkpoint.
    Stopped,
}

impl Job {
    pub fn prepare(mut recipe: Recipe, existing: Existing) -> Result<Self> {
        recipe.check()?;
        recipe.warn_of_overridden();
        let overwrites = existing == Existing::Refuse && recipe.train.overwrite_output_dir;
        folder::check(&recipe, if overwrites { Existing::Overwrite } else { existing })?;
        Loader::check_paths(&recipe)?;

        let base = Base::open(&recipe)?;
        if recipe.train.activation_offloading && !base.place.can_offload() {
            tracing::warn!(
                "{} has no effect without a GPU's kernels",
                recipe.place_of("train.activation_offloading")
            );
        }
        recipe.model.name_or_path = base.files.name();
        recipe.model.revision = base.files.commit().map_or(recipe.model.revision.clone(), str::to_owned);
        recipe.data.max_length = recipe.data.length_limit().try_into().ok();
        let adapter = starting_adapter(&mut recipe, &base)?;
        let tokenizer = Tokenizer::load(&base.files, recipe.data.chat_template.as_deref())?;
        let [train, eval] = Loader::new(&recipe, &tokenizer, &base.architecture)?.both()?;
        if train.prompting.chat && !tokenizer.has_chat_template {
            tracing::warn!(
                "the model has no chat template; a plain `### Instruction:` one is used, and saved with the adapter"
            );
        }

        let mut job = Self { recipe, base, tokenizer, train, eval, adapter, resumed: None };
        if existing == Existing::Resume {
            job.resume()?;
        }
        Ok(job)
    }

    fn resume(&mut self) -> Result<()> {
        let Some(checkpoint) = Checkpoint::latest(&self.recipe.train.output_dir)? else {
            tracing::warn!("there is no checkpoint to resume; starting afresh");
            return Ok(());
        };
        let same_targets =
            adapter::Settings::read(&checkpoint.folder)?.targets == self.adapter.settings.targets;
        checkpoint.check(self, same_targets)?;
        self.adapter =
            Adapter::load(&self.base.place, &checkpoint.folder, &self.base.architecture.modules())?;
        tracing::info!("resuming {}", checkpoint.folder.display());
        self.resumed = Some(checkpoint);
        Ok(())
    }

    pub fn schedule(&self) -> Schedule<'_> {
        Schedule::new(&self.recipe.train, self.train.examples.len())
    }

    pub fn objective(&self) -> &'static dyn Objective {
        objective_of(&self.recipe)
    }

    /// Trains on `model`, which is this job's base, and writes the run's folder.
    pub fn run(&self, model: &Model, listener: &mut dyn Listener, stop: &AtomicBool) -> Result<Outcome> {
        let run = &self.recipe.train.output_dir;
        let mut metrics = Metrics::claim(run)?;
        let mut optimizer = Optimizer::new(&self.recipe.train, self.adapter.parameters(), run)?;
        let restored = self.resumed.as_ref().map(|checkpoint| checkpoint.restore(model, &mut optimizer));
        let progress = restored.transpose()?.unwrap_or_default();
        metrics.rewind(run, progress.step)?;
        bundle::write_recipe(self, run)?;

        let mut trainer = Trainer {
            job: self,
            model,
            optimizer,
            progress,
            keep: self.method().keep,
            listeners: vec![&mut metrics, listener],
        };
        if !trainer.run(stop)? {
            return Ok(Outcome::Stopped);
        }
        let Progress { step, tokens, seconds, evaluation, .. } = trainer.progress;
        bundle::write(self, run)?;
        let summary = json!({
            "steps": step,
            "tokens": tokens,
            "train_seconds": seconds,
            "tokens_per_second": tokens as f64 / seconds,
            "peak_memory_bytes": peak_memory_bytes(model),
            "peak_bytes_by_device": { model.place.name(): model.place.peak_bytes() },
            "tokens_by_rank": [tokens],
        });
        files::write_json(&run.join(SUMMARY_FILE), &joined(summary, json!(evaluation)))?;
        Ok(Outcome::Finished(trainer.progress))
    }
}

pub fn objective_of(recipe: &Recipe) -> &'static dyn Objective {
    match recipe.train.task {
        Task::Sft => &NextToken,
    }
}

/// On a CPU, the process's peak resident memory where the system tells it. Else the device's own account.
pub fn peak_memory_bytes(model: &Model) -> usize {
    let resident = || {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<usize>().ok()
    };
    resident()
        .filter(|_| !model.place.is_gpu())
        .map_or(model.place.peak_bytes(), |kibibytes| kibibytes * 1024)
}

/// A new adapter, or that of `lora.init_from`, whose shape then goes into the recipe.
fn starting_adapter(recipe: &mut Recipe, base: &Base) -> Result<Adapter> {
    let (asked, modules) = (adapter::Settings::from_recipe(&recipe.lora), base.architecture.modules());
    let at_targets = |error: crate::error::Error| error.at(recipe.place_of("lora.target_modules"));
    let Some(folder) = &recipe.lora.init_from else {
        return Adapter::new(&base.place, asked, &modules, Key::new(recipe.train.seed).named("adapter"))
            .map_err(at_targets);
    };
    let mut adapter = Adapter::load(&base.place, folder, &modules)
        .map_err(|error| error.at(recipe.place_of("lora.init_from")))?;
    let found = adapter.settings.clone();
    for (key, agrees, value) in [
        ("lora.r", asked.rank == found.rank, json!(found.rank)),
        ("lora.lora_alpha", asked.alpha == found.alpha, json!(found.alpha)),
        (
            "lora.target_modules",
            adapter.has_targets_of(&asked, &modules).map_err(at_targets)?,
            json!(found.targets),
        ),
    ] {
        if recipe.is_set(key) && !agrees {
            let cause = format!("differs from the adapter in {}, which has {value}", folder.display());
            return Err(recipe.error(key, cause, "remove the key, or set it to that value"));
        }
    }
    if recipe.is_set("lora.lora_dropout") {
        adapter.settings.dropout = asked.dropout;
    }
    let lora = &mut recipe.lora;
    (lora.r, lora.lora_alpha, lora.target_modules) = (found.rank, found.alpha, found.targets);
    lora.lora_dropout = adapter.settings.dropout;
    Ok(adapter)
}
