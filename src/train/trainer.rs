//! The one training loop. Every replica runs it, in step with the others.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use candle_core::DType;
use serde::{Deserialize, Serialize};

use super::Replica;
use super::distributed::{GradientSums, ProcessGroup};
use super::events::{Event, Listener, StepReport};
use super::gradients::{Share, StepPlan, read_all};
use super::optimizer::Optimizer;
use super::task::{Evaluation, Metrics};
use crate::config::Strategy;
use crate::data::{Cursor, Order, shard_rows};
use crate::error::{Error, Result};
use crate::run::best::Best;
use crate::run::checkpoint;
use crate::run::loss_scale::LossScale;

/// How many rows of a step that has diverged are named.
const NAMED_ROWS: usize = 64;

/// With the adapter and the optimizer's state, all that a run carries from step to step.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    pub step: usize,
    /// It counts the rows of all replicas.
    pub cursor: Cursor,
    pub tokens: u64,
    #[serde(default)]
    pub tokens_by_rank: Vec<u64>,
    pub seconds: f64,
    /// The losses of the steps since the last logged one.
    pub unlogged: Vec<f64>,
    /// The sums of the task's other metrics over those steps.
    #[serde(default)]
    pub unlogged_metrics: BTreeMap<String, f64>,
    /// Only where the recipe stops early, or ends with the best adapter.
    #[serde(default)]
    pub best: Option<Best>,
    /// Of the weights as they are now.
    pub evaluation: Option<Evaluation>,
    /// Where a lack of memory has split the micro-batches.
    #[serde(default)]
    pub max_tokens: Option<usize>,
    /// Only in f16.
    #[serde(default)]
    pub loss_scale: Option<LossScale>,
}

pub struct Trainer<'a> {
    pub replica: &'a Replica<'a>,
    pub group: &'a dyn ProcessGroup,
    pub sums: GradientSums<'a>,
    pub optimizer: Optimizer<'a>,
    pub progress: Progress,
    pub plan: StepPlan,
    pub listeners: Vec<&'a mut dyn Listener>,
}

