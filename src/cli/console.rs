//! Results go to stdout; progress and logs go to stderr.

use std::collections::BTreeSet;
use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressStyle};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use super::pace::Pace;
use super::printable::printable;
use super::profile::Profiler;
use crate::data::is_panic_caught;
use crate::error::{Error, Result};
use crate::memory::describe_recomputation;
use crate::model::Model;
use crate::run::metrics::{Evaluation, Metrics, StepReport};
use crate::train::{Event, Listener, peak_memory_bytes};

/// Writes a result. A reader that has left, as `head` does, ends the program quietly.
pub fn print(text: impl fmt::Display) -> Result<()> {
    write_printable(text).or_else(on_failed_print)
}

/// Writes a model's answer. A file or another program gets it exactly, with any control characters.
pub fn print_answer(text: &str) -> Result<()> {
    if io::stdout().is_terminal() { print(text) } else { write_stdout(text).or_else(on_failed_print) }
}

fn write_printable(text: impl fmt::Display) -> io::Result<()> {
    write_stdout(&printable(&text.to_string()))
}

fn write_stdout(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    stdout.flush()
}

fn on_failed_print(cause: io::Error) -> Result<()> {
    if cause.kind() == io::ErrorKind::BrokenPipe {
        std::process::exit(0);
    }
    Err(Error::failure(format!("cannot write to standard output: {cause}")))
}

/// Prints beside work that must be completed even if nobody reads the output.
#[derive(Default)]
pub struct DeferringPrinter {
    failure: Option<io::Error>,
}

impl DeferringPrinter {
    pub fn print(&mut self, text: impl fmt::Display) {
        if self.failure.is_none() {
            self.failure = write_printable(text).err();
        }
    }

    /// Does what [`print`] would have done at the first failure.
    pub fn close(self) -> Result<()> {
        self.failure.map_or(Ok(()), on_failed_print)
    }
}

/// The exit status after a signal has stopped training.
pub const STOPPED: u8 = 130;

pub fn status_of(error: &Error) -> u8 {
    if error.is_bad_input() { 2 } else { 1 }
}

/// Prints an error, and returns its exit status.
pub fn report_error(mut error: Error) -> u8 {
    if error.is_out_of_memory() && error.hint().is_none() {
        error = error.with_hint("free some of the device's memory, or raise `model.max_memory` if it is set");
    }
    tracing::error!("{error}");
    status_of(&error)
}

/// Keeps Rust from printing a panic that becomes an error. Only the command may set the process's hook.
pub fn hide_caught_panics() {
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |info| {
        if !is_panic_caught() {
            print_panic(info);
        }
    }));
}

static ONLY_ERRORS: AtomicBool = AtomicBool::new(false);

/// For the ranks that leave the reporting to the leader.
pub fn log_only_errors() {
    ONLY_ERRORS.store(true, Ordering::Relaxed);
}

pub fn log_everything() {
    ONLY_ERRORS.store(false, Ordering::Relaxed);
}

/// The warnings so far, where none is to be repeated.
static WARNINGS: Mutex<Option<BTreeSet<String>>> = Mutex::new(None);

/// For a sweep, whose trials all have the same things to warn of.
pub fn warn_only_once() {
    WARNINGS.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_default();
}

fn is_repeated(warning: &str) -> bool {
    let mut warnings = WARNINGS.lock().unwrap_or_else(PoisonError::into_inner);
    warnings.as_mut().is_some_and(|warnings| !warnings.insert(warning.to_owned()))
}

