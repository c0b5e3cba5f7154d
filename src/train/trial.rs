//! A job as one of many: on devices that it is given, with a base that may be loaded already, in stages.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::task::Metrics;
use super::{Corpora, Existing, Job};
use crate::adapter::{self, Adapter};
use crate::config::{DeviceMap, DeviceName, Recipe};
use crate::data::Loader;
use crate::error::Result;
use crate::files::{damaged, read_json};
use crate::placement::{LocalRank, Placement};
use crate::run::checkpoint::{self, Checkpoint};
use crate::run::folder::{self, Folder, SUMMARY_FILE};

/// Where trials run, one at a time.
#[derive(Debug, Clone, Copy)]
pub struct TrialDevice {
    /// It stands in for the recipe's map, which stays as it is, so that the run's folder suits any machine.
    pub device: Option<DeviceName>,
    pub local_rank: LocalRank,
}

/// An evaluation, and how far the run had come by then.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Milestone {
    pub steps: usize,
    pub seconds: f64,
    pub metrics: Metrics,
}

impl Milestone {
    /// That of the adapter in `run`, if the run is finished.
    pub fn at_end(run: &Path) -> Result<Option<Self>> {
        if !folder::is_finished(run) {
            return Ok(None);
        }
        let path = run.join(SUMMARY_FILE);
        let mut metrics: Metrics = read_json(&path)?;
        let [steps, seconds] =
            ["steps", "train_seconds"].map(|name| metrics.get(name).and_then(Value::as_f64));
        let (steps, seconds) =
            steps.zip(seconds).ok_or_else(|| damaged(&path, "it lacks the steps or the time"))?;
        metrics.retain(|name, _| name.starts_with("eval_"));
        Ok(Some(Self { steps: steps as usize, seconds, metrics }))
    }
}

/// The size of a run's adapter, or else of its newest checkpoint's.
pub fn adapter_bytes(run: &Path) -> u64 {
    let checkpoint = checkpoint::list(run).pop().map(|(_, folder)| folder);
    let size = |folder: &Path| Some(folder.join(adapter::WEIGHTS_FILE).metadata().ok()?.len());
    size(run).or_else(|| size(&checkpoint?)).unwrap_or(0)
}

impl Job {
    /// Makes a run's checks of its inputs, those of the weights' files too, and writes nothing.
    pub fn check_trial(mut recipe: Recipe, corpora: &Corpora) -> Result<(Self, Adapter)> {
        recipe.warn_of_overridden();
        Loader::check_paths(&recipe)?;
        recipe.pin_data_sets()?;
        let (job, adapter) = Self::assemble(recipe, corpora)?;
        job.base.weights()?;
        job.check_template_tokens(&adapter)?;
        Ok((job, adapter))
    }

    /// `auto` is one replica here, since the other devices have trials of their own.
    pub fn place_at(
        &self,
        TrialDevice { device, local_rank }: TrialDevice,
        adapter: &Adapter,
    ) -> Result<Vec<Placement>> {
        let (mut recipe, replicas) = (self.recipe.clone(), self.recipe.train.data_parallel.0.unwrap_or(1));
        recipe.model.device_map = device.map_or(recipe.model.device_map, DeviceMap::One);
        let (count, cpu_sharers) = (local_rank.count * replicas, local_rank.cpu_sharers * replicas);
        let device = |replica| {
            let local_rank =
                LocalRank { index: local_rank.index * replicas + replica, count, cpu_sharers, ..local_rank };
            self.base.place(&recipe, self.workload(adapter), local_rank)
        };
        (0..replicas).map(device).collect()
    }

    /// Placed jobs with the same identity can train on the same loaded models.
    pub fn base_identity(&self) -> String {
        let (Recipe { model, lora, train, .. }, shape) = (&self.recipe, &self.base.architecture);
        let held = |one: &Placement| {
            one.devices.iter().map(|device| json!([device.name(), one.describe(device)])).collect::<Vec<_>>()
        };
        let layouts: Vec<_> = self.placements.iter().map(held).collect();
        // A start such as PiSSA's is taken out of the weights, and an earlier adapter may bring rows for tokens.
        let start = (!self.base.init_deltas.is_empty()).then(|| json!([lora, train.seed]));
        let rows = lora.init_from.as_ref().filter(|_| !self.base.grown_tables().is_empty());
        json!([model, self.recipe.compute_dtype().1, shape.labels, shape.vocabulary, layouts, start, rows])
            .to_string()
    }

    /// Claims the folder, to train from its newest checkpoint, if any, up to `pause_at` or else to the end.
    pub fn begin_stage(&mut self, adapter: &mut Adapter, pause_at: Option<usize>) -> Result<()> {
        let resumes = !checkpoint::list(&self.recipe.train.output_dir).is_empty();
        let existing = if resumes { Existing::Resume } else { Existing::Overwrite };
        self.folder = Some(Folder::claim(&self.recipe, existing)?);
        self.pause_at = pause_at.filter(|step| *step < self.schedule().steps);
        if resumes { self.resume(adapter) } else { Ok(()) }
    }

    /// After training has stopped: the evaluation at the pause, if it came that far.
    pub fn milestone(&self) -> Result<Option<Milestone>> {
        let progress = Checkpoint::latest(&self.recipe.train.output_dir)?.map(|latest| latest.state.progress);
        Ok(progress.filter(|progress| Some(progress.step) == self.pause_at).and_then(|progress| {
            Some(Milestone {
                steps: progress.step,
                seconds: progress.seconds,
                metrics: progress.evaluation?.0,
            })
        }))
    }
}
