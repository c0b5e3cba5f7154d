//! A training run: its checks, its one loop, and what it leaves.

pub mod batch_sizes;
mod corpus;
pub mod distributed;
pub mod events;
mod gradients;
mod oom_recovery;
pub mod optimizer;
mod replica;
pub mod resume;
mod schedule;
pub mod start;
pub mod task;
#[cfg(test)]
mod tests;
pub mod trainer;
pub mod trial;
mod untrained;

use std::sync::Arc;

pub use self::corpus::Corpora;
use self::corpus::Corpus;
use self::distributed::LaunchedGroup;
pub use self::events::{Event, Listener, StepReport};
pub use self::replica::{Outcome, Replica, peak_memory_bytes, train};
use self::schedule::Schedule;
pub use self::start::load_tokenizer;
use self::task::Objective;
pub use self::task::{Scorer, in_fitting_batches, objective_of, probabilities};
use crate::adapter::Adapter;
use crate::config::{DeviceMap, Recipe, Replicas, Task};
use crate::data::{Dataset, Loader, Tokenizer};
use crate::error::Result;
use crate::model::{Base, Checkpointing, Workload};
use crate::ops::Device;
use crate::placement::{LocalRank, Placement, devices};
use crate::run::checkpoint::Checkpoint;
use crate::run::folder::Folder;
use crate::run::{best, folder};

/// What to do with a run that `output_dir` holds already.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Existing {
    Refuse,
    Resume,
    Overwrite,
}

/// A run whose inputs have all been checked. It holds its folder; no weight of the base is loaded.
pub struct Job {
    /// Resolved: the base is pinned, and the adapter's shape is that of `lora.init_from`.
    pub recipe: Recipe,
    pub base: Base,
    pub tokenizer: Arc<Tokenizer>,
    pub train: Dataset,
    pub eval: Dataset,
    pub objective: Box<dyn Objective + Send>,
    /// The policy that DPO compares with: the adapter that the run first started from, unless that changes nothing.
    reference: Option<Adapter>,
    /// One for each of this process's replicas.
    pub placements: Vec<Placement>,
    /// Of the adapter of `lora.init_from`.
    pub start_fingerprint: Option<u64>,
    /// Of MPI's ranks, only the leader has it.
    pub folder: Option<Folder>,
    resumed: Option<Checkpoint>,
    /// Whether `--resume` found this very run finished, with no checkpoint.
    pub is_finished: bool,
    /// The step, before the last, after which a sweep's trial evaluates, saves and stops.
    pause_at: Option<usize>,
}

impl Job {
    /// Returns the adapter to start from too. `ranks` are the processes that a launcher started, if one did.
    pub fn prepare(
        mut recipe: Recipe,
        existing: Existing,
        ranks: Option<&dyn LaunchedGroup>,
    ) -> Result<(Self, Adapter)> {
        recipe.check()?;
        recipe.warn_of_overridden();
        let overwrites = existing == Existing::Refuse && recipe.train.overwrite_output_dir;
        let existing = if overwrites { Existing::Overwrite } else { existing };
        let leads = ranks.is_none_or(|ranks| ranks.rank() == 0);
        leads.then(|| folder::check_unclaimed(&recipe.train.output_dir)).transpose()?;
        folder::check(&recipe, existing)?;
        Loader::check_paths(&recipe)?;
        recipe.pin_data_sets()?;
        // Today's date would change the rows of a run that began on another day.
        if existing == Existing::Resume && recipe.data.template_date.is_none() {
            let begun = resume::stored_recipe(&recipe.train.output_dir);
            recipe.data.template_date = begun.ok().and_then(|begun| begun.data.template_date);
        }

        let (mut job, outline) = Self::outline(recipe, &Corpora::default())?;
        let placements = job.place(&outline, ranks)?;
        let replicas = ranks.map_or(placements.len(), |ranks| ranks.size());
        job.settle_on(placements, replicas);
        job.check_memory(&outline)?;
        let mut adapter = job.fill(outline)?;
        job.folder = leads.then(|| Folder::claim(&job.recipe, existing)).transpose()?;
        if existing == Existing::Resume {
            job.resume(&mut adapter)?;
        }
        Ok((job, adapter))
    }

