//! The charts that compare a sweep's trials.

use plotters::style::RGBColor;
use serde_json::Value;

use super::axis::Scale;
use super::chart::{COLORS, Chart, GREY, Mark, Point, Series};
use super::heat::{Cell, Heat};
use super::numbers::{self, rounded};
use super::standings::{Standing, Standings, Status};

const RANK: &str = "lora.r";
const RATE: &str = "train.learning_rate";
/// More would only be a thicket.
pub const MOST_CURVES: usize = 48;
const MOST_POINTS: usize = 100;
/// One trial that diverges must not flatten the others.
const SPREAD: Scale = Scale::LogBeyond(5.0);

/// The leading trials have one each, in every chart and in the table.
pub fn color(place: usize) -> RGBColor {
    COLORS.get(place).copied().unwrap_or(GREY)
}

/// What a trial ranks by, if it has a finite one.
pub fn score(standings: &Standings, trial: &Standing) -> Option<f64> {
    trial.metrics.get(&standings.metric)?.as_f64()
}

/// The varied values, such as `r 8, learning_rate 1e-3`.
pub fn label(trial: &Standing) -> String {
    let pair = |(key, value): (&String, &Value)| {
        format!("{} {}", key.split_once('.').map_or(&**key, |(_, name)| name), numbers::setting(value))
    };
    let pairs: Vec<_> = trial.values.iter().map(pair).collect();
    if pairs.is_empty() { trial.name.clone() } else { pairs.join(", ") }
}

pub fn curve(place: usize, color: RGBColor, points: &[Point]) -> Series {
    let mark = if place < COLORS.len() { Mark::Line } else { Mark::Faint };
    Series::new("", color, mark, points, MOST_POINTS).without_band()
}

pub fn overlay(title: &str, series: Vec<Series>) -> Chart {
    Chart { title: title.to_owned(), x_name: "step", y: SPREAD, series, ..Chart::default() }
}

fn is_better(standings: &Standings, one: f64, other: f64) -> bool {
    if standings.greater_is_better { one > other } else { one < other }
}

pub fn quality_by_size(standings: &Standings) -> Chart {
    let (mut series, mut done, mut remarks) = (Vec::new(), Vec::new(), Vec::new());
    for (place, trial) in standings.trials.iter().enumerate().filter(|(_, one)| one.status != Status::Failed)
    {
        let Some(score) = score(standings, trial) else { continue };
        let (point, is_done) = ((trial.trained_parameters as f64, score), trial.status == Status::Done);
        series.push(Series::new("", color(place), if is_done { Mark::Dot } else { Mark::Ring }, &[point], 1));
        done.extend(is_done.then_some(point));
    }
    remarks.extend(
        (series.len() > done.len()).then(|| "A ring is a pruned trial, where it stopped.".to_owned()),
    );
    // The sort is stable, so of each size the best stays first.
    done.sort_by(|a, b| a.0.total_cmp(&b.0));
    done.dedup_by(|later, kept| !is_better(standings, later.1, kept.1));
    if done.len() > 1 {
        series.push(Series::new("better than all smaller ones", GREY, Mark::Faint, &done, done.len()));
    }
    Chart {
        title: "Quality against size".to_owned(),
        figure: standings.metric.clone(),
        x_name: "trained parameters",
        x: Scale::LogBeyond(1.5),
        y: SPREAD,
        series,
        remarks,
    }
}

/// The values that a key takes: numbers by size, and others by their text.
fn values_of<'a>(standings: &'a Standings, key: &str) -> Vec<&'a Value> {
    let mut values: Vec<_> = standings.trials.iter().filter_map(|trial| trial.values.get(key)).collect();
    let size = |value: &Value| value.as_f64().unwrap_or(f64::INFINITY);
    values.sort_by(|a, b| size(a).total_cmp(&size(b)).then_with(|| a.to_string().cmp(&b.to_string())));
    values.dedup();
    values
}

/// The rank and the learning rate where they vary, and else the first keys that do.
fn heat_keys(standings: &Standings) -> Option<(&str, Option<&str>)> {
    let mut keys: Vec<_> = standings.keys.iter().map(String::as_str).collect();
    keys.sort_by_key(|key| (*key != RANK, *key != RATE));
    keys.retain(|key| values_of(standings, key).len() > 1);
    let (down, trials) = (*keys.first()?, &standings.trials);
    // A key that follows from the first, as alpha may from the rank, would fill only a diagonal.
    let is_free = |key: &&str| {
        let differ = |a: &Standing, b: &Standing, key: &str| a.values.get(key) != b.values.get(key);
        trials.iter().any(|a| trials.iter().any(|b| !differ(a, b, down) && differ(a, b, key)))
    };
    Some((down, keys.into_iter().find(is_free)))
}

/// Each cell shows the best of its trials. Shades follow the order of the scores, which an outlier cannot skew.
pub fn heat(standings: &Standings) -> Option<Heat> {
    let (down, across) = heat_keys(standings)?;
    let columns: Vec<_> =
        across.map_or(vec![None], |key| values_of(standings, key).into_iter().map(Some).collect());
    let done = standings.trials.iter().filter(|trial| trial.status == Status::Done);
    let scores: Vec<_> = done.filter_map(|trial| score(standings, trial)).collect();
    let cell = |row: &Value, column: Option<&Value>| {
        let is_here = |trial: &&Standing| {
            trial.values.get(down) == Some(row) && across.and_then(|key| trial.values.get(key)) == column
        };
        let Some(trial) = standings.trials.iter().find(is_here) else { return Cell::default() };
        let score = score(standings, trial).filter(|_| trial.status != Status::Failed);
        let shade = score.filter(|_| trial.status == Status::Done).map(|score| {
            let better = scores.iter().filter(|other| is_better(standings, **other, score)).count();
            1.0 - better as f64 / scores.len() as f64
        });
        let detail = match trial.status {
            Status::Done if std::ptr::eq(trial, &standings.trials[0]) => "best".to_owned(),
            Status::Done => String::new(),
            Status::Pruned => format!("pruned at {}", trial.steps),
            Status::Failed => "failed".to_owned(),
        };
        Cell { text: score.map_or("–".to_owned(), rounded), detail, tip: label(trial), shade }
    };
    let row = |row| (numbers::setting(row), columns.iter().map(|column| cell(row, *column)).collect());
    Some(Heat {
        row_title: down.to_owned(),
        column_title: across.unwrap_or_default().to_owned(),
        columns: columns
            .iter()
            .map(|value| value.map_or(standings.metric.clone(), numbers::setting))
            .collect(),
        rows: values_of(standings, down).into_iter().map(row).collect(),
    })
}
