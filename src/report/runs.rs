//! The page that compares several runs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::Value;

use super::chart::{self, Drawing};
use super::compared_run::{self, ComparedRun};
use super::comparison::MOST_CURVES;
use super::groups::{Groups, letter};
use super::html::Tile;
use super::numbers::{self, duration, grouped, rounded};
use super::overlays;
use super::run::Kind;
use crate::error::Result;

/// These only say where a run lies, or what it is called.
const NAMING_KEYS: [&str; 4] =
    ["train.output_dir", "train.overwrite_output_dir", "train.logging_dir", "train.run_name"];
const LOWER_IS_BETTER: [&str; 3] = ["loss", "perplexity", "mse"];
/// Of any other metric, such as a length or a grader's own, the page calls no value the best.
const HIGHER_IS_BETTER: [&str; 14] = [
    "accuracy",
    "bleu",
    "exact_match",
    "f1",
    "json",
    "matthews_correlation",
    "mrr",
    "number",
    "pearson",
    "recall_at_1",
    "reward",
    "rewards/accuracies",
    "rouge_l",
    "spearman",
];

#[derive(Serialize)]
pub struct Runs {
    tiles: Vec<Tile>,
    runs: Vec<Row>,
    metrics: Vec<String>,
    /// The metric by which the runs are in order, the best first.
    ranked_by: Option<&'static str>,
    /// What sets each further group apart.
    group_reasons: Vec<String>,
    evaluation_charts: Vec<Drawing>,
    training_charts: Vec<Drawing>,
    /// How many of the leading runs have a curve.
    drawn: usize,
    /// Each key that differs, with its value in each run.
    differing: Vec<(String, Vec<String>)>,
    shared: Vec<(String, String)>,
    left_out: Vec<String>,
}

#[derive(Serialize)]
struct Row {
    name: String,
    color: String,
    kind: Kind,
    made_worse: bool,
    group: Option<String>,
    /// For each metric, its value and whether that is the best of its group.
    scores: Vec<(String, bool)>,
    training_loss: Option<String>,
    steps: u64,
    tokens: Option<u64>,
    time: Option<String>,
    faults: Vec<String>,
}

/// A run's value of a metric whose direction is known, with the sign that makes lower better.
fn cost(run: &ComparedRun, metric: &str) -> Option<f64> {
    let name = metric.strip_prefix("eval_")?;
    if LOWER_IS_BETTER.contains(&name) {
        return run.score(metric);
    }
    run.score(metric).filter(|_| HIGHER_IS_BETTER.contains(&name)).map(|score| -score)
}

/// Puts the best run first, if all evaluations compare. Returns the metric that has decided.
fn rank(runs: &mut [ComparedRun]) -> Option<&'static str> {
    if Groups::of(runs).count != 1 {
        return None;
    }
    // GRPO's loss stays near 0, however much it learns.
    let metric =
        if runs.iter().any(|run| run.score("eval_reward").is_some()) { "eval_reward" } else { "eval_loss" };
    let key = |run: &ComparedRun| cost(run, metric).unwrap_or(f64::INFINITY);
    runs.sort_by(|a, b| key(a).total_cmp(&key(b)));
    Some(metric)
}

impl Runs {
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let (mut runs, left_out) = compared_run::read_all(paths)?;
        let ranked_by = rank(&mut runs);
        let groups = Groups::of(&runs);
        let mut metrics = Vec::new();
        for name in runs.iter().flat_map(|run| run.evaluation.keys()) {
            if !metrics.contains(name) {
                metrics.push(name.clone());
            }
        }
        let (differing, shared) = settings(&runs);
        Ok(Self {
            tiles: tiles(&runs, ranked_by),
            runs: (0..runs.len()).map(|place| row(&runs, place, &groups, &metrics)).collect(),
            ranked_by,
            evaluation_charts: overlays::evaluation(&runs, &groups, &metrics)?,
            training_charts: overlays::training(&runs)?,
            metrics,
            group_reasons: groups.reasons,
            drawn: MOST_CURVES,
            differing,
            shared,
            left_out,
        })
    }

    pub fn title(&self) -> String {
        match &self.runs[..] {
            [only] => only.name.clone(),
            all => format!("{} runs", all.len()),
        }
    }
}

