//! Whether a run will fit, and how long it will take, before any weight is read.

mod hardware;
mod time;

use serde::Serialize;

pub use self::hardware::Gpus;
use self::hardware::Planned;
use crate::config::{GradientCheckpointing, Quant, Recipe};
use crate::error::Result;
use crate::memory::remedies::{self, Remedies};
use crate::memory::{Budget, Load, describe_recomputation};
use crate::train::{CheckedJob, Corpora, batch_sizes, fit};

/// Amounts of memory are in bytes.
#[derive(Serialize)]
pub struct Plan {
    pub model: String,
    pub quant: Quant,
    /// Those of the base, or of its text model.
    pub parameters: usize,
    pub trained_weights: usize,
    pub rows: usize,
    pub steps: usize,
    pub tokens: u64,
    pub largest_batch_tokens: usize,
    pub replicas: usize,
    /// The rows of a step, over all replicas.
    pub total_batch_size: usize,
    /// The devices of the replica with the least memory.
    pub devices: Vec<Load>,
    pub process_bytes: usize,
    pub peak_memory_bytes: usize,
    /// There is no time for hardware that is elsewhere, or that cannot hold the model.
    pub train_seconds: Option<f64>,
    /// What `gradient_checkpointing = "auto"` comes to, in words. Each device has its count.
    #[serde(skip)]
    pub recomputation: Option<String>,
    pub fits: bool,
    pub measures: Vec<String>,
    pub shortfall: Option<String>,
    pub changes: Remedies,
}

impl Plan {
    /// Plans for this machine, or for `gpus` elsewhere.
    pub fn new(recipe: Recipe, gpus: Option<&Gpus>) -> Result<Self> {
        recipe.check()?;
        recipe.warn_of_overridden();
        let corpora = Corpora::default();
        let (checked, (placements, hardware)) =
            fit(CheckedJob::new(recipe, &corpora)?, &corpora, |checked| {
                let (placements, hardware) = match gpus {
                    Some(gpus) => (Vec::new(), hardware::elsewhere(checked, gpus)?),
                    None => hardware::here(checked)?,
                };
                Ok(((placements, hardware.clone()), hardware))
            })?;
        if let Some(choice) = checked.job.quant_choice() {
            tracing::info!("{choice}");
        }
        tracing::info!("{}", checked.job.train.check());
        let Planned { mut job, outline, hardware, placement } = Planned::new(checked, placements, hardware);
        let replicas = hardware.replicas;
        let budget = Budget::new(job.needs(&outline), hardware, |depth| batch_sizes::largest(&job, depth))?;
        let estimate = budget.estimate()?;
        let fits = estimate.shortfall.is_none();
        let changes = if fits { Remedies::default() } else { remedies::find(&budget)? };
        let sample = batch_sizes::sample(&job, estimate.depth);

        let mut train_seconds = None;
        // Trying a block of a model that is far too large could itself run out of memory.
        if let Some(placement) = &placement
            && (fits || !changes.0.is_empty())
        {
            // The weights that are timed are random, and are quantized here.
            job.base.assume_floats();
            train_seconds = Some(time::of_run(&job, &outline, placement, &estimate, &sample)?);
        }
        let mut recomputation = None;
        if fits && job.recipe.train.gradient_checkpointing == GradientCheckpointing::Auto {
            let recomputed = estimate.loads.iter().map(|load| load.recomputed_blocks).sum();
            recomputation = Some(describe_recomputation(recomputed, job.base.architecture.blocks()));
        }
        Ok(Self {
            model: job.recipe.model.name_or_path.clone(),
            quant: job.base.quant,
            parameters: job.base.architecture.parameters(),
            trained_weights: outline.trained_weights(),
            rows: job.train.examples.len(),
            steps: job.schedule().steps,
            tokens: sample.all_tokens,
            largest_batch_tokens: estimate.tokens,
            replicas,
            total_batch_size: job
                .recipe
                .train
                .per_device_train_batch_size
                .saturating_mul(job.recipe.train.gradient_accumulation_steps)
                .saturating_mul(replicas),
            process_bytes: estimate.process,
            peak_memory_bytes: estimate.process
                + replicas * estimate.loads.iter().map(Load::total).sum::<usize>(),
            devices: estimate.loads,
            train_seconds,
            recomputation,
            fits,
            measures: estimate.measures.iter().map(|measure| measure.as_foreseen()).collect(),
            shortfall: estimate.shortfall.map(|shortfall| shortfall.to_string()),
            changes,
        })
    }
}
