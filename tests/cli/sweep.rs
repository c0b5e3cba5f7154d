//! `peft sweep`

mod equality;
mod refusals;
mod results;
#[cfg(unix)]
mod resuming;
mod spreading;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, Command, Stdio};

use crate::workspace::{ADAPTER, Workspace};

const SWEEP: &str = "sweep --adapter lora.toml";
const EVAL: &str = "data.eval=rows.jsonl";
/// The trials of `--ranks 2,4,8`.
const BY_RANK: [&str; 3] = ["1-r_2", "2-r_4", "3-r_8"];

type Row = BTreeMap<String, String>;

fn sweep(workspace: &Workspace, more: &str) -> Command {
    workspace.command(&format!("{SWEEP} {more}"))
}

/// Those of `run/results.csv`.
fn rows(workspace: &Workspace) -> Vec<Row> {
    csv::Reader::from_path(workspace.path("run/results.csv"))
        .unwrap()
        .deserialize()
        .map(Result::unwrap)
        .collect()
}

fn column<'a>(rows: &'a [Row], name: &str) -> Vec<&'a str> {
    rows.iter().map(|row| row[name].as_str()).collect()
}

/// The trial and the number of each step that a log tells of, sorted.
fn steps_in(log: &str) -> Vec<(String, usize)> {
    let step = |line: &str| {
        let (name, rest) = line.split_once(": step ").filter(|(_, rest)| rest.contains("  loss "))?;
        Some((name.to_owned(), rest.split_once('/')?.0.parse().ok()?))
    };
    let mut steps: Vec<_> = log.lines().filter_map(step).collect();
    steps.sort();
    steps
}

/// The logs together have each step that the results count, once.
#[track_caller]
fn assert_no_step_is_repeated(workspace: &Workspace, logs: &[&str]) {
    let steps = |row: &Row| {
        let name = row["run_dir"].strip_prefix("run/").unwrap().to_owned();
        (1..=row["steps"].parse().unwrap()).map(move |step| (name.clone(), step))
    };
    let mut want: Vec<_> = rows(workspace).iter().flat_map(steps).collect();
    want.sort();
    assert!(!want.is_empty());
    assert_eq!(steps_in(&logs.join("\n")), want);
}

/// `settings` on top of lora.toml give the adapter that is in `run_dir`.
#[track_caller]
fn assert_equals_lone_run(workspace: &Workspace, run_dir: &str, settings: &str) {
    workspace.train(&format!("{settings} train.output_dir=alone --overwrite"));
    let [got, want] = [run_dir, "alone"].map(|run| workspace.read(&format!("{run}/{ADAPTER}")));
    assert!(got == want, "{run_dir} is not the run with {settings}");
}

/// The sweep in `run` has the outcome and the adapters of that in `reference`.
#[track_caller]
fn assert_same_sweep(workspace: &Workspace, reference: &str) {
    let [got, want] = ["run", reference].map(|folder| {
        let mut trials = workspace.json(&format!("{folder}/results.json"))["trials"].take();
        for trial in trials.as_array_mut().unwrap() {
            let adapter =
                fs::read(workspace.path(folder).join(trial["name"].as_str().unwrap()).join(ADAPTER));
            trial["seconds"].take();
            trial["adapter"] = adapter.ok().map(|bytes| xxhash_rust::xxh3::xxh3_64(&bytes)).into();
        }
        trials
    });
    assert!(want[0]["adapter"].is_u64());
    assert_eq!(got, want);
}

/// Claims a trial as another worker would, until the file is dropped.
fn hold(workspace: &Workspace, trial: &str) -> Held {
    let name = format!("run/.locks/{trial}");
    workspace.write(&name, "");
    let file = File::open(workspace.path(&name)).unwrap();
    file.lock().unwrap();
    Held(file)
}

struct Held(File);

impl Drop for Held {
    /// Another test may be starting a process, which shares the file for a moment.
    fn drop(&mut self) {
        self.0.unlock().unwrap();
    }
}

struct Running {
    child: Child,
    lines: Lines<BufReader<ChildStderr>>,
    log: String,
}

impl Running {
    fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stderr.take().unwrap()).lines();
        Self { child, lines, log: String::new() }
    }

    fn until(mut self, text: &str) -> Self {
        while !self.log.contains(text) {
            let line = self.lines.next().unwrap_or_else(|| panic!("no `{text}` in:\n{}", self.log));
            self.log += &(line.unwrap() + "\n");
        }
        self
    }

    /// Its standard output and its log.
    #[track_caller]
    fn ends_with(mut self, status: Option<i32>) -> (String, String) {
        self.log.extend(self.lines.by_ref().map(|line| line.unwrap() + "\n"));
        let printed = std::io::read_to_string(self.child.stdout.take().unwrap()).unwrap();
        assert_eq!(self.child.wait().unwrap().code(), status, "{}", self.log);
        (printed, self.log.clone())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}
