//! `peft sweep`

use std::io::{self, IsTerminal};
use std::path::Path;
use std::process::ExitCode;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, HumanCount};
use serde_json::{Value, json};

use super::args::{SweepArgs, existing};
use super::console::{self, STOPPED, evaluation_line, print};
use super::pace::Pace;
use super::signals::{SAVING_A_STEP, Signals};
use crate::error::{Error, Result};
use crate::files::shell_word;
use crate::report::standings::{Standing, Standings, Status};
use crate::run::verdict;
use crate::sweep::{self, CSV_FILE, Sweep};
use crate::train::distributed::LaunchInfo;
use crate::train::{Event, Listener};

/// A terminal gets a trial's steps no more often than this.
const LINE_INTERVAL: Duration = Duration::from_secs(10);
const WIDEST_VALUE: usize = 40;
/// The table shows these beside the metric that ranks the trials. `results.csv` has all.
const SHOWN_SCORES: [&str; 8] = [
    "eval_exact_match",
    "eval_number",
    "eval_json",
    "eval_bleu",
    "eval_rouge_l",
    "eval_accuracy",
    "eval_f1",
    "eval_recall_at_1",
];

pub fn run(arguments: &SweepArgs) -> Result<ExitCode> {
    let signals = Signals::catch()?;
    let launch = LaunchInfo::find()?;
    console::warn_only_once();
    if !launch.prints() {
        console::log_only_errors();
    }
    let sweep = Sweep::prepare(&arguments.grid()?, existing(arguments.resume, arguments.overwrite), launch)?;
    // Each rank tells of its own trials.
    console::log_everything();
    let signals = signals.defer(SAVING_A_STEP)?;
    sweep::work(&sweep, &|name| Box::new(TrialDisplay::new(name)), &signals.stop)?;
    let is_stopped = signals.stop.load(Ordering::Relaxed);
    drop(signals);

    match if launch.prints() { sweep.conclude()? } else { None } {
        Some(standings) => {
            announce(sweep.folder(), &standings, arguments.json)?;
            // The best of many bad trials is no success.
            verdict::announce_stored(&sweep.folder().join(&standings.trials[0].name))?;
        }
        None if is_stopped => {
            tracing::info!("stopped; add --resume to the same command to carry on");
            return Ok(STOPPED.into());
        }
        None if launch.prints() => {
            tracing::info!("other tasks have the last trials; the last to end prints the results")
        }
        None => {}
    }
    Ok(ExitCode::SUCCESS)
}

fn announce(folder: &Path, standings: &Standings, as_json: bool) -> Result<()> {
    let Standings { metric, trials, smallest_good_rank, .. } = standings;
    if !as_json {
        print(table(standings))?;
    }
    let results = folder.join(CSV_FILE);
    let winner = standings.winner().ok_or_else(|| {
        Error::failure("no trial has finished")
            .with_hint(format!("{} has each one's error", results.display()))
    })?;
    let run_dir = folder.join(&winner.name);
    if as_json {
        let Standing { values, steps, metrics, trained_parameters, adapter_bytes, seconds, .. } = winner;
        let line = json!({
            "run_dir": run_dir.to_string_lossy(),
            "values": values,
            "metric": metric,
            "metrics": metrics,
            "steps": steps,
            "trained_parameters": trained_parameters,
            "adapter_bytes": adapter_bytes,
            "seconds": seconds,
            "smallest_good_rank": smallest_good_rank,
        });
        return print(format_args!("{line}\n"));
    }
    print(format_args!("\nThe best is {}, with {metric} {}\n", shell_word(run_dir), score(winner, metric)))?;
    if let Some(rank) = smallest_good_rank {
        let has_pruned = trials.iter().any(|trial| trial.status == Status::Pruned);
        let among = if has_pruned { ", of the trials that were not pruned" } else { "" };
        print(format_args!("The smallest rank within 1% of it is {rank}{among}\n"))?;
    }
    print(format_args!("All results are in {}\n", shell_word(results)))
}

fn score(trial: &Standing, metric: &str) -> String {
    trial.metrics.get(metric).and_then(Value::as_f64).map_or("-".to_owned(), |score| format!("{score:.4}"))
}

/// A varied value, short and on one line.
fn shown(value: &Value) -> String {
    let plain = value.as_str().filter(|text| !text.is_empty() && !text.contains(char::is_control));
    let text = plain.map_or_else(|| value.to_string(), str::to_owned);
    if text.chars().count() > WIDEST_VALUE { format!("{text:.*}…", WIDEST_VALUE - 1) } else { text }
}

fn table(Standings { metric, keys, trials, .. }: &Standings) -> String {
    let is_further =
        |name: &&str| name != metric && trials.iter().any(|trial| trial.metrics.contains_key(*name));
    let metrics =
        Vec::from_iter([metric.as_str()].into_iter().chain(SHOWN_SCORES.into_iter().filter(is_further)));
    let titles = [&["status", "steps"], &metrics[..], &["parameters", "file", "time"]].concat();
    let header = ["trial"]
        .into_iter()
        .chain(keys.iter().map(String::as_str))
        .chain(titles)
        .map(String::from)
        .collect();
    let row = |trial: &Standing| {
        let progress = [shown(&json!(trial.status)), trial.steps.to_string()];
        let costs = [
            HumanCount(trial.trained_parameters as u64).to_string(),
            HumanBytes(trial.adapter_bytes).to_string(),
            format!("{:.0} s", trial.seconds),
        ];
        [trial.number().to_owned()]
            .into_iter()
            .chain(trial.values.values().map(shown))
            .chain(progress)
            .chain(metrics.iter().map(|name| score(trial, name)))
            .chain(costs)
            .collect()
    };
    let rows: Vec<Vec<String>> = [header].into_iter().chain(trials.iter().map(row)).collect();
    super::table::aligned(&rows, 0..rows[0].len()).join("\n") + "\n"
}

/// Lines with the trial's name, since several may train at once.
struct TrialDisplay {
    name: String,
    pace: Pace,
    /// When a terminal last got a step.
    shown_at: Option<Instant>,
}

impl TrialDisplay {
    fn new(name: &str) -> Self {
        Self { name: name.to_owned(), pace: Pace::default(), shown_at: None }
    }
}

impl Listener for TrialDisplay {
    fn on_event(&mut self, event: Event) -> Result<()> {
        let name = &self.name;
        let steps = self.pace.steps;
        match event {
            Event::Started { done, steps } => self.pace = Pace { start: done, steps },
            Event::Logged(report) if self.shown_at.is_none_or(|at| at.elapsed() >= LINE_INTERVAL) => {
                self.shown_at = io::stderr().is_terminal().then(Instant::now);
                let speed = self.pace.tokens_per_second(report);
                tracing::info!(
                    "{name}: step {}/{steps}  loss {:.4}  {speed:.0} tokens/s",
                    report.step,
                    report.loss
                );
            }
            Event::Evaluated { step, evaluation, scores } => {
                tracing::info!("{name}: step {step}/{steps}  {}", evaluation_line(evaluation, scores));
            }
            Event::StoppedEarly => {
                tracing::info!("{name}: stopping early: the evaluations no longer improve")
            }
            _ => {}
        }
        Ok(())
    }
}
