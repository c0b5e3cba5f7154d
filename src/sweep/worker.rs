//! Claims trials one after another, and trains each for a stage on a base that stays loaded.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::folder::Lock;
use super::halving::Due;
use super::record::{ERROR_FILE, Record};
use super::trial::Trial;
use super::{Displays, Sweep};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::report;
use crate::run::report_inputs;
use crate::train::trial::{Milestone, TrialDevice};
use crate::train::{self, Job, Outcome};

/// A worker that waits looks again after the first, and then ever less often.
const POLLS: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(1)];

pub struct Worker<'a> {
    sweep: &'a Sweep,
    trial_device: TrialDevice,
    displays: Displays<'a>,
    stop: &'a AtomicBool,
    /// One for each replica.
    models: Vec<Model>,
    /// The identity of those.
    base: Option<&'a str>,
}

enum TrialStage {
    Finished,
    Paused(Milestone),
    Stopped,
}

impl<'a> Worker<'a> {
    pub fn new(
        sweep: &'a Sweep,
        trial_device: TrialDevice,
        displays: Displays<'a>,
        stop: &'a AtomicBool,
    ) -> Self {
        Self { sweep, trial_device, displays, stop, models: Vec::new(), base: None }
    }

    pub fn run(mut self) -> Result<()> {
        // Whoever is to print the results sees the sweep out, and so takes over from a worker that dies.
        // An array's task gives its machine back as soon as it can; the last one prints.
        let launch = self.sweep.launch;
        let stays = launch.rank.map_or(!launch.is_of_array, |rank| rank == 0);
        let mut poll = POLLS[0];
        while !self.stop.load(Ordering::Relaxed) {
            let due = self.sweep.due(&self.sweep.records()?);
            if let Some((trial, _claim)) = self.claim(&due)? {
                self.advance(trial, due.rung)?;
                poll = POLLS[0];
            } else if due.trials.is_empty() || (due.rung.is_none() && !stays) {
                break;
            } else {
                if poll == POLLS[0] {
                    tracing::info!("waiting for trials that other workers have");
                }
                std::thread::sleep(poll);
                poll = POLLS[1].min(2 * poll);
            }
        }
        Ok(())
    }

    /// Trials on the base that is loaded come first.
    fn claim(&self, due: &Due) -> Result<Option<(&'a Trial, Lock)>> {
        let (sweep, mut order) = (self.sweep, due.trials.clone());
        order.sort_by_key(|index| self.base != Some(&sweep.trials[*index].base));
        for trial in order.into_iter().map(|index| &sweep.trials[index]) {
            let Some(claim) = sweep.folder.claim(&trial.name)? else { continue };
            // Its last holder may have done this very stage in the meantime.
            let Record { rungs, end, error } = Record::read(trial.folder())?;
            if end.is_none() && error.is_none() && due.rung.is_none_or(|rung| rungs.len() <= rung) {
                return Ok(Some((trial, claim)));
            }
        }
        Ok(None)
    }

    /// A trial's failure is only recorded. It is the sweep's when even that cannot be done.
    fn advance(&mut self, trial: &'a Trial, rung: Option<usize>) -> Result<()> {
        match self.train(trial, rung) {
            Ok(TrialStage::Finished) => drop(report::leave(trial.folder())),
            Ok(TrialStage::Paused(reached)) => Record::add_rung(trial.folder(), reached)?,
            Ok(TrialStage::Stopped) => {}
            Err(error) => {
                let record = trial.folder().join(ERROR_FILE);
                tracing::warn!(
                    "{} has failed: {error}\nhint: to have --resume try it again, delete {}",
                    trial.name,
                    record.display()
                );
                Record::add_error(trial.folder(), &error)?;
            }
        }
        Ok(())
    }

    fn train(&mut self, trial: &'a Trial, rung: Option<usize>) -> Result<TrialStage> {
        let (mut job, mut adapter) = Job::assemble(trial.recipe.clone(), &self.sweep.corpora)?;
        if self.base != Some(&trial.base) {
            // First, since the next base may need its memory.
            self.models.drain(..).for_each(unload);
            self.base = None;
        }
        self.models.iter().for_each(|model| model.placement.settle());
        job.placements = match self.base {
            Some(_) => self.models.iter().map(|model| model.placement.clone()).collect(),
            None => job.place_at(self.trial_device, &adapter)?,
        };
        let warmup = trial.recipe.train.warmup_steps.of(trial.steps);
        let pause_at = rung.map(|rung| self.sweep.halving.step_of(rung, trial.steps, warmup));
        job.begin_stage(&mut adapter, pause_at)?;

        let devices = job.placements.iter().flat_map(|placement| &placement.devices);
        let devices = devices.map(|device| device.name()).collect::<Vec<_>>().join(", ");
        if self.base.is_none() {
            tracing::info!("loading {} on {devices}", trial.recipe.model.name_or_path);
            (self.models, self.base) = (job.load_models()?, Some(trial.base.as_str()));
        }
        let last = pause_at.map_or(trial.steps, |step| step.min(trial.steps));
        tracing::info!("{}: training to step {last} of {} on {devices}", trial.name, trial.steps);
        let (replicas, mut display) = (job.replicas(&self.models, adapter)?, (self.displays)(&trial.name));
        if let Outcome::Finished(_, best) = train::train(&replicas, None, &mut *display, self.stop)? {
            report_inputs::keep_answers(&replicas[0], best.as_deref());
            return Ok(TrialStage::Finished);
        }
        match job.milestone()? {
            Some(reached) => Ok(TrialStage::Paused(reached)),
            None if self.stop.load(Ordering::Relaxed) => Ok(TrialStage::Stopped),
            None => {
                Err(Error::failure(format!("the checkpoint of step {last} is lost, or has no evaluation")))
            }
        }
    }
}

/// Frees the buffers too, which its weights go back to.
fn unload(model: Model) {
    let placement = model.placement.clone();
    drop(model);
    placement.settle();
}
