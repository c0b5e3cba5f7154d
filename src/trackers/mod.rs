//! `train.report_to`. Each tracker has a thread that follows `metrics.jsonl`, so the loop never waits for one,
//! and one that has missed steps catches up.

mod follower;
mod leash;
mod mlflow;
mod rows;
mod run;
mod session;
mod tensorboard;
mod wandb;

use std::sync::Arc;
use std::time::{Duration, Instant};

use self::follower::{Follower, WAIT_VARIABLE};
use self::run::Run;
pub use self::session::Ending;
use crate::config::{Recipe, Tracker};
use crate::env::{seconds, variable};

const USUAL_WAIT: Duration = Duration::from_secs(20);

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
