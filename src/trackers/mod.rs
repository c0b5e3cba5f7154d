//! `train.report_to`. Each tracker has a thread that follows `metrics.jsonl`, so the loop never waits for one,
//! and one that has missed steps catches up.

mod follower;
mod mlflow;
mod rows;
mod run;
mod tensorboard;
mod wandb;

use std::sync::Arc;
use std::time::{Duration, Instant};

use self::follower::Follower;
use self::rows::Row;
use self::run::Run;
use crate::config::{Recipe, Tracker};
use crate::env::variable;

/// Says how many seconds the end of a run waits for the trackers.
const WAIT_VARIABLE: &str = "PEFT_TRACKER_WAIT";
const USUAL_WAIT: Duration = Duration::from_secs(20);

#[derive(Debug, Clone, Copy)]
pub enum Ending {
    Finished,
    /// By a signal, or by a sweep. It may go on later.
    Stopped,
    Failed,
}

impl Ending {
    fn word(self) -> &'static str {
        match self {
            Self::Finished => "finished",
            Self::Stopped => "stopped",
            Self::Failed => "failed",
        }
    }
}

/// Why a tracker has not taken what it was given. The text holds no secret.
#[derive(Debug)]
enum Fault {
    /// It is not set up on this machine.
    Absent(String),
    /// Another attempt may succeed.
    Passing(String),
    Lasting(String),
}

/// An open run of a tracker. After a fault it is dropped, and the next one is given all rows again.
trait Session: Send {
    /// Passes over what the tracker holds already.
    fn write(&mut self, rows: &[Row]) -> Result<(), Fault>;

    fn close(&mut self, ending: Ending) -> Result<(), Fault>;
}

/// A run's trackers. Dropped without [`Self::end`], they mark it as failed.
#[derive(Default)]
pub struct Trackers {
    followers: Vec<Follower>,
    wait: Duration,
}

impl Trackers {
    /// The run's folder must have been taken back to step `done`.
    pub fn start(recipe: &Recipe, done: usize) -> Self {
        if done == 0 {
            run::forget(&recipe.train.output_dir);
        }
        let trackers = recipe.train.report_to.trackers();
        if trackers.is_empty() {
            return Self::default();
        }
        let run = Arc::new(Run::of(recipe));
        let start = |tracker: &Tracker| Follower::start(*tracker, run.clone());
        Self { wait: allowed_wait(), followers: trackers.iter().filter_map(start).collect() }
    }

    pub fn end(mut self, ending: Ending) {
        self.close(ending);
    }

    fn close(&mut self, ending: Ending) {
        let since = Instant::now();
        self.followers.iter().for_each(|follower| follower.notify(ending));
        self.followers.drain(..).for_each(|follower| follower.wait(since, self.wait));
    }
}

impl Drop for Trackers {
    fn drop(&mut self) {
        self.close(Ending::Failed);
    }
}

fn allowed_wait() -> Duration {
    let Some(given) = variable(WAIT_VARIABLE) else { return USUAL_WAIT };
    seconds(&given).unwrap_or_else(|| {
        tracing::warn!(
            "{WAIT_VARIABLE} is {given:?}, not a number of seconds; using {}",
            USUAL_WAIT.as_secs()
        );
        USUAL_WAIT
    })
}

fn seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.trim().parse().ok()?).ok()
}

/// Another program's words as one short line, without `secrets`.
fn quotable(text: &str, secrets: &[String]) -> String {
    let secrets = secrets.iter().map(|secret| secret.trim()).filter(|secret| !secret.is_empty());
    let hidden = secrets.fold(text.to_owned(), |text, secret| text.replace(secret, "***"));
    hidden.trim().chars().map(|c| if c.is_control() { ' ' } else { c }).take(300).collect()
}