    /// Reads the base's config, the data and the adapter's shapes, for a recipe that is checked and whose
    /// data sets are pinned. It reads no weight of the base, opens no device, and leaves `output_dir` alone.
    pub fn outline(mut recipe: Recipe, corpora: &Corpora) -> Result<(Self, Adapter)> {
        let mut base = Base::open(&recipe)?;
        base.check_task(&recipe)?;
        base.settle(&mut recipe.model);
        recipe.model.name_or_path = base.files.name();
        recipe.model.revision = base.files.commit().map_or(recipe.model.revision.clone(), str::to_owned);
        recipe.data.max_length = Loader::length_limit(&recipe, &base.architecture)?.try_into().ok();
        let Corpus { tokenizer, train, eval, .. } = corpora.read(&mut recipe, &mut base)?;
        base.architecture.labels = (recipe.train.task == Task::Classify).then_some(train.classes.len());
        let objective = objective_of(&recipe, &train)?;
        best::check(&recipe, &*objective)?;
        let outline = start::outline(&mut recipe, &base)?;
        let job = Self {
            recipe,
            base,
            tokenizer,
            train,
            eval,
            objective,
            reference: None,
            placements: Vec::new(),
            start_fingerprint: None,
            folder: None,
            resumed: None,
            is_finished: false,
            pause_at: None,
        };
        Ok((job, outline))
    }

    /// The adapter to start from, which may need the base's weights.
    fn fill(&mut self, outline: Adapter) -> Result<Adapter> {
        let (adapter, host) = (start::fill(outline, &self.recipe, &mut self.base)?, Device::host()?);
        let has_reference = self.recipe.train.task == Task::Dpo && !adapter.changes_nothing()?;
        self.reference = has_reference.then(|| adapter.placed(|_| &host)).transpose()?;
        self.start_fingerprint =
            self.recipe.lora.init_from.as_ref().map(|_| start::fingerprint(&adapter)).transpose()?;
        Ok(adapter)
    }

    /// [`Self::outline`], with the adapter to start from.
    pub fn assemble(recipe: Recipe, corpora: &Corpora) -> Result<(Self, Adapter)> {
        let (mut job, outline) = Self::outline(recipe, corpora)?;
        job.fill(outline).map(|adapter| (job, adapter))
    }

    /// Takes this process's `placements`. `replicas` counts those of all processes, and decides the steps.
    pub fn settle_on(&mut self, placements: Vec<Placement>, replicas: usize) {
        (self.placements, self.recipe.train.data_parallel) = (placements, Replicas(Some(replicas)));
        let devices: Vec<_> = self.placements.iter().flat_map(|one| &one.devices).collect();
        devices::warn_of_unused(&self.recipe, &devices);
        let steps = self.schedule().steps;
        if self.recipe.train.warmup_steps.of(steps) > steps {
            let setting = self.recipe.place_of("train.warmup_steps");
            tracing::warn!(
                "{setting} is more than the run's {steps} steps, so the full rate is never reached"
            );
        }
    }

    /// That of the longest row: a micro-batch can be split down to it.
    pub fn workload<'a>(&self, adapter: &'a Adapter) -> Workload<'a> {
        let training = Some((self.keep(), self.recipe.train.optim.bytes_a_weight()));
        let tokens = self.train.examples.longest();
        Workload { adapter: Some(adapter), quant: self.base.quant, tokens, outputs: tokens, training }
    }

    pub fn place(&self, adapter: &Adapter, ranks: Option<&dyn LaunchedGroup>) -> Result<Vec<Placement>> {
        let (recipe, asked) = (&self.recipe, self.recipe.train.data_parallel.0);
        let at = |local_rank| self.base.place(recipe, self.workload(adapter), local_rank);
        let local = |index, count| at(LocalRank { index, count, cpu_sharers: count, is_launched: false });
        match (ranks, asked) {
            (Some(ranks), Some(count)) if count != ranks.size() => {
                let cause = format!("is {count}, but the launcher started {} ranks", ranks.size());
                Err(recipe.error("train.data_parallel", cause, "remove it: each rank is one replica"))
            }
            (Some(ranks), _) => Ok(vec![at(ranks.local_rank())?]),
            (None, Some(count)) => (0..count).map(|index| local(index, count)).collect(),
            (None, None) => {
                let (first, is_auto) = (at(LocalRank::ALONE)?, recipe.model.device_map == DeviceMap::Auto);
                let gpus: Vec<_> = is_auto
                    .then(|| devices::usable(recipe))
                    .into_iter()
                    .flatten()
                    .filter(|one| one.is_gpu())
                    .collect();
                let fits_on_one = matches!((&first.devices[..], &gpus[..]), ([only], [gpu, ..]) if only.name() == gpu.to_string());
                let count = if fits_on_one { gpus.len() } else { 1 };
                [Ok(first)].into_iter().chain((1..count).map(|index| local(index, count))).collect()
            }
        }
    }

    pub fn schedule(&self) -> Schedule<'_> {
        Schedule::new(&self.recipe.train, self.train.units())
    }

    pub fn keep(&self) -> Checkpointing {
        match (self.recipe.train.gradient_checkpointing, self.recipe.train.activation_offloading) {
            (false, _) => Checkpointing::Off,
            (true, false) => Checkpointing::On,
            (true, true) => Checkpointing::Offloaded,
        }
    }
}