fn row(runs: &[ComparedRun], place: usize, groups: &Groups, metrics: &[String]) -> Row {
    let run = &runs[place];
    let group = groups.of_runs[place];
    let score = |metric: &String| {
        let peers = runs.iter().zip(&groups.of_runs).filter(|(_, own)| **own == group);
        let costs = Vec::from_iter(peers.filter_map(|(peer, _)| cost(peer, metric)));
        let is_best = cost(run, metric).is_some_and(|own| {
            costs.iter().all(|other| own <= *other) && costs.iter().any(|other| own < *other)
        });
        (run.evaluation.get(metric).map(numbers::metric).unwrap_or_default(), is_best)
    };
    Row {
        name: run.name.clone(),
        color: chart::css(overlays::color(place)),
        kind: run.kind,
        made_worse: run.made_worse,
        group: group.map(letter),
        scores: metrics.iter().map(score).collect(),
        training_loss: run.history.last("loss").map(rounded),
        steps: run.steps,
        tokens: run.history.last("tokens").map(|tokens| tokens as u64),
        time: run.history.last("seconds").map(duration),
        faults: run.faults.clone(),
    }
}

fn tiles(runs: &[ComparedRun], ranked_by: Option<&str>) -> Vec<Tile> {
    let mut tiles = Vec::new();
    if let Some(metric) = ranked_by
        && let Some(score) = runs[0].score(metric)
    {
        tiles.push(Tile::new(&format!("Best {metric}"), rounded(score), Some(runs[0].name.clone())));
    }
    let mut counts = Vec::new();
    for (kind, name) in [
        (Kind::Finished, "finished"),
        (Kind::Unfinished, "unfinished"),
        (Kind::Checkpoint, "at a checkpoint"),
    ] {
        let count = runs.iter().filter(|run| run.kind == kind).count();
        if count > 0 {
            counts.push(format!("{count} {name}"));
        }
    }
    tiles.push(Tile::new("Runs", grouped(runs.len() as u64), Some(counts.join(", "))));
    tiles
}

type Differing = Vec<(String, Vec<String>)>;

/// The settings that differ, and those that do not. A run whose recipe is lost decides neither.
fn settings(runs: &[ComparedRun]) -> (Differing, Vec<(String, String)>) {
    let keys = BTreeSet::from_iter(runs.iter().flat_map(|run| run.settings.keys()));
    let mut keys = Vec::from_iter(keys.into_iter().filter(|key| !NAMING_KEYS.contains(&key.as_str())));
    keys.sort_by_key(|key| {
        ["model.", "lora.", "data.", "train.", ""].iter().position(|section| key.starts_with(section))
    });
    let mut differing = Vec::new();
    let mut shared = Vec::new();
    for key in keys {
        let with_recipe = runs.iter().filter(|run| !run.settings.is_empty());
        let known = Vec::from_iter(with_recipe.map(|run| run.settings.get(key)));
        if let Some(value) = known[0].filter(|_| known.iter().all(|value| *value == known[0])) {
            shared.push((key.clone(), numbers::setting(value)));
            continue;
        }
        let shown = |run: &ComparedRun| match run.settings.get(key) {
            Some(Value::String(text)) if text.is_empty() => "\"\"".to_owned(),
            Some(value) => numbers::setting(value),
            None => String::new(),
        };
        differing.push((key.clone(), without_common_folder(runs.iter().map(shown).collect())));
    }
    (differing, shared)
}

/// A recipe's paths are absolute, and mostly differ only at their ends.
fn without_common_folder(values: Vec<String>) -> Vec<String> {
    let paths = Vec::from_iter(values.iter().filter(|value| !value.is_empty()).map(Path::new));
    let Some(first) = paths.first().filter(|first| first.is_absolute()) else { return values };
    let is_common = |folder: &&Path| paths.iter().all(|path| path.starts_with(folder) && path != folder);
    let Some(common) = first.ancestors().find(is_common).filter(|common| common.parent().is_some()) else {
        return values;
    };
    let shortened = |value: &String| match Path::new(value).strip_prefix(common) {
        Ok(rest) => Path::new("…").join(rest).display().to_string(),
        Err(_) => value.clone(),
    };
    values.iter().map(shortened).collect()
}
