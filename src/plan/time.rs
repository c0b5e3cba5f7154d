//! A run's time, from its micro-batches and from what its devices were measured to take.

use std::hint::black_box;
use std::time::Instant;

use crate::adapter::Adapter;
use crate::config::Task;
use crate::error::Result;
use crate::memory::{ActivationBudget, Estimate, Load, StepPlan};
use crate::model::HEAD;
use crate::model::probe::{self, Costs, Size, Training};
use crate::placement::Placement;
use crate::train::Job;
use crate::train::batch_sizes::Sample;

const MAX_TOUCHED_BYTES: usize = 256 << 20;
/// Sampling a token costs about so many times what a forward pass spends on one.
const SAMPLING_PASSES: f64 = 2.0;

/// One device's work on a micro-batch.
struct Stage<'a> {
    costs: Costs,
    budget: &'a ActivationBudget,
    /// The passes that have no backward pass, through blocks other than the model's last.
    forward_passes: f64,
    /// The last block costs less, and is never recomputed.
    last_forward_passes: f64,
    last_trainings: usize,
    /// In units of a frozen head with its gradient.
    heads: f64,
}

/// All that a step runs without a gradient, in forward passes of the model over its rows.
fn extra_passes(job: &Job) -> f64 {
    let settings = &job.recipe.train;
    let mut passes = job.objective.forward_passes() as f64;
    if let Some(teacher) = job.base.teacher() {
        passes += teacher.architecture.parameters() as f64 / job.base.architecture.parameters() as f64;
    }
    match settings.task {
        Task::Grpo if settings.num_iterations > 1 => {
            passes + (SAMPLING_PASSES + 1.0) / settings.num_iterations as f64
        }
        Task::Grpo => passes + SAMPLING_PASSES,
        Task::Distill => passes + settings.lmbda * SAMPLING_PASSES,
        Task::Embed if settings.rows_a_step() > settings.per_device_train_batch_size => passes + 1.0,
        _ => passes,
    }
}

impl<'a> Stage<'a> {
    fn new(job: &Job, outline: &Adapter, load: &'a Load, costs: Costs) -> Self {
        let shape = &job.base.architecture;
        let extra = extra_passes(job);
        let first = shape.first_trained_block(outline).unwrap_or(shape.blocks());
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
        let heads = of_training + 0.5 * extra;
        let last = shape.blocks().saturating_sub(1);
        Self {
            costs,
            budget: &load.activation_budget,
            forward_passes: held(0..first.min(last)) as f64 + extra * held(0..last) as f64,
            last_forward_passes: held(last..first) as f64 + extra * held(last..shape.blocks()) as f64,
            last_trainings: held(first.max(last)..shape.blocks()),
            heads: if load.parts.contains(&(shape.blocks() + 2)) { heads } else { 0.0 },
        }
    }

    fn seconds(&self, size: Size, plan: StepPlan) -> f64 {
        let Size { tokens, outputs, pairs, .. } = size;
        let Costs { block_forward, block_kept, block_recomputed, outputs_only_share, head, .. } = self.costs;
        let last_tokens = tokens - (outputs_only_share * tokens.saturating_sub(outputs) as f64) as usize;
        self.forward_passes * block_forward.of(tokens, pairs)
            + self.budget.kept_blocks(size, plan) as f64 * block_kept.of(tokens, pairs)
            + self.budget.recomputed_blocks(size, plan) as f64 * block_recomputed.of(tokens, pairs)
            + self.last_forward_passes * block_forward.of(last_tokens, pairs)
            + self.last_trainings as f64 * block_kept.of(last_tokens, pairs)
            + self.heads * head.of(outputs, 0)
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

/// The seconds that the system takes to hand out so many bytes, which it does when they are first written.
fn first_touch(bytes: usize) -> f64 {
    let tried = bytes.clamp(1, MAX_TOUCHED_BYTES);
    let start = Instant::now();
    let _memory = black_box(vec![1_u8; tried]);
    start.elapsed().as_secs_f64() * bytes as f64 / tried as f64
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
    if job.recipe.train.samples_answers() {
        let limit = job.recipe.sampled_length();
        tracing::info!(
            "the memory and the time are those of answers that all reach their limit of {limit} tokens"
        );
    }
    let typical = mean(&sample.steps.concat());
    let plan = estimate.plan;
    let stages = estimate.loads.iter().zip(&placement.devices).map(|(load, device)| {
        let training = Training {
            mostly_recomputes: load.activation_budget.recomputed_blocks(typical, plan)
                > load.activation_budget.kept_blocks(typical, plan),
            has_8bit_state: job.recipe.train.optim.is_8bit(),
        };
        Ok(Stage::new(job, outline, load, probe::measure(&job.base, outline, device, typical, training)?))
    });
    let stages = stages.collect::<Result<Vec<_>>>()?;
    let of_step = |batches: &Vec<Size>| {
        let busy =
            stages.iter().map(|stage| batches.iter().map(|size| stage.seconds(*size, plan)).sum::<f64>());
        // In a pipeline, the other devices overlap with the slowest but for one micro-batch.
        let (slowest, all) = (busy.clone().fold(0.0, f64::max), busy.sum::<f64>());
        slowest + (all - slowest) / batches.len().max(1) as f64
    };
    let passes = sample.steps.iter().map(of_step).sum::<f64>() * sample.all_tokens as f64
        / sample.sampled_tokens.max(1) as f64;
    let a_weight =
        stages.iter().map(|stage| stage.costs.optimizer_a_weight).sum::<f64>() / stages.len() as f64;
    let updates = a_weight * outline.trained_weights() as f64 * job.schedule().steps as f64;
    let on_cpus = estimate.loads.iter().filter(|load| !load.activation_budget.is_gpu());
    Ok(passes + updates + first_touch(on_cpus.map(|load| load.footprint.activations).sum()))
}
