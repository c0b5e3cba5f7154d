//! Claims trials one after another, and trains each for a stage on a base that stays loaded.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::folder::Lock;
use super::halving::Due;
use super::record::{ERROR_FILE, Record};
use super::state::Sweep;
use super::trial::{self, Trial, TrialDevice};
use crate::error::{Error, Result};
use crate::finish::finish;
use crate::model::{Model, StoredTensors};
use crate::run::milestone::Milestone;
use crate::threads;
use crate::train::{CheckedJob, ClaimedJob, InitializedJob, Listener, Outcome, PlacedJob, RunningJob};

/// A worker that waits looks again after this long, and then ever less often.
const FIRST_POLL: Duration = Duration::from_millis(20);
const LONGEST_POLL: Duration = Duration::from_secs(1);

/// Makes the listener for a stage of the trial of some name.
type Displays<'a> = &'a (dyn Fn(&str) -> Box<dyn Listener + Send> + Sync);

/// Runs a worker on each of the sweep's devices, until there is nothing left for this process to do or `stop` is set.
pub fn work(sweep: &Sweep, displays: Displays, stop: &AtomicBool) -> Result<()> {
    threads::together(sweep.trial_devices.len(), |index| {
        Worker { sweep, device: sweep.trial_devices[index], displays, stop, loaded: None }.run()
    })?;
    Ok(())
}

struct Worker<'a> {
    sweep: &'a Sweep,
    device: TrialDevice,
    displays: Displays<'a>,
    stop: &'a AtomicBool,
    loaded: Option<LoadedBase<'a>>,
}

struct LoadedBase<'a> {
    /// See [`Trial::base_identity`].
    identity: &'a str,
    /// Each replica has one.
    models: Vec<Model>,
    files: StoredTensors,
}

impl LoadedBase<'_> {
    /// Also frees the devices' spare buffers, which the weights go back to.
    fn unload(self) {
        for model in self.models {
            let placement = model.placement.clone();
            drop(model);
            placement.settle();
        }
    }
}

/// How a stretch of a trial's training has ended.
enum TrialStage {
    Finished,
    Paused(Milestone),
    Stopped,
}

impl<'a> Worker<'a> {
    fn run(mut self) -> Result<()> {
        // Whoever is to print the results sees the sweep out, and so takes over from a worker that dies.
        // An array's task gives its machine back as soon as it can; the last one prints.
        let launch = self.sweep.launch;
        let stays = launch.rank.map_or(!launch.is_of_array, |rank| rank == 0);
        let mut poll = FIRST_POLL;
        while !self.stop.load(Ordering::Relaxed) {
            let due = self.sweep.due(&self.sweep.records()?);
            if let Some((trial, _claim)) = self.claim(&due)? {
                self.advance(trial, due.rung)?;
                poll = FIRST_POLL;
            } else if due.trials.is_empty() || (due.rung.is_none() && !stays) {
                break;
            } else {
                if poll == FIRST_POLL {
                    tracing::info!("waiting for trials that other workers have");
                }
                std::thread::sleep(poll);
                poll = LONGEST_POLL.min(2 * poll);
            }
        }
        Ok(())
    }

    fn has_base_of(&self, trial: &Trial) -> bool {
        self.loaded.as_ref().is_some_and(|loaded| loaded.identity == trial.base_identity)
    }

    /// Trials on the base that is loaded come first.
    fn claim(&self, due: &Due) -> Result<Option<(&'a Trial, Lock)>> {
        let sweep = self.sweep;
        let mut order = due.trials.clone();
        order.sort_by_key(|index| !self.has_base_of(&sweep.trials[*index]));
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
            Ok(TrialStage::Paused(reached)) => Record::add_rung(trial.folder(), reached)?,
            Ok(TrialStage::Finished | TrialStage::Stopped) => {}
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

    /// Places a trial on the devices of the loaded base if it has that one, and otherwise on new ones.
    fn place(&mut self, trial: &Trial) -> Result<PlacedJob> {
        let mut checked = CheckedJob::of_pinned(trial.recipe.clone(), &self.sweep.corpora)?;
        // The old base goes first, since the new one may need its memory.
        if let Some(other) = self.loaded.take_if(|loaded| loaded.identity != trial.base_identity) {
            other.unload();
        }
        let placements = match &self.loaded {
            Some(loaded) => {
                checked.job.base.share_files(loaded.files.clone());
                loaded.models.iter().map(|model| model.placement.clone()).collect()
            }
            None => self.device.placements(&checked)?,
        };
        for placement in &placements {
            placement.settle();
        }
        Ok(PlacedJob::on(checked, placements))
    }

    fn train(&mut self, trial: &'a Trial, rung: Option<usize>) -> Result<TrialStage> {
        let warmup = trial.recipe.train.warmup_steps.of(trial.steps);
        let pause_at = rung.map(|rung| self.sweep.halving.step_of(rung, trial.steps, warmup));
        let claimed = ClaimedJob::for_trial(InitializedJob::new(self.place(trial)?)?, pause_at)?;

        let devices = trial::device_names(&claimed.placements).join(", ");
        let loaded = match &mut self.loaded {
            Some(loaded) => loaded,
            empty => {
                tracing::info!("loading {} on {devices}", trial.recipe.model.name_or_path);
                let models = claimed.load_models()?;
                let files = claimed.job.base.weights()?.files;
                empty.insert(LoadedBase { identity: &trial.base_identity, models, files })
            }
        };
        let last = pause_at.map_or(trial.steps, |step| step.min(trial.steps));
        tracing::info!("{}: training to step {last} of {} on {devices}", trial.name, trial.steps);
        // A base that an earlier trial loaded has not been checked against this one's `lora.init_from`.
        Model::check_base(&claimed.job.base)?;
        let running = RunningJob::new(claimed, &loaded.models)?;
        let mut display = (self.displays)(&trial.name);
        if let Outcome::Finished(finished) = running.train(None, &mut *display, self.stop)? {
            finish(&finished, |_| {});
            // The trial's own scores are whole, and only they rank it.
            if let Err(error) = &finished.comparison {
                tracing::warn!("{}: {error}", trial.name);
            }
            return Ok(TrialStage::Finished);
        }
        match Milestone::at_pause(trial.folder(), last)? {
            Some(reached) => Ok(TrialStage::Paused(reached)),
            None if self.stop.load(Ordering::Relaxed) => Ok(TrialStage::Stopped),
            None => {
                Err(Error::failure(format!("the checkpoint of step {last} is lost, or has no evaluation")))
            }
        }
    }
}
