//! TensorBoard: a folder for each run, with an event file for each time that it starts or goes on.

mod format;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use self::format::{Event, Hparam, SessionLog, Summary, Value};
use super::rows::{Row, now};
use super::run::{Run, as_text};
use super::session::{Ending, Fault, Session};
use crate::files::{expand_home, path_variable, shell_word};

const FILE_PREFIX: &str = "events.out.tfevents.";

/// A step, a tag and the bits of a value.
type Point = (i64, String, u32);

pub struct Events {
    file: File,
    path: PathBuf,
    /// Earlier files hold the steps before this one.
    first_step: i64,
    last_step: i64,
}

impl Events {
    pub fn open(run: &Run, rows: &[Row]) -> Result<Self, Fault> {
        let asked = run.recipe.train.logging_dir.as_deref().map(expand_home);
        let root = asked.or_else(|| path_variable("TENSORBOARD_LOGGING_DIR"));
        let root = root.unwrap_or_else(|| run.folder().join("tensorboard"));
        let folder = folder_of(run, &root);
        fs::create_dir_all(&folder).map_err(|cause| unwritable(&folder, &cause))?;
        let earlier: Vec<_> = entries(&folder).filter(|path| number_of(path).is_some()).collect();
        // Readers take files in the order of their names, which the clocks of two machines might upset.
        let number = earlier.iter().filter_map(|path| number_of(path)).max().unwrap_or(0).saturating_add(1);
        let path = folder.join(format!("{FILE_PREFIX}{number:010}.peft"));
        let file = File::create_new(&path).map_err(|cause| unwritable(&path, &cause))?;

        let first_step = first_difference(&points_in(&earlier), rows);
        let mut events = Self { file, path, first_step, last_step: first_step - 1 };
        events.append([
            Event { wall_time: now(), file_version: Some("brain.Event:2".to_owned()), ..Event::default() },
            Event {
                wall_time: now(),
                step: first_step,
                session_log: Some(SessionLog::START),
                ..Event::default()
            },
            summary(events.last_step, now(), description(run)),
        ])?;
        if earlier.is_empty() {
            tracing::info!("tensorboard: see the run with `tensorboard --logdir {}`", shell_word(root));
        }
        Ok(events)
    }

    fn append(&mut self, events: impl IntoIterator<Item = Event>) -> Result<(), Fault> {
        let bytes: Vec<u8> = events.into_iter().flat_map(|event| format::record(&event)).collect();
        self.file.write_all(&bytes).map_err(|cause| unwritable(&self.path, &cause))
    }
}

impl Session for Events {
    fn write(&mut self, rows: &[Row]) -> Result<(), Fault> {
        let rows = &rows[rows.partition_point(|row| row.step < self.first_step)..];
        self.last_step = rows.last().map_or(self.last_step, |row| row.step);
        let values = |row: &Row| row.values.iter().map(|(tag, value)| Value::number(tag, *value)).collect();
        self.append(rows.iter().map(|row| summary(row.step, row.time, values(row))))
    }

    fn close(&mut self, ending: Ending) -> Result<(), Fault> {
        self.append([summary(self.last_step, now(), vec![Value::text("status", ending.word().to_owned())])])
    }
}

/// Trying again would leave a file for each attempt on a disk that is full.
fn unwritable(path: &Path, cause: &io::Error) -> Fault {
    Fault::Lasting(format!("cannot write {}: {cause}", path.display()))
}

fn summary(step: i64, wall_time: f64, values: Vec<Value>) -> Event {
    Event { wall_time, step, summary: Some(Summary { values }), ..Event::default() }
}

/// The recipe, for the tabs of hyperparameters and of text.
fn description(run: &Run) -> Vec<Value> {
    let hparam = |value: serde_json::Value| Hparam {
        number: value.as_f64(),
        flag: value.as_bool(),
        text: (!value.is_number() && !value.is_boolean()).then(|| as_text(&value)),
    };
    let hparams = run.parameters().into_iter().map(|(key, value)| (key, hparam(value))).collect();
    // Indented, it is a block of code, in which nothing is markup.
    let recipe =
        run.recipe.to_toml().unwrap_or_default().lines().map(|line| format!("    {line}\n")).collect();
    vec![Value::hparams(hparams), Value::text("recipe", recipe)]
}

/// In the order of their names.
fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|one| one.path()).collect();
    paths.sort();
    paths.into_iter()
}

fn number_of(file: &Path) -> Option<u64> {
    file.file_name()?.to_str()?.strip_prefix(FILE_PREFIX)?.strip_suffix(".peft")?.parse().ok()
}

/// Its name is the run's in TensorBoard. A run that is renamed keeps its folder.
fn folder_of(run: &Run, root: &Path) -> PathBuf {
    let ending = format!("-{}", run.id);
    entries(root).find(|path| path.to_string_lossy().ends_with(&ending)).unwrap_or_else(|| {
        let plain = |c: char| if c.is_alphanumeric() || "._=".contains(c) { c } else { '-' };
        // At four bytes a character, it still fits a file name.
        let mut name: Vec<char> = run.name().chars().rev().take(56).map(plain).collect();
        name.reverse();
        let name = String::from_iter(name);
        let name = Some(name.trim_matches(['-', '.'])).filter(|name| !name.is_empty());
        root.join(format!("{}{ending}", name.unwrap_or("run")))
    })
}

/// What a reader shows of these files.
fn points_in(files: &[PathBuf]) -> Vec<Point> {
    let mut points: Vec<Point> = Vec::new();
    for bytes in files.iter().flat_map(fs::read) {
        for Event { step, summary, session_log, .. } in format::events(&bytes) {
            if session_log.is_some() {
                points.retain(|point| point.0 < step);
            }
            let values = summary.into_iter().flat_map(|summary| summary.values);
            points.extend(values.filter_map(|value| Some((step, value.tag, value.scalar?.to_bits()))));
        }
    }
    points
}

/// The first step at which the files lack something, or have what the run has taken back.
fn first_difference(held: &[Point], rows: &[Row]) -> i64 {
    let mut held = held.iter().map(|(step, tag, bits)| (*step, tag, *bits));
    for row in rows {
        for (tag, value) in &row.values {
            match held.next() {
                Some(point) if point == (row.step, tag, (*value as f32).to_bits()) => {}
                other => return other.map_or(row.step, |(step, ..)| step.min(row.step)),
            }
        }
    }
    held.next().map_or(rows.last().map_or(1, |row| row.step + 1), |(step, ..)| step)
}
