//! Training from another Rust program.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use crate::config::Layers;
use crate::finish::finish;
use crate::run::{Existing, recipe, verdict};
use crate::train::{self, Claim, Event, Listener, Outcome, RunningJob};

/// A cause, with its place and a remedy where there are any.
pub struct Error(crate::error::Error);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The message, since this is what a `main` that returns it prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

/// An optimizer step that has been made.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Step {
    /// It counts from 1.
    pub number: usize,
    /// The training loss of its rows.
    pub loss: f64,
}

/// The settings of a run, with the keys of a recipe. Later ones win.
#[derive(Default)]
pub struct Training {
    layers: Layers,
    resumes: bool,
}

impl Training {
    /// Adds the settings of a recipe's file.
    pub fn file(self, path: impl AsRef<Path>) -> Result<Self, Error> {
        let file = recipe::read_given(path.as_ref()).map_err(Error)?;
        Ok(Self { layers: self.layers.then(file), ..self })
    }

    /// Adds one setting, as `--set KEY=VALUE` does. It is checked when the run starts.
    #[must_use]
    pub fn set(mut self, key: &str, value: impl fmt::Display) -> Self {
        self.layers.push_text(key.to_owned(), "`set`".to_owned(), &value.to_string());
        self
    }

    /// Carries on from the newest checkpoint, as `--resume` does.
    #[must_use]
    pub fn resume(self) -> Self {
        Self { resumes: true, ..self }
    }

    /// Trains as `peft train` does, and returns the adapter's folder. A run that has clearly made the model worse
    /// is an error. Logs go to the `tracing` crate.
    pub fn run(self, on_step: impl FnMut(Step) + Send) -> Result<PathBuf, Error> {
        self.train(&mut Steps(on_step)).map_err(Error)
    }

    fn train(self, listener: &mut (dyn Listener + Send)) -> crate::error::Result<PathBuf> {
        let existing = if self.resumes { Existing::Resume } else { Existing::Refuse };
        let claimed = match train::prepare(self.layers.resolve()?, existing, None)? {
            Claim::Ready(claimed) => *claimed,
            Claim::AlreadyFinished(folder) => return verdict::announce_stored(&folder).map(|()| folder),
        };
        let models = claimed.load_models()?;
        let running = RunningJob::new(claimed, &models)?;
        if let Outcome::Finished(finished) = running.train(None, listener, &AtomicBool::new(false))? {
            finish(&finished, |_| {});
            finished.comparison?;
        }
        let folder = running.job.recipe.train.output_dir.clone();
        verdict::announce_stored(&folder)?;
        Ok(folder)
    }
}

struct Steps<F>(F);

impl<F: FnMut(Step)> Listener for Steps<F> {
    fn on_event(&mut self, event: Event) -> crate::error::Result<()> {
        if let Event::Stepped(report) = event {
            self.0(Step { number: report.step, loss: report.loss });
        }
        Ok(())
    }
}
