//! The page that compares several runs.

use std::path::PathBuf;

use serde::Serialize;

use super::chart::{self, Drawing};
use super::compared_run::{self, ComparedRun};
use super::comparison::MOST_CURVES;
use super::differences::Differences;
use super::groups::{Groups, letter};
use super::numbers::{self, duration, rounded};
use super::overlays;
use super::run::Kind;
use crate::error::Result;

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
    facts: Vec<String>,
    runs: Vec<Row>,
    metrics: Vec<String>,
    /// What sets each further group apart.
    group_reasons: Vec<String>,
    charts: Vec<Drawing>,
    /// How many of the leading runs have a curve.
    drawn: usize,
    settings: Differences,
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

/// GRPO's loss stays near 0, however much it learns.
fn deciding_metric(run: &ComparedRun) -> &'static str {
    if run.task() == "grpo" { "eval_reward" } else { "eval_loss" }
}

/// Group by group, with the best of each first. Runs that have no evaluation come last.
fn ranked(runs: Vec<ComparedRun>) -> Vec<ComparedRun> {
    let groups = Groups::of(&runs).of_runs.into_iter().map(|group| group.unwrap_or(usize::MAX));
    let mut grouped = Vec::from_iter(groups.zip(runs));
    let key = |run: &ComparedRun| cost(run, deciding_metric(run)).unwrap_or(f64::INFINITY);
    grouped.sort_by(|a, b| a.0.cmp(&b.0).then(key(&a.1).total_cmp(&key(&b.1))));
    grouped.into_iter().map(|(_, run)| run).collect()
}

impl Runs {
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let (runs, left_out) = compared_run::read_all(paths)?;
        let runs = ranked(runs);
        let groups = Groups::of(&runs);
        let mut metrics = Vec::new();
        for name in runs.iter().flat_map(|run| run.evaluation.keys()) {
            if !metrics.contains(name) {
                metrics.push(name.clone());
            }
        }
        Ok(Self {
            facts: facts(&runs, &groups),
            runs: (0..runs.len()).map(|place| row(&runs, place, &groups, &metrics)).collect(),
            charts: overlays::of_runs(&runs, &groups, &metrics)?,
            metrics,
            group_reasons: groups.reasons,
            drawn: MOST_CURVES,
            settings: Differences::of(&runs),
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

fn facts(runs: &[ComparedRun], groups: &Groups) -> Vec<String> {
    let mut facts = Vec::new();
    let metric = deciding_metric(&runs[0]);
    if let Some(score) = runs[0].score(metric).filter(|_| groups.count == 1) {
        facts.push(format!("best {metric} {}: {}", rounded(score), runs[0].name));
    }
    for (kind, name) in [
        (Kind::Finished, "finished"),
        (Kind::Unfinished, "unfinished"),
        (Kind::Checkpoint, "at a checkpoint"),
    ] {
        let count = runs.iter().filter(|run| run.kind == kind).count();
        if count > 0 {
            facts.push(format!("{count} {name}"));
        }
    }
    facts
}