pub fn start_logging() {
    struct Plain;

    impl<S, N> FormatEvent<S, N> for Plain
    where
        S: tracing::Subscriber + for<'a> LookupSpan<'a>,
        N: for<'a> FormatFields<'a> + 'static,
    {
        fn format_event(
            &self,
            context: &FmtContext<S, N>,
            mut out: Writer,
            event: &tracing::Event,
        ) -> fmt::Result {
            // Libraries log URLs, which may hold passwords and signatures.
            if !event.metadata().target().starts_with(env!("CARGO_CRATE_NAME")) {
                return Ok(());
            }
            let mut message = String::new();
            context.format_fields(Writer::new(&mut message), event)?;
            let message = printable(&message);
            match *event.metadata().level() {
                tracing::Level::ERROR => writeln!(out, "error: {message}"),
                tracing::Level::WARN if is_repeated(&message) => Ok(()),
                _ if ONLY_ERRORS.load(Ordering::Relaxed) => Ok(()),
                tracing::Level::WARN => writeln!(out, "warning: {message}"),
                _ => writeln!(out, "{message}"),
            }
        }
    }

    tracing_subscriber::fmt()
        .log_internal_errors(false)
        .with_writer(io::stderr)
        .event_format(Plain)
        .try_init()
        .ok();
}

/// The headline of an evaluation, and its `scores` without those of single fields.
pub fn evaluation_line(evaluation: &Evaluation, scores: &Metrics) -> String {
    let mut line = evaluation.headline();
    for (name, score) in scores.iter().filter(|(name, _)| !name.contains('/')) {
        line += &format!("  {name} {:.4}", score.as_f64().unwrap_or(f64::NAN));
    }
    line
}

/// A bar over `rows`, which shows only on a terminal.
pub fn rows_bar(rows: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} rows  {eta} left");
    let bar =
        ProgressBar::new(rows as u64).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    bar.tick();
    bar
}

/// A bar on a terminal; a plain line for each logged step anywhere else.
pub struct TrainingDisplay<'a> {
    model: &'a Model,
    bar: ProgressBar,
    pace: Pace,
    /// The name of the steps' main figure, and its value in the first and the latest step that this process made.
    pub course: Option<(&'static str, [f64; 2])>,
    pub profiler: Option<Profiler<'a>>,
}

impl<'a> TrainingDisplay<'a> {
    pub fn new(model: &'a Model) -> Self {
        Self { model, bar: ProgressBar::hidden(), pace: Pace::default(), course: None, profiler: None }
    }

    fn status(&self, report: &StepReport) -> String {
        let (name, value) = report.headline();
        format!(
            "{name} {value:.4}  {:.0} tokens/s  {}  {:#} left",
            self.pace.tokens_per_second(report),
            HumanBytes(peak_memory_bytes(self.model, true) as u64),
            HumanDuration(self.pace.time_left(report)),
        )
    }
}

impl Listener for TrainingDisplay<'_> {
    fn on_event(&mut self, event: Event) -> Result<()> {
        self.profiler.iter_mut().for_each(|profiler| profiler.on_event(event));
        match event {
            Event::Started { done, steps } => {
                self.pace = Pace { start: done, steps };
                if io::stderr().is_terminal() {
                    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}")
                        .map_err(Error::failure)?;
                    self.bar =
                        ProgressBar::new(steps as u64).with_style(style).with_position(done.steps as u64);
                    self.bar.tick();
                }
            }
            Event::Recomputing { recomputed, blocks } => {
                tracing::info!("gradient checkpointing: {}", describe_recomputation(recomputed, blocks));
            }
            Event::Stepped(report) => {
                let (name, value) = report.headline();
                self.course = Some((name, [self.course.map_or(value, |(_, [first, _])| first), value]));
                self.bar.set_message(self.status(report));
                self.bar.set_position(report.step as u64);
            }
            Event::Logged(report) if self.bar.is_hidden() => {
                tracing::info!("step {}/{}  {}", report.step, self.pace.steps, self.status(report));
            }
            Event::Logged(_) => {}
            Event::Evaluated { step, evaluation, scores } => {
                let line = evaluation_line(evaluation, scores);
                self.bar.suspend(|| tracing::info!("step {step}/{}  {line}", self.pace.steps));
            }
            Event::StoppedEarly => {
                self.bar.suspend(|| tracing::info!("stopping early: the evaluations no longer improve"))
            }
            Event::Saved(folder) => self.bar.suspend(|| tracing::info!("saved {}", folder.display())),
        }
        Ok(())
    }
}

impl Drop for TrainingDisplay<'_> {
    fn drop(&mut self) {
        self.bar.abandon();
    }
}
