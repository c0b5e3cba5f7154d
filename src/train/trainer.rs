//! The one training loop.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::events::{Event, Listener, StepReport};
use super::objective::{Evaluation, evaluate};
use super::optimizer::Optimizer;
use super::{Job, checkpoint};
use crate::config::Strategy;
use crate::data::{Batch, Cursor, Order, micro_batches};
use crate::error::{Error, Result};
use crate::model::{Model, Pass};
use crate::random::Key;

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
}

pub struct Trainer<'a> {
    pub job: &'a Job,
    pub model: &'a Model,
    pub optimizer: Optimizer<'a>,
    pub progress: Progress,
    pub listeners: Vec<&'a mut dyn Listener>,
}

impl Trainer<'_> {
    /// Trains to the last step, or until `stop` is set, when it saves first. Returns whether it finished.
    pub fn run(&mut self, stop: &AtomicBool) -> Result<bool> {
        let (job, settings, schedule) = (self.job, &self.job.recipe.train, self.job.schedule());
        let mut order = Order::new(&job.train.examples, settings);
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

    fn step(&mut self, rows: &[usize]) -> Result<StepReport> {
        let (began, step) = (Instant::now(), self.progress.step + 1);
        let (examples, schedule) = (&self.job.train.examples, self.job.schedule());
        let loss = self.job.accumulate_gradients(self.model, step, rows)?;
        let grad_norm = self.model.place.run(|| self.optimizer.gradient_norm())?;
        if !loss.is_finite() || !grad_norm.is_finite() {
            let rows: Vec<_> = rows.iter().take(8).map(|row| examples[*row].location.to_string()).collect();
            let cause = format!(
                "step {step} has the loss {loss} and the gradient norm {grad_norm}; its rows: {}",
                rows.join(", ")
            );
            return Err(Error::failure(cause)
                .with_hint("lower `train.learning_rate`; earlier checkpoints are intact"));
        }
        let learning_rate = schedule.learning_rate(step - 1);
        self.model.place.run(|| self.optimizer.update(step, learning_rate, grad_norm))?;

        let progress = &mut self.progress;
        progress.step = step;
        progress.unlogged.push(loss);
        progress.tokens += rows.iter().map(|row| examples[*row].tokens.len() as u64).sum::<u64>();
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

impl Job {
    /// Adds the gradient of a step's loss to the adapter's, and returns the loss. It is normalized over
    /// the whole step, so that how the step is split changes only rounding.
    pub(super) fn accumulate_gradients(&self, model: &Model, step: usize, rows: &[usize]) -> Result<f64> {
        let (settings, examples, objective) = (&self.recipe.train, &self.train.examples, self.objective());
        let scale = 1.0 / rows.iter().map(|row| objective.weight(&examples[*row])).sum::<usize>() as f64;
        let has_dropout = self.adapter.settings.dropout > 0.0 || model.architecture.attention_dropout > 0.0;
        let dropout = has_dropout.then(|| Key::new(settings.seed).named("dropout").with(step as u64));
        let mut loss = 0.0;
        for rows in micro_batches(examples, rows, settings.per_device_train_batch_size) {
            let batch = Batch::new(examples, rows, dropout);
            let pass = Pass::new(model, Some(&self.adapter), &batch.input)?;
            let (hidden, trace) = pass.trace(settings.gradient_checkpointing)?;
            let (sum, gradient) = objective.loss(model, &batch, &hidden, Some(scale as f32))?;
            trace.backward(gradient.ok_or_else(|| Error::failure("the objective gave no gradient"))?)?;
            model.place.trim();
            loss += sum * scale;
        }
        Ok(loss)
    }
}
