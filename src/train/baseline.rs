//! Measures the model at a run's start and at its end, on one sample of rows. Only the leader does.

use peft_kernels::random::Key;

use super::distributed::Rendezvous;
use super::job::Job;
use super::replica::Replica;
use super::task;
use crate::config::Strategy;
use crate::data::{Example, Examples};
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
const MOST_ROWS: usize = 512;

fn set_of(job: &Job, is_held_out: bool) -> &Examples {
    if is_held_out { &job.eval.examples } else { &job.train.examples }
}

/// `count` rows at random. Evenly spaced ones could all be of one class.
fn sample_of(examples: &Examples, count: usize) -> Examples {
    let ranks = Key::new(0).named("baseline").permutation(examples.len());
    examples.subset(|row| ranks[row] < count)
}

fn measure(replica: Replica, sample: &Examples) -> Result<Evaluation> {
    // A row at a time needs no more memory than a training step.
    let evaluation = task::evaluate(&replica.scorer(), sample, 1, &Rendezvous::new(1).member(0));
    // A step would borrow these buffers though they are too large for it, and so need more memory.
    replica.model.placement.settle();
    evaluation
}

pub(super) fn at_start(replica: Replica) -> Result<Baseline> {
    let job = replica.job;
    let settings = &job.recipe.train;
    let is_held_out = !job.eval.examples.is_empty() && settings.eval_strategy != Strategy::No;
    let examples = set_of(job, is_held_out);

    let trained_rows = job.schedule().steps.saturating_mul(settings.rows_a_step());
    let mut fewest = FEWEST_CLASSIFIER_ROWS;
    if job.train.classes.is_empty() {
        let tokens: usize = (0..examples.len()).map(|row| examples.tokens(row)).sum();
        fewest = (FEWEST_TOKENS * examples.len()).div_ceil(tokens).clamp(2, FEWEST_ROWS);
    }
    let rows = (trained_rows / TRAINED_ROWS_A_SAMPLED_ROW).clamp(fewest, MOST_ROWS).min(examples.len());
    let sample = sample_of(examples, rows);
    let labels = sample.iter().flat_map(|example| example.labels);
    let answer_tokens = labels.filter(|label| *label != Example::UNTRAINED).count() as f64 / rows as f64;
    Ok(Baseline { is_held_out, rows, answer_tokens, evaluation: measure(replica, &sample)? })
}

/// `evaluation` is that of the replica's adapter on the whole evaluation set, if it has had one.
pub(super) fn judge(
    replica: Replica,
    baseline: &Baseline,
    evaluation: Option<&Evaluation>,
) -> Result<Verdict> {
    let examples = set_of(replica.job, baseline.is_held_out);
    if let Some(evaluation) = evaluation
        && baseline.is_held_out
        && baseline.rows == examples.len()
    {
        return Ok(Verdict::of(baseline, evaluation));
    }
    Ok(Verdict::of(baseline, &measure(replica, &sample_of(examples, baseline.rows))?))
}
