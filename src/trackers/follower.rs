//! A tracker's thread: when it sends, tries again, warns and is given up.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use super::leash::Leash;
use super::rows::{Row, Rows};
use super::run::Run;
use super::session::{Ending, Fault, Session};
use super::{mlflow, tensorboard, wandb};
use crate::config::Tracker;
use crate::http;
use crate::run::METRICS_FILE;

/// This variable says how many seconds the end of a run waits for the trackers.
pub const WAIT_VARIABLE: &str = "PEFT_TRACKER_WAIT";
/// How often new rows are looked for.
const INTERVAL: Duration = Duration::from_secs(1);
const ROWS_A_WRITE: usize = 100;
/// After so many quick failures in a row, a tracker counts as down.
const ATTEMPTS: u32 = 3;
/// So it does after one failure that took this long.
const SLOW: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// What a process remembers of a tracker until it next takes a whole run. So a sweep's many runs neither
/// repeat a warning, nor each wait for a tracker that hangs.
struct Record {
    has_warned: AtomicBool,
    has_hung: AtomicBool,
}

static RECORDS: [Record; Tracker::ALL.len()] =
    [const { Record { has_warned: AtomicBool::new(false), has_hung: AtomicBool::new(false) } }; _];

fn unreadable(cause: io::Error) -> Fault {
    Fault::Passing(format!("cannot read {METRICS_FILE}: {cause}"))
}

fn warn(tracker: Tracker, text: &str) {
    if !RECORDS[tracker as usize].has_warned.swap(true, Ordering::Relaxed) {
        tracing::warn!("{tracker}: {text}");
    }
}

pub struct Follower {
    tracker: Tracker,
    ending: Sender<Ending>,
    /// It closes with the thread.
    alive: Receiver<()>,
    leash: Arc<Leash>,
}

impl Follower {
    pub fn start(tracker: Tracker, run: Arc<Run>) -> Option<Self> {
        let (ending, endings) = mpsc::channel();
        let (life, alive) = mpsc::channel();
        let leash = Arc::default();
        let worker = Worker { tracker, run, leash: Arc::clone(&leash), open: None };
        let started = thread::Builder::new().name(tracker.to_string()).spawn(move || {
            worker.follow(&endings);
            drop(life);
        });
        started.inspect_err(|cause| warn(tracker, &format!("cannot start a thread: {cause}"))).ok()?;
        Some(Self { tracker, ending, alive, leash })
    }

    pub fn notify(&self, ending: Ending) {
        self.ending.send(ending).ok();
    }

    pub fn wait(self, since: Instant, allowed: Duration) {
        let has_hung = &RECORDS[self.tracker as usize].has_hung;
        let allowed = if has_hung.load(Ordering::Relaxed) { allowed / 10 } else { allowed };
        if self.alive.recv_timeout(allowed.saturating_sub(since.elapsed())) == Err(RecvTimeoutError::Timeout)
        {
            has_hung.store(true, Ordering::Relaxed);
            let (seconds, remedy) = (allowed.as_secs_f64(), format!("{WAIT_VARIABLE} gives it longer"));
            warn(
                self.tracker,
                &format!("not done {seconds} s after the run, so it may lack steps; {remedy}"),
            );
        }
        self.leash.cut();
    }
}

struct Worker {
    tracker: Tracker,
    run: Arc<Run>,
    leash: Arc<Leash>,
    open: Option<(Rows, Box<dyn Session>)>,
}

impl Worker {
    fn follow(mut self, endings: &Receiver<Ending>) {
        let (mut ending, mut failures) = (None, 0);
        loop {
            let began = Instant::now();
            let pause = match self.deliver(ending) {
                _ if self.leash.is_cut() => return,
                Ok(()) if ending.is_some() => {
                    let Record { has_warned, has_hung } = &RECORDS[self.tracker as usize];
                    has_warned.store(false, Ordering::Relaxed);
                    has_hung.store(false, Ordering::Relaxed);
                    return;
                }
                Ok(()) => {
                    failures = 0;
                    INTERVAL
                }
                Err(Fault::Absent(_)) if self.run.takes_what_there_is() => return,
                Err(Fault::Absent(cause) | Fault::Lasting(cause)) => return self.give_up(&cause),
                Err(Fault::Passing(cause)) => {
                    failures += 1;
                    if failures >= ATTEMPTS || began.elapsed() >= SLOW {
                        if ending.is_some() {
                            return self.give_up(&cause);
                        }
                        warn(
                            self.tracker,
                            &format!("{cause}; training goes on, and it catches up if it comes back"),
                        );
                    }
                    http::pause(failures.min(8)).min(LONGEST_PAUSE)
                }
            };
            match endings.recv_timeout(pause) {
                Ok(told) => ending = Some(told),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn give_up(&self, cause: &str) {
        warn(self.tracker, &format!("{cause}; the run does without it"));
    }

    /// Sends what is new, and then the `ending`.
    fn deliver(&mut self, ending: Option<Ending>) -> Result<(), Fault> {
        let (fresh, rows, mut session) = match self.open.take() {
            Some((mut rows, session)) => (rows.fresh().map_err(unreadable)?, rows, session),
            None => {
                let mut rows = Rows::open(self.run.folder()).map_err(unreadable)?;
                let (session, all) = self.connect(&mut rows)?;
                (all, rows, session)
            }
        };
        // Once the leash is cut, the folder and the tracker's run may be a later session's.
        for part in fresh.chunks(ROWS_A_WRITE).take_while(|_| !self.leash.is_cut()) {
            session.write(part)?;
        }
        if let Some(ending) = ending
            && !self.leash.is_cut()
        {
            session.close(ending)?;
        }
        self.open = Some((rows, session));
        Ok(())
    }

    /// Returns all rows so far too. They are read only for a tracker that is there.
    fn connect(&self, rows: &mut Rows) -> Result<(Box<dyn Session>, Vec<Row>), Fault> {
        Ok(match self.tracker {
            Tracker::Tensorboard => {
                let all = rows.fresh().map_err(unreadable)?;
                (Box::new(tensorboard::Events::open(&self.run, &all)?), all)
            }
            Tracker::Mlflow => {
                (Box::new(mlflow::Tracking::open(&self.run)?), rows.fresh().map_err(unreadable)?)
            }
            Tracker::Wandb => {
                (Box::new(wandb::Client::open(&self.run, &self.leash)?), rows.fresh().map_err(unreadable)?)
            }
        })
    }
}
