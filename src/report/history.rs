//! A run's `metrics.jsonl`, as a series for each name.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use serde_json::{Map, Value};

use super::chart::Point;
use crate::error::{Error, Result};
use crate::run::METRICS_FILE;

#[derive(Default)]
pub struct History {
    /// In the order of their first lines. A value that was not finite is NaN.
    series: Vec<(String, Vec<Point>)>,
    pub last_step: u64,
    pub last_evaluation: Map<String, Value>,
    pub damaged_lines: usize,
}

impl History {
    /// Up to the step `until`. A run that has no metrics has an empty history.
    pub fn read(run: &Path, until: u64) -> Result<Self> {
        let (path, mut history) = (run.join(METRICS_FILE), Self::default());
        if !path.is_file() {
            return Ok(history);
        }
        let unreadable = |cause| Error::unreadable(&path, cause);
        let (mut file, mut line) = (BufReader::new(File::open(&path).map_err(unreadable)?), Vec::new());
        while file.read_until(b'\n', &mut line).map_err(unreadable)? > 0 {
            let fields = serde_json::from_slice::<Map<String, Value>>(&line).unwrap_or_default();
            match fields.get("step").and_then(Value::as_u64) {
                Some(step) if step <= until => history.add(step, fields),
                Some(_) => break,
                // The last line may be in the middle of being written.
                None => history.damaged_lines += usize::from(line.ends_with(b"\n")),
            }
            line.clear();
        }
        Ok(history)
    }

    fn add(&mut self, step: u64, fields: Map<String, Value>) {
        for (name, value) in fields.iter().filter(|(name, _)| *name != "step") {
            let Some(value) = value.as_f64().or(value.is_null().then_some(f64::NAN)) else { continue };
            match self.series.iter_mut().find(|(known, _)| known == name) {
                Some((_, points)) => points.push((step as f64, value)),
                None => self.series.push((name.clone(), vec![(step as f64, value)])),
            }
        }
        self.last_step = step;
        if fields.contains_key("eval_loss") {
            self.last_evaluation = fields;
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.series.iter().map(|(name, _)| name.as_str())
    }

    pub fn of(&self, name: &str) -> &[Point] {
        self.series.iter().find(|(known, _)| known == name).map_or(&[], |(_, points)| points)
    }

    pub fn last(&self, name: &str) -> Option<f64> {
        self.of(name).last().map(|point| point.1)
    }

    /// Tokens a second since the line before.
    pub fn speed(&self) -> Vec<Point> {
        let totals = self.of("tokens").iter().zip(self.of("seconds"));
        let rates = totals.scan((0.0, 0.0), |before, (&(step, tokens), &(_, seconds))| {
            let (earlier_tokens, earlier_seconds) = std::mem::replace(before, (tokens, seconds));
            Some((step, (tokens - earlier_tokens) / (seconds - earlier_seconds)))
        });
        rates.collect()
    }
}
