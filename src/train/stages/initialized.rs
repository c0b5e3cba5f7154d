//! The third stage: the adapter gets its first weights.

use super::placed::PlacedJob;
use crate::adapter::Adapter;
use crate::error::Result;
use crate::ops::Device;
use crate::placement::Placement;
use crate::train::job::Job;
use crate::train::task::base_head;
use crate::train::{start, untrained};

pub struct InitializedJob {
    pub job: Job,
    pub placements: Vec<Placement>,
    /// The adapter that training starts from.
    pub adapter: Adapter,
    /// The reference model: the adapter that the run first started from, unless that changes nothing.
    pub(super) reference: Option<Adapter>,
    /// The fingerprint of the adapter of `lora.init_from`.
    pub(super) start_fingerprint: Option<u64>,
}

impl InitializedJob {
    /// This may download and read the base's weights.
    pub fn new(placed: PlacedJob) -> Result<Self> {
        let PlacedJob { mut job, outline, placements } = placed;
        let adapter = start::initialize(outline, &job.recipe, &mut job.base)?;
        if job.recipe.lora.init_from.is_none() {
            let bias = job.objective.initial_bias();
            let key = start::adapter_key(&job.recipe);
            base_head::carry_over(&job.base, &adapter, job.recipe.train.task, &job.train.classes, bias, key)?;
        }
        let mut reference = None;
        if job.objective.has_reference_model() && !adapter.changes_nothing()? {
            let host = Device::host()?;
            reference = Some(adapter.placed(|_| &host)?);
        }
        let start_fingerprint = match job.recipe.lora.init_from {
            Some(_) => Some(start::fingerprint(&adapter)?),
            None => None,
        };
        Ok(Self { job, placements, adapter, reference, start_fingerprint })
    }

    /// Makes the checks of the base's weight files that loading the model would make, without loading it.
    pub fn check_base_weights(&self) -> Result<()> {
        self.job.base.weights()?;
        untrained::check_template_tokens(&self.job, &self.adapter)
    }
}
