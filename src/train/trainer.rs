//! The one training loop.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use candle_core::DType;
use serde::{Deserialize, Serialize};

use super::events::{Event, Listener, StepReport};
use super::gradients::Method;
use super::loss_scale::LossScale;
use super::objective::{Evaluation, evaluate};
use super::optimizer::Optimizer;
use super::{Job, checkpoint};
use crate::config::Strategy;
use crate::data::{Cursor, Order, token_count};
use crate::error::{Error, Result};
use crate::model::{Keep, Model};

/// With the adapter and the optimizer's state, all that a run carries from step to step.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    pub step: usize,
    pub cursor: Cursor,
    pub tokens: u64,
    pub seconds: f64,
    /// The losses of the steps since the last logged one.
    pub unlogged: Vec<f64>,
    pub evaluation: Option<Evaluation>,
    /// Where a lack of memory has split the micro-batches.
    #[serde(default)]
    pub max_tokens: Option<usize>,
    /// Only in f16.
    #[serde(default)]
    pub loss_scale: Option<LossScale>,
}

pub struct Trainer<'a> {
    pub job: &'a Job,
    pub model: &'a Model,
    pub optimizer: Optimizer<'a>,
    pub progress: Progress,
    pub keep: Keep,
    pub listeners: Vec<&'a mut dyn Listener>,
}

impl Trainer<'_> {
    /// Trains to the last step, or until `stop` is set, when it saves first. Returns whether it finished.
    pub fn run(&mut self, stop: &AtomicBool) -> Result<bool> {
        let (job, settings, schedule) = (self.job, &self.job.recipe.train, self.job.schedule());
        let mut order = Order::new(&job.train.examples, settings);
        let scales_loss = self.model.place.dtype() == DType::F16;
        self.progress.loss_scale = scales_loss.then(|| self.progress.loss_scale.unwrap_or_default());
        self.rehearse()?;
        self.tell(Event::Started { done: self.progress.step, steps: schedule.steps })?;
        while self.progress.step < schedule.steps {
            let rows = order.take(&mut self.progress.cursor);
            let report = self.step(&rows)?;
            let step = report.step;
            self.tell(Event::Stepped(&report))?;
            if schedule.is_due(Strategy::Steps, Some(settings.logging_steps), step) {
                let losses = std::mem::take(&mut self.progress.unlogged);
                self.tell(Event::Logged(&StepReport {
                    loss: losses.iter().sum::<f64>() / losses.len() as f64,
                    ..report
                }))?;
            }
            if !job.eval.examples.is_empty()
                && schedule.is_due(settings.eval_strategy, settings.eval_steps, step)
            {
                let (adapter, batch_size) = (Some(&job.adapter), settings.per_device_eval_batch_size);
                let evaluation =
                    evaluate(job.objective(), self.model, adapter, &job.eval.examples, batch_size)?;
                self.progress.evaluation = Some(evaluation);
                self.tell(Event::Evaluated { step, evaluation: &evaluation })?;
            }
            let stopping = stop.load(Ordering::Relaxed) && step < schedule.steps;
            if stopping || schedule.is_due(settings.save_strategy, Some(settings.save_steps), step) {
                let folder = checkpoint::save(job, self.model, &mut self.optimizer, &self.progress)?;
                self.tell(Event::Saved(&folder))?;
            }
            if stopping {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn tell(&mut self, event: Event) -> Result<()> {
        self.listeners.iter_mut().try_for_each(|listener| listener.hear(event))
    }

    pub(super) fn method(&self) -> Method {
        let loss_scale = self.progress.loss_scale.map_or(1.0, |scale| scale.factor);
        Method { keep: self.keep, max_tokens: self.progress.max_tokens, loss_scale }
    }

    /// A step's loss and gradient norm. After an overflow in f16 or a lack of memory, the same rows run
    /// again, so that none is skipped.
    fn gradients(&mut self, step: usize, rows: &[usize]) -> Result<(f64, f64)> {
        loop {
            let method = self.method();
            let loss = match self.job.accumulate_gradients(
                self.model,
                step,
                (&self.job.train.examples, rows),
                method,
            ) {
                Err(error) if error.is_out_of_memory() => {
                    self.make_room(rows)?;
                    continue;
                }
                loss => loss?,
            };
            let (grad_norm, loss) = (self.optimizer.gradient_norm()? / method.loss_scale, loss.read()?);
            let overflowed = loss.is_finite() && !grad_norm.is_finite();
            if !overflowed || !self.progress.loss_scale.as_mut().is_some_and(LossScale::shrink) {
                return Ok((loss, grad_norm));
            }
            self.optimizer.clear_gradients()?;
        }
    }

    fn step(&mut self, rows: &[usize]) -> Result<StepReport> {
        let (began, step) = (Instant::now(), self.progress.step + 1);
        let (examples, schedule) = (&self.job.train.examples, self.job.schedule());
        let (loss, grad_norm) = self.gradients(step, rows)?;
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
        self.optimizer.update(step, learning_rate, grad_norm, self.method().loss_scale)?;

        let progress = &mut self.progress;
        progress.step = step;
        progress.unlogged.push(loss);
        progress.loss_scale.iter_mut().for_each(LossScale::note_success);
        progress.tokens += token_count(examples, rows) as u64;
        progress.seconds += began.elapsed().as_secs_f64();
        let epoch = step as f64 / schedule.steps_an_epoch as f64;
        Ok(StepReport {
            step,
            loss,
            grad_norm,
            learning_rate,
            epoch,
            tokens: progress.tokens,
            seconds: progress.seconds,
        })
    }
}
