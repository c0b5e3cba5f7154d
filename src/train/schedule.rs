//! The length of a run and its learning rates, as transformers computes them.

use std::f64::consts::PI;
use std::time::Duration;

use crate::config::{Scheduler, Steps, Strategy, Train};

/// The most work that a run with no `save_steps` can lose.
const SAVE_INTERVAL: Duration = Duration::from_secs(15 * 60);

pub struct Schedule<'a> {
    settings: &'a Train,
    pub steps: usize,
    pub steps_an_epoch: usize,
}

impl<'a> Schedule<'a> {
    pub fn new(settings: &'a Train, rows: usize) -> Self {
        let steps_an_epoch = rows.div_ceil(settings.units_a_step()) * settings.num_iterations;
        let by_epochs = (settings.num_train_epochs * steps_an_epoch as f64).ceil() as usize;
        Self { settings, steps: usize::try_from(settings.max_steps).unwrap_or(by_epochs), steps_an_epoch }
    }

    /// The rate of the update that follows `done` steps. With a warm-up, the first is 0.
    pub fn learning_rate(&self, done: usize) -> f64 {
        let warmup = self.settings.warmup_steps.of(self.steps);
        let progress = done.saturating_sub(warmup) as f64 / self.steps.saturating_sub(warmup).max(1) as f64;
        let factor = match self.settings.lr_scheduler_type {
            Scheduler::Constant => 1.0,
            _ if done < warmup => done as f64 / warmup as f64,
            Scheduler::ConstantWithWarmup => 1.0,
            Scheduler::Linear => 1.0 - progress,
            Scheduler::Cosine => (1.0 + (PI * progress).cos()) / 2.0,
        };
        self.settings.learning_rate * factor
    }

    /// Whether something that is done by `strategy` is due after `step`. It always is after the last.
    pub fn is_due(&self, strategy: Strategy, every: Option<Steps>, step: usize) -> bool {
        let interval = match strategy {
            Strategy::No => return false,
            Strategy::Steps => every.map_or(self.steps, |every| every.of(self.steps)),
            Strategy::Epoch => self.steps_an_epoch,
        };
        step == self.steps || step.is_multiple_of(interval)
    }

    /// Whether a checkpoint is due after `step`, when the last one, or else the start, was `unsaved` ago.
    pub fn is_save_due(&self, step: usize, unsaved: Duration) -> bool {
        let Train { save_strategy, save_steps, .. } = *self.settings;
        let goes_by_clock = match save_strategy {
            Strategy::No => false,
            Strategy::Steps => save_steps.is_none(),
            Strategy::Epoch => true,
        };
        self.is_due(save_strategy, save_steps, step) || (goes_by_clock && unsaved >= SAVE_INTERVAL)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Expected, assert_close};

    #[test]
    fn rates_match_transformers() {
        let expected = Expected::json("schedules");
        for name in ["linear", "cosine", "constant", "constant_with_warmup"] {
            for warmup in [3.0, 0.25] {
                let settings = Train {
                    lr_scheduler_type: serde_json::from_value(name.into()).unwrap(),
                    learning_rate: 1.0,
                    warmup_steps: warmup.try_into().unwrap(),
                    max_steps: 10,
                    ..Train::default()
                };
                let got: Vec<f32> =
                    (0..10).map(|done| Schedule::new(&settings, 1).learning_rate(done) as f32).collect();
                assert_close(
                    &got,
                    &serde_json::from_value::<Vec<f32>>(expected[name].clone()).unwrap(),
                    1e-7,
                );
            }
        }
    }

    #[test]
    fn a_short_last_step_counts_and_part_of_an_epoch_rounds_up() {
        let settings = Train { gradient_accumulation_steps: 2, num_train_epochs: 1.5, ..Train::default() };
        let schedule = Schedule::new(&settings, 17);
        assert_eq!((schedule.steps_an_epoch, schedule.steps), (3, 5));
        let due: Vec<_> = (1..=5).filter(|step| schedule.is_due(Strategy::Epoch, None, *step)).collect();
        assert_eq!(due, [3, 5]);
    }
}
