//! A run's time, from its micro-batches and from what its devices were measured to take.

use crate::adapter::Adapter;
use crate::error::Result;
use crate::memory::{Estimate, Load, StepPlan};
use crate::model::HEAD;
use crate::model::probe::{self, Costs, Size};
use crate::placement::Placement;
use crate::train::Job;
use crate::train::batch_sizes::Sample;

/// One device's work on a micro-batch.
struct Stage {
    costs: Costs,
    forward_passes: usize,
    trained_blocks: usize,
    /// In units of a frozen head with its gradient.
    heads: f64,
}

impl Stage {
    fn new(job: &Job, outline: &Adapter, load: &Load, costs: Costs) -> Self {
        let shape = &job.base.architecture;
        let has_reference = job.objective.has_reference_model();
        // No gradient is needed before the first adapter.
        let is_trained = |block: &usize| {
            outline.trains(&shape.path(shape.names.tokens))
                || outline.weights_under(&shape.block_path(*block)) > 0
        };
        let first = (0..shape.blocks).find(is_trained).unwrap_or(shape.blocks);
        let held =
            |blocks: std::ops::Range<usize>| blocks.filter(|block| load.parts.contains(&(block + 1))).count();
        // A trained head makes its logits twice, and the whole of one has a gradient of its own.
        let of_training = if outline.saved(HEAD).is_some() {
            2.0
        } else if outline.trains(HEAD) {
            1.5
        } else {
            1.0
        };
        let heads = of_training + if has_reference { 0.5 } else { 0.0 };
        Self {
            costs,
            forward_passes: held(0..first) + if has_reference { held(0..shape.blocks) } else { 0 },
            trained_blocks: held(first..shape.blocks),
            heads: if load.parts.contains(&(shape.blocks + 2)) { heads } else { 0.0 },
        }
    }

    fn seconds(&self, Size { tokens, outputs, pairs, .. }: Size) -> f64 {
        self.forward_passes as f64 * self.costs.block_forward.of(tokens, pairs)
            + self.trained_blocks as f64 * self.costs.block_training.of(tokens, pairs)
            + self.heads * self.costs.head.of(outputs, 0)
    }
}

fn mean(batches: &[Size]) -> Size {
    let of = |field: fn(&Size) -> usize| batches.iter().map(field).sum::<usize>() / batches.len().max(1);
    Size {
        rows: of(|size| size.rows),
        tokens: of(|size| size.tokens),
        outputs: of(|size| size.outputs),
        pairs: of(|size| size.pairs),
    }
}

/// The seconds of the optimizer steps, as `summary.json` counts them.
pub(super) fn of_run(
    job: &Job,
    outline: &Adapter,
    placement: &Placement,
    estimate: &Estimate,
    sample: &Sample,
) -> Result<f64> {
    if job.base.architecture.pages.is_some() {
        tracing::warn!("the time leaves out the visual backbone and the relative positions");
    }
    let typical = mean(&sample.steps.concat());
    let checkpointing = StepPlan::new(&job.recipe.train, estimate.depth).checkpointing;
    let how = (checkpointing, job.recipe.train.optim.is_8bit());
    let stages = estimate.loads.iter().zip(&placement.devices).map(|(load, device)| {
        Ok(Stage::new(job, outline, load, probe::measure(&job.base, outline, device, typical, how)?))
    });
    let stages = stages.collect::<Result<Vec<_>>>()?;
    let of_step = |batches: &Vec<Size>| {
        let busy = stages.iter().map(|stage| batches.iter().map(|size| stage.seconds(*size)).sum::<f64>());
        // In a pipeline, the other devices overlap with the slowest but for one micro-batch.
        let (slowest, all) = (busy.clone().fold(0.0, f64::max), busy.sum::<f64>());
        slowest + (all - slowest) / batches.len().max(1) as f64
    };
    let passes = sample.steps.iter().map(of_step).sum::<f64>() * sample.all_tokens as f64
        / sample.sampled_tokens.max(1) as f64;
    let a_weight =
        stages.iter().map(|stage| stage.costs.optimizer_a_weight).sum::<f64>() / stages.len() as f64;
    Ok(passes + a_weight * outline.trained_weights() as f64 * job.schedule().steps as f64)
}
