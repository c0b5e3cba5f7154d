//! The one training loop. Every replica runs it, in step with the others.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use candle_core::DType;
use serde::{Deserialize, Serialize};

use super::events::{Event, Listener, StepReport};
use super::gradients::{Method, Share};
use super::loss_scale::LossScale;
use super::objective::{Evaluation, evaluate};
use super::optimizer::Optimizer;
use super::team::{GradientSums, Team};
use super::{Replica, checkpoint};
use crate::config::Strategy;
use crate::data::{Cursor, Order, deal, token_count};
use crate::error::{Error, Result};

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
    pub team: &'a dyn Team,
    pub sums: GradientSums<'a>,
    pub optimizer: Optimizer<'a>,
    pub progress: Progress,
    pub method: Method,
    pub listeners: Vec<&'a mut dyn Listener>,
}

impl Trainer<'_> {
    /// Trains to the last step, or until `stop` is set, when it saves first. Returns whether it finished.
    pub fn run(&mut self, stop: &AtomicBool) -> Result<bool> {
        let (Replica { job, model, adapter }, team) = (self.replica, self.team);
        let (settings, schedule) = (&job.recipe.train, job.schedule());
        let mut order = Order::new(&job.train.examples, settings);
        self.start()?;
        self.tell(Event::Started { done: self.progress.step, steps: schedule.steps })?;
        while self.progress.step < schedule.steps {
            let rows = order.take(&mut self.progress.cursor);
            let report = self.step(&rows)?;
            let step = report.step;
            self.tell(Event::Stepped(&report))?;
            if schedule.is_due(Strategy::Steps, Some(settings.logging_steps), step) {
                let losses = std::mem::take(&mut self.progress.unlogged);
                let loss = losses.iter().sum::<f64>() / losses.len() as f64;
                self.tell(Event::Logged(&StepReport { loss, ..report }))?;
            }
            if !job.eval.examples.is_empty()
                && schedule.is_due(settings.eval_strategy, settings.eval_steps, step)
            {
                let rows = (&job.eval.examples[..], settings.per_device_eval_batch_size);
                let evaluation = evaluate(job.objective(), model, Some(adapter), rows, team)?;
                self.progress.evaluation = Some(evaluation);
                self.tell(Event::Evaluated { step, evaluation: &evaluation })?;
            }
            let stopping = self.confer(stop.load(Ordering::Relaxed))? && step < schedule.steps;
            if team.leads()
                && (stopping || schedule.is_due(settings.save_strategy, Some(settings.save_steps), step))
            {
                let folder = checkpoint::save(self.replica, &mut self.optimizer, &self.progress)?;
                self.tell(Event::Saved(&folder))?;
            }
            if stopping {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn start(&mut self) -> Result<()> {
        let has_f16 = self.replica.model.placement.places.iter().any(|place| place.dtype() == DType::F16);
        let (scales_loss, progress) = (self.team.gather(&has_f16)?.contains(&true), &mut self.progress);
        progress.loss_scale = scales_loss.then(|| progress.loss_scale.unwrap_or_default());
        if progress.tokens_by_rank.is_empty() {
            progress.tokens_by_rank.push(progress.tokens);
        }
        progress.tokens_by_rank.resize(progress.tokens_by_rank.len().max(self.team.size()), 0);
        self.method.max_tokens = progress.max_tokens;
        self.rehearse()?;
        self.confer(false).map(drop)
    }

    /// Takes over the finest split of any replica, and returns whether any was asked to stop.
    fn confer(&mut self, stop: bool) -> Result<bool> {
        let all = self.team.gather(&(stop, self.method.max_tokens))?;
        self.method.max_tokens = all.iter().filter_map(|(_, max_tokens)| *max_tokens).min();
        self.progress.max_tokens = self.method.max_tokens;
        Ok(all.iter().any(|(stop, _)| *stop))
    }

    fn tell(&mut self, event: Event) -> Result<()> {
        self.listeners.iter_mut().try_for_each(|listener| listener.hear(event))
    }

    fn loss_scale(&self) -> f64 {
        self.progress.loss_scale.map_or(1.0, |scale| scale.factor)
    }

    /// The loss and the gradient norm of a step, of which this replica has `rows`. The loss is divided by
    /// the whole step's `weight`, so that how the step is split changes only rounding. After an overflow in
    /// f16 or a lack of memory, the same rows run again, so that none is skipped.
    fn gradients(&mut self, step: usize, rows: &[usize], weight: usize) -> Result<(f64, f64)> {
        let (replica, examples) = (self.replica, &self.replica.job.train.examples);
        loop {
            let (batches, gradient_scale) =
                (&replica.split(rows, self.method), self.loss_scale() / weight as f64);
            let scores = match replica
                .accumulate_gradients(&Share { step, examples, batches, gradient_scale }, self.method)
            {
                Err(error) if error.is_out_of_memory() => {
                    self.make_room(rows)?;
                    continue;
                }
                scores => scores?,
            };
            // This comes first: a replica that has failed is noticed here, where NCCL would wait for it.
            let loss = self.team.total(replica.read_loss(&scores)?)? / weight as f64;
            self.sums.sum()?;
            // One replica's norm serves all, whose devices may round it differently.
            let norms = self.team.gather(&self.optimizer.gradient_norm()?.to_bits())?;
            let grad_norm = f64::from_bits(norms[0]) / self.loss_scale();
            let overflowed = loss.is_finite() && !grad_norm.is_finite();
            if !overflowed || !self.progress.loss_scale.as_mut().is_some_and(LossScale::shrink) {
                return Ok((loss, grad_norm));
            }
            self.optimizer.clear_gradients()?;
        }
    }

    fn step(&mut self, rows: &[usize]) -> Result<StepReport> {
        let (began, step, job) = (Instant::now(), self.progress.step + 1, self.replica.job);
        let (examples, schedule) = (&job.train.examples, job.schedule());
        let (hands, weights) = (
            deal(examples, rows, self.team.size()),
            rows.iter().map(|row| job.objective().weight(&examples[*row])),
        );
        let (loss, grad_norm) = self.gradients(step, &hands[self.team.rank()], weights.sum())?;
        if !loss.is_finite() || !grad_norm.is_finite() {
            let rows: Vec<_> = rows.iter().take(8).map(|row| examples[*row].location.to_string()).collect();
            let cause = format!(
                "step {step} has the loss {loss} and the gradient norm {grad_norm}; its rows: {}",
                rows.join(", ")
            );
            let or_f32 =
                self.progress.loss_scale.map_or("", |_| ", or use bf16 or f32: some models overflow f16");
            let hint = format!("lower `train.learning_rate`{or_f32}; earlier checkpoints are intact");
            return Err(Error::failure(cause).with_hint(hint));
        }
        let learning_rate = schedule.learning_rate(step - 1);
        self.optimizer.update(step, learning_rate, grad_norm, self.loss_scale())?;

        let progress = &mut self.progress;
        (progress.step, progress.evaluation) = (step, None);
        progress.unlogged.push(loss);
        progress.loss_scale.iter_mut().for_each(LossScale::note_success);
        progress.tokens += token_count(examples, rows) as u64;
        progress
            .tokens_by_rank
            .iter_mut()
            .zip(&hands)
            .for_each(|(tokens, hand)| *tokens += token_count(examples, hand) as u64);
        progress.seconds += began.elapsed().as_secs_f64();
        let (epoch, tokens, seconds) =
            (step as f64 / schedule.steps_an_epoch as f64, progress.tokens, progress.seconds);
        Ok(StepReport { step, loss, grad_norm, learning_rate, epoch, tokens, seconds })
    }
}
