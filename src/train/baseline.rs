//! Measures the model at a run's start and at its end, on one sample of rows. Only the leader does.

use std::sync::atomic::AtomicBool;

use peft_kernels::random::Key;

use super::distributed::Rendezvous;
use super::job::Job;
use super::replica::Replica;
use crate::config::{Strategy, Task};
use crate::data::{Dataset, Example};
use crate::error::Result;
use crate::run::metrics::Evaluation;
use crate::run::verdict::{Baseline, Verdict};

/// The sample has a row for so many that the run trains, so that measuring twice costs a few percent of its time.
const TRAINED_ROWS_A_SAMPLED_ROW: usize = 16;
/// The shortest run takes this many rows, or fewer if they have this many tokens, so that its first step comes soon.
const FEWEST_ROWS: usize = 8;
const FEWEST_TOKENS: usize = 512;
/// A classifier's row has one answer, where a text has many tokens.
const FEWEST_CLASSIFIER_ROWS: usize = 128;
/// A sampled answer's reward is noisy.
const FEWEST_PROMPTS: usize = 64;
const MOST_ROWS: usize = 512;

fn set_of(job: &Job, is_held_out: bool) -> &Dataset {
    if is_held_out { &job.eval } else { &job.train }
}

/// `count` rows at random, in their order. Evenly spaced ones could all be of one class.
fn sample_of(data: &Dataset, count: usize) -> Vec<usize> {
    let ranks = Key::new(0).named("baseline").permutation(data.examples.len());
    (0..ranks.len()).filter(|row| ranks[*row] < count).collect()
}

/// Only where answers are sampled does `stop` cut it short.
fn measure(
    replica: Replica,
    data: &Dataset,
    rows: &[usize],
    stop: &AtomicBool,
) -> Result<Option<Evaluation>> {
    // A row at a time needs no more memory than a training step.
    let evaluation = replica.policy(data, &Rendezvous::new(1).member(0)).evaluate(rows, 1, stop);
    // A step would borrow these buffers though they are too large for it, and so need more memory.
    replica.model.placement.settle();
    evaluation
}

pub(super) fn at_start(replica: Replica, stop: &AtomicBool) -> Result<Option<Baseline>> {
    let job = replica.job;
    let settings = &job.recipe.train;
    let is_held_out = !job.eval.examples.is_empty() && settings.eval_strategy != Strategy::No;
    let data = set_of(job, is_held_out);
    let examples = &data.examples;
    let trained_rows = job.schedule().steps.saturating_mul(settings.rows_a_step());
    let fewest = match settings.task {
        Task::Grpo => FEWEST_PROMPTS,
        task if task.writes_text() => {
            let tokens: usize = (0..examples.len()).map(|row| examples.tokens(row)).sum();
            (FEWEST_TOKENS * examples.len()).div_ceil(tokens).clamp(2, FEWEST_ROWS)
        }
        _ => FEWEST_CLASSIFIER_ROWS,
    };
    let rows = (trained_rows / TRAINED_ROWS_A_SAMPLED_ROW).clamp(fewest, MOST_ROWS).min(examples.len());
    let sample = sample_of(data, rows);
    let labels = sample.iter().flat_map(|row| examples.get(*row).labels);
    let answer_tokens = labels.filter(|label| *label != Example::UNTRAINED).count() as f64 / rows as f64;
    let evaluation = measure(replica, data, &sample, stop)?;
    Ok(evaluation.map(|evaluation| Baseline { is_held_out, rows, answer_tokens, evaluation }))
}

/// `evaluation` is that of the replica's adapter on the whole evaluation set, if it has had one.
pub(super) fn judge(
    replica: Replica,
    baseline: &Baseline,
    evaluation: Option<&Evaluation>,
    stop: &AtomicBool,
) -> Result<Option<Verdict>> {
    let data = set_of(replica.job, baseline.is_held_out);
    if let Some(evaluation) = evaluation
        && baseline.is_held_out
        && baseline.rows == data.examples.len()
    {
        return Ok(Some(Verdict::of(baseline, evaluation)));
    }
    let end = measure(replica, data, &sample_of(data, baseline.rows), stop)?;
    Ok(end.map(|end| Verdict::of(baseline, &end)))
}