impl Trainer<'_> {
    /// Trains to the last step, or until `stop` is set or the job pauses, when it saves first. Returns
    /// whether it finished.
    pub fn run(&mut self, stop: &AtomicBool, clock: &dyn Fn() -> Instant) -> Result<bool> {
        let (job, schedule) = (self.replica.job, self.replica.job.schedule());
        let (settings, mut order) = (&job.recipe.train, Order::new(&job.train, &job.recipe.train));
        let is_exhausted =
            |progress: &Progress| progress.best.as_ref().is_some_and(|best| best.is_exhausted(settings));
        self.start()?;
        self.emit(Event::Started { done: self.progress.step, steps: schedule.steps })?;
        // A resumed run whose evaluation has changed may owe one.
        if self.progress.step > 0 && self.progress.evaluation.is_none() {
            self.evaluate_if_due()?;
        }
        let pauses = |progress: &Progress| job.pause_at == Some(progress.step) && !is_exhausted(progress);
        let (mut saved_at, mut has_surplus, mut stopping) = (clock(), true, pauses(&self.progress));
        while !stopping && self.progress.step < schedule.steps && !is_exhausted(&self.progress) {
            let rows = order.take(&mut self.progress.cursor);
            let report = self.step(&rows)?;
            let step = report.step;
            // Only now are the saved weights known to give a finite loss.
            if std::mem::take(&mut has_surplus) {
                self.prune()?;
            }
            self.emit(Event::Stepped(&report))?;
            if schedule.is_due(Strategy::Steps, Some(settings.logging_steps), step) {
                self.log(report)?;
            }
            self.evaluate_if_due()?;
            let ends_early = is_exhausted(&self.progress) && step < schedule.steps;
            stopping = self.sync_stop(stop.load(Ordering::Relaxed))? && step < schedule.steps && !ends_early;
            stopping |= pauses(&self.progress);
            // Unlike those that are due, this one counts for neither the best adapter nor the patience.
            if pauses(&self.progress) && self.progress.evaluation.is_none() {
                self.evaluate()?;
            }
            let is_best = settings.load_best_model_at_end
                && self.progress.best.as_ref().is_some_and(|best| best.step == step);
            let is_due =
                schedule.is_save_due(if ends_early { schedule.steps } else { step }, clock() - saved_at);
            let saves = stopping || is_best || is_due;
            if self.group.is_leader() && (saves || ends_early || step == schedule.steps) {
                self.check_weights(&rows)?;
            }
            if self.group.is_leader() && saves {
                let folder = checkpoint::save(self.replica, &mut self.optimizer, &self.progress)?;
                self.emit(Event::Saved(&folder))?;
                (saved_at, has_surplus) = (clock(), true);
            }
            ends_early.then(|| self.emit(Event::StoppedEarly)).transpose()?;
        }
        self.prune()?;
        Ok(!stopping)
    }

    fn prune(&self) -> Result<()> {
        if self.group.is_leader() {
            checkpoint::prune(&self.replica.job.recipe.train, &self.progress)
        } else {
            Ok(())
        }
    }

    /// An update can overflow though its loss was finite. Such weights are never written.
    fn check_weights(&self, rows: &[usize]) -> Result<()> {
        for (name, parameter) in self.replica.adapter.parameters() {
            if !parameter.value.to_vec()?.iter().all(|weight| weight.is_finite()) {
                let step = self.progress.step;
                return Err(self.divergence(format!("after step {step}, `{name}` is not finite"), rows));
            }
        }
        Ok(())
    }

    fn divergence(&self, cause: String, rows: &[usize]) -> Error {
        let examples = &self.replica.job.train.examples;
        let mut named: Vec<_> =
            rows.iter().take(NAMED_ROWS).map(|row| examples.get(*row).location.to_string()).collect();
        named.extend((rows.len() > NAMED_ROWS).then(|| format!("and {} more", rows.len() - NAMED_ROWS)));
        let or_f32 =
            self.progress.loss_scale.map_or("", |_| ", or use bf16 or f32: some models overflow f16");
        Error::failure(format!("{cause}; the step's rows: {}", named.join(", ")))
            .with_hint(format!("lower `train.learning_rate`{or_f32}; earlier checkpoints are intact"))
    }

    /// Reports the means since the last time.
    fn log(&mut self, report: StepReport) -> Result<()> {
        let (losses, sums) = (
            std::mem::take(&mut self.progress.unlogged),
            std::mem::take(&mut self.progress.unlogged_metrics),
        );
        let (steps, names) = (losses.len() as f64, report.metrics.keys());
        let metrics =
            names.filter_map(|name| Some((name.clone(), (sums.get(name)? / steps).into()))).collect();
        self.emit(Event::Logged(&StepReport { loss: losses.iter().sum::<f64>() / steps, metrics, ..report }))
    }

    fn evaluate_if_due(&mut self) -> Result<()> {
        let (job, step) = (self.replica.job, self.progress.step);
        let settings = &job.recipe.train;
        if job.eval.examples.is_empty()
            || !job.schedule().is_due(settings.eval_strategy, settings.eval_steps, step)
        {
            return Ok(());
        }
        let evaluation = self.evaluate()?;
        if settings.load_best_model_at_end || settings.early_stopping_patience.is_some() {
            self.progress.best = Some(Best::after(self.progress.best.take(), step, &evaluation, settings));
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<Evaluation> {
        let (job, step) = (self.replica.job, self.progress.step);
        let batch_size = job.recipe.train.per_device_eval_batch_size;
        let evaluation = self.replica.scorer().evaluate(&job.eval.examples, batch_size, self.group)?;
        self.emit(Event::Evaluated { step, evaluation: &evaluation })?;
        Ok(self.progress.evaluation.insert(evaluation).clone())
    }

    fn start(&mut self) -> Result<()> {
        let has_f16 = self.replica.model.placement.devices.iter().any(|device| device.dtype() == DType::F16);
        let (scales_loss, progress) = (self.group.gather(&has_f16)?.contains(&true), &mut self.progress);
        progress.loss_scale = scales_loss.then(|| progress.loss_scale.unwrap_or_default());
        if progress.tokens_by_rank.is_empty() {
            progress.tokens_by_rank.push(progress.tokens);
        }
        progress.tokens_by_rank.resize(progress.tokens_by_rank.len().max(self.group.size()), 0);
        self.plan.max_tokens = progress.max_tokens;
        self.dry_run_largest_batch()?;
        self.sync_stop(false).map(drop)
    }

    /// Takes over the finest split of any replica, and returns whether any was asked to stop.
    fn sync_stop(&mut self, stop: bool) -> Result<bool> {
        let all = self.group.gather(&(stop, self.plan.max_tokens))?;
        self.plan.max_tokens = all.iter().filter_map(|(_, max_tokens)| *max_tokens).min();
        self.progress.max_tokens = self.plan.max_tokens;
        Ok(all.iter().any(|(stop, _)| *stop))
    }

    fn emit(&mut self, event: Event) -> Result<()> {
        self.listeners.iter_mut().try_for_each(|listener| listener.on_event(event))
    }

    fn loss_scale(&self) -> f64 {
        self.progress.loss_scale.map_or(1.0, |scale| scale.factor)
    }

    /// The loss, the gradient norm and the metrics of a step with `all` rows, of which this replica has
    /// `rows`. The loss is normalized over all, so that how the step is split changes only rounding. After
    /// an overflow in f16 or a lack of memory, the same rows run again, so that none is skipped.
    fn gradients(&mut self, step: usize, all: &[usize], rows: &[usize]) -> Result<(f64, f64, Metrics)> {
        let (replica, examples) = (self.replica, &self.replica.job.train.examples);
        loop {
            let (batches, scales) =
                (&replica.job.split(rows, self.plan), replica.scales(all, self.loss_scale()));
            let scores =
                match replica.accumulate_gradients(&Share { step, examples, batches, scales }, self.plan) {
                    Err(error) if error.is_out_of_memory() => {
                        self.make_room(rows)?;
                        continue;
                    }
                    scores => scores?,
                };
            // This comes first: a replica that has failed is noticed here, where NCCL would wait for it.
            let totals = self.group.total(&read_all(scores)?)?;
            self.sums.sum()?;
            let loss = replica.job.objective.loss(&totals) + replica.penalize(self.loss_scale())?;
            // One replica's norm serves all, whose devices may round it differently.
            let norms = self.group.gather(&self.optimizer.gradient_norm()?.to_bits())?;
            let grad_norm = f64::from_bits(norms[0]) / self.loss_scale();
            let overflowed = loss.is_finite() && !grad_norm.is_finite();
            if !overflowed || !self.progress.loss_scale.as_mut().is_some_and(LossScale::shrink) {
                return Ok((loss, grad_norm, replica.job.objective.metrics(&totals, false)));
            }
            self.optimizer.clear_gradients()?;
        }
    }

    fn step(&mut self, rows: &[usize]) -> Result<StepReport> {
        let (began, step, job) = (Instant::now(), self.progress.step + 1, self.replica.job);
        let (examples, schedule) = (&job.train.examples, job.schedule());
        let hands = shard_rows(examples, rows, self.group.size());
        let (loss, grad_norm, metrics) = self.gradients(step, rows, &hands[self.group.rank()])?;
        if !loss.is_finite() || !grad_norm.is_finite() {
            let cause = format!("step {step} has the loss {loss} and the gradient norm {grad_norm}");
            return Err(self.divergence(cause, rows));
        }
        let learning_rate = schedule.learning_rate(step - 1);
        self.optimizer.update(step, learning_rate, grad_norm, self.loss_scale())?;

        let progress = &mut self.progress;
        (progress.step, progress.evaluation) = (step, None);
        progress.unlogged.push(loss);
        for (name, value) in &metrics {
            *progress.unlogged_metrics.entry(name.clone()).or_default() += value.as_f64().unwrap_or(0.0);
        }
        progress.loss_scale.iter_mut().for_each(LossScale::note_success);
        progress.tokens += examples.token_count(rows) as u64;
        progress
            .tokens_by_rank
            .iter_mut()
            .zip(&hands)
            .for_each(|(tokens, hand)| *tokens += examples.token_count(hand) as u64);
        progress.seconds += began.elapsed().as_secs_f64();
        let (epoch, tokens, seconds) =
            (step as f64 / schedule.steps_an_epoch as f64, progress.tokens, progress.seconds);
        Ok(StepReport { step, loss, grad_norm, learning_rate, epoch, tokens, seconds, metrics })
    }
}
