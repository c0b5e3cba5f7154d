//! Training from another Rust program.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use crate::config::Layers;
use crate::report;
use crate::run::report_inputs;
use crate::train::{self, Event, Existing, Job, Listener, Outcome};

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
    pub fn file(mut self, path: impl AsRef<Path>) -> Result<Self, Error> {
        self.layers.file(path.as_ref(), "adapters").map_err(Error).map(|()| self)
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

    /// Trains as `peft train` does, and returns the adapter's folder. Logs go to the `tracing` crate.
    pub fn run(self, on_step: impl FnMut(Step) + Send) -> Result<PathBuf, Error> {
        let existing = if self.resumes { Existing::Resume } else { Existing::Refuse };
        let run = || {
            let (job, start) = Job::prepare(self.layers.resolve()?, existing, None)?;
            if !job.is_finished {
                let models = job.load_models()?;
                let replicas = job.replicas(&models, start)?;
                let outcome = train::train(&replicas, None, &mut Steps(on_step), &AtomicBool::new(false))?;
                if let Outcome::Finished(_, best) = outcome {
                    report_inputs::keep_answers(&replicas[0], best.as_deref());
                    report::leave(&job.recipe.train.output_dir);
                }
            }
            Ok(job.recipe.train.output_dir.clone())
        };
        run().map_err(Error)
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
