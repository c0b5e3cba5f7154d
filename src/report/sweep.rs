//! The page of a sweep.

use std::path::Path;

use serde::Serialize;

use super::chart::{self, COLORS, Drawing};
use super::comparison::{self, MOST_CURVES, color, label, score};
use super::heat::Heat;
use super::history::History;
use super::html::{Part, Tile};
use super::numbers::{self, duration, grouped, rounded};
use super::ranks::Ranks;
use super::settings::Settings;
use super::standings::{self, Standing, Standings, Status};
use crate::config::Bytes;
use crate::error::Result;
use crate::files;
use crate::run::HTML_FILE;
use crate::run::report_inputs::{self, DataCheck, SampleAnswers};

#[derive(Serialize)]
pub struct Sweep {
    metric: String,
    greater_is_better: bool,
    keys: Vec<String>,
    tiles: Vec<Tile>,
    trials: Vec<Trial>,
    heat: Option<Heat>,
    sizes: Drawing,
    curves: Vec<Drawing>,
    /// How many of the leading trials have a colour, and how many a curve.
    colored: usize,
    drawn: usize,
    /// Of the first trial, if it is done.
    ranks: Part<Ranks>,
    answers: Part<SampleAnswers>,
    data: Part<DataCheck>,
    settings: Part<Settings>,
}

#[derive(Serialize)]
struct Trial {
    name: String,
    number: String,
    label: String,
    color: String,
    link: Option<String>,
    values: Vec<String>,
    status: Status,
    score: Option<String>,
    steps: usize,
    parameters: usize,
    size: Option<String>,
    time: String,
    error: Option<String>,
}

/// With every byte that could mean something in a URL encoded.
fn link_to(trial: &str) -> String {
    let encoded = trial.bytes().map(|byte| match byte {
        b'-' | b'_' | b'.' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    });
    format!("./{}/{HTML_FILE}", encoded.collect::<String>())
}

impl Sweep {
    pub fn read(folder: &Path) -> Result<Self> {
        let standings: Standings = files::read_json(&folder.join(standings::FILE))?;
        let trial = |(place, trial): (usize, &Standing)| Trial {
            name: trial.name.clone(),
            number: trial.number().to_owned(),
            label: label(trial),
            color: chart::css(color(place)),
            link: folder.join(&trial.name).join(HTML_FILE).is_file().then(|| link_to(&trial.name)),
            values: (standings.keys.iter())
                .map(|key| trial.values.get(key).map(numbers::setting).unwrap_or_default())
                .collect(),
            status: trial.status,
            score: trial.metrics.get(&standings.metric).map(numbers::metric),
            steps: trial.steps,
            parameters: trial.trained_parameters,
            size: (trial.adapter_bytes > 0).then(|| Bytes(trial.adapter_bytes as usize).to_string()),
            time: duration(trial.seconds),
            error: trial.error.clone(),
        };
        let first = standings.trials.first();
        let best = first.filter(|first| first.status == Status::Done);
        let run = first.map_or(folder.to_owned(), |first| folder.join(&first.name));
        Ok(Self {
            tiles: tiles(&standings, best),
            trials: standings.trials.iter().enumerate().map(trial).collect(),
            heat: comparison::heat(&standings),
            sizes: comparison::quality_by_size(&standings).draw()?,
            curves: curves(folder, &standings)?,
            colored: COLORS.len(),
            drawn: MOST_CURVES,
            ranks: best.map(|_| Ranks::read(&run)).transpose().into(),
            answers: report_inputs::read(&run).into(),
            data: report_inputs::read(&run).into(),
            settings: Settings::read(&run).into(),
            metric: standings.metric,
            greater_is_better: standings.greater_is_better,
            keys: standings.keys,
        })
    }

    /// The links to the trials' pages lead there only from the sweep's own folder.
    pub fn without_links(mut self) -> Self {
        for trial in &mut self.trials {
            trial.link = None;
        }
        self
    }
}

fn curves(folder: &Path, standings: &Standings) -> Result<Vec<Drawing>> {
    let (mut losses, mut scores) = (Vec::new(), Vec::new());
    for (place, trial) in standings.trials.iter().enumerate().take(MOST_CURVES) {
        let history = Part::from(History::read(&folder.join(&trial.name), u64::MAX).map(Some));
        let history = history.found.unwrap_or_default();
        losses.push(comparison::curve(place, color(place), history.of("loss")));
        scores.push(comparison::curve(place, color(place), history.of(&standings.metric)));
    }
    let charts = [("Training loss", losses), (&standings.metric, scores)];
    charts.into_iter().map(|(title, series)| comparison::overlay(title, series).draw()).collect()
}

fn tiles(standings: &Standings, best: Option<&Standing>) -> Vec<Tile> {
    let trials = &standings.trials;
    let best = best.and_then(|best| {
        let title = format!("Best {}", standings.metric);
        Some(Tile::new(&title, rounded(score(standings, best)?), Some(label(best))))
    });
    let has_pruned = trials.iter().any(|trial| trial.status == Status::Pruned);
    let among = if has_pruned { ", of those not pruned" } else { "" };
    let rank = (standings.smallest_good_rank).map(|rank| {
        Tile::new("Smallest good rank", rank.to_string(), Some(format!("within 1% of the best{among}")))
    });
    let counts = [(Status::Done, "done"), (Status::Pruned, "pruned"), (Status::Failed, "failed")]
        .map(|(status, name)| (trials.iter().filter(|trial| trial.status == status).count(), name));
    let counts: Vec<_> =
        counts.iter().filter(|one| one.0 > 0).map(|(count, name)| format!("{count} {name}")).collect();
    let steps = trials.iter().map(|trial| trial.steps as u64).fold(0, u64::saturating_add);
    let seconds = trials.iter().fold(0.0, |sum, trial| sum + trial.seconds);
    let totals = [
        Tile::new("Trials", trials.len().to_string(), Some(counts.join(", "))),
        Tile::new("Training time", duration(seconds), Some(format!("{} steps in all", grouped(steps)))),
    ];
    best.into_iter().chain(rank).chain(totals).collect()
}
