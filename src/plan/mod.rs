//! Whether a run will fit, and how long it will take, before any weight is read.

mod hardware;
mod time;

use serde::Serialize;

pub use self::hardware::Gpus;
use crate::config::Recipe;
use crate::data::Loader;
use crate::error::Result;
use crate::memory::estimate::{Budget, Load, Remedies};
use crate::train::{Corpora, Job};

/// Amounts of memory are in bytes.
#[derive(Serialize)]
pub struct Plan {
    pub model: String,
    pub trained_weights: usize,
    pub rows: usize,
    pub steps: usize,
    pub tokens: u64,
    pub largest_batch_tokens: usize,
    pub replicas: usize,
    /// Those of one replica.
    pub devices: Vec<Load>,
    pub process_bytes: usize,
    pub peak_memory_bytes: usize,
    /// There is none for hardware that is elsewhere, or that cannot hold the model.
    pub train_seconds: Option<f64>,
    pub fits: bool,
    pub measures: Vec<String>,
    pub shortfall: Option<String>,
    pub changes: Remedies,
}

impl Plan {
    /// For this machine, or for `gpus` elsewhere.
    pub fn new(mut recipe: Recipe, gpus: Option<&Gpus>) -> Result<Self> {
        recipe.check()?;
        recipe.warn_of_overridden();
        Loader::check_paths(&recipe)?;
        recipe.pin_data_sets()?;
        let (mut job, outline) = Job::outline(recipe, &Corpora::default())?;
        tracing::info!("{}", job.train.check());
        let (devices, replicas) = match gpus {
            Some(gpus) => hardware::elsewhere(&mut job, &outline, gpus)?,
            None => hardware::here(&mut job, &outline)?,
        };
        let budget = Budget::new(&job, &outline, devices, replicas);
        let estimate = budget.estimate()?;
        let changes = estimate.shortfall.as_ref().map(|_| budget.remedies()).transpose()?.unwrap_or_default();
        let sample = job.sample(estimate.loads.len());
        // The weights that are timed are random, and are quantized here.
        job.base.is_prequantized = false;
        // Trying a block of a model that is far too large could itself run out of memory.
        let is_timed = !job.placements.is_empty() && (estimate.shortfall.is_none() || !changes.0.is_empty());
        let train_seconds = is_timed.then(|| time::of_run(&job, &outline, &estimate, &sample)).transpose()?;
        Ok(Self {
            model: job.recipe.model.name_or_path.clone(),
            trained_weights: outline.trained_weights(),
            rows: job.train.examples.len(),
            steps: job.schedule().steps,
            tokens: sample.all_tokens,
            largest_batch_tokens: estimate.tokens,
            replicas,
            process_bytes: estimate.process,
            peak_memory_bytes: estimate.process
                + replicas * estimate.loads.iter().map(Load::total).sum::<usize>(),
            devices: estimate.loads,
            train_seconds,
            fits: estimate.shortfall.is_none(),
            measures: estimate.measures,
            shortfall: estimate.shortfall.map(|shortfall| shortfall.to_string()),
            changes,
        })
    }
}
