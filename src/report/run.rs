//! The page of a run, of one of its checkpoints, or of an adapter from elsewhere.

use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::{Map, Value};

use super::chart::Drawing;
use super::confusion::Confusion;
use super::curves;
use super::history::History;
use super::html::{Part, Tile};
use super::numbers::{self, duration, grouped, rounded};
use super::ranks::Ranks;
use super::settings::Settings;
use crate::adapter::CONFIG_FILE;
use crate::config::Bytes;
use crate::error::Result;
use crate::files;
use crate::run::recipe::stored_recipe;
use crate::run::report_inputs::{self, DataCheck, SampleAnswers, SampledGroups};
use crate::run::verdict::Verdict;
use crate::run::{METRICS_FILE, SUMMARY_FILE, checkpoint};
use crate::score::Comparison;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Finished,
    Unfinished,
    /// One that lies in its run's folder.
    Checkpoint,
    Adapter,
}

/// Where the parts of a page come from.
pub struct Source {
    pub kind: Kind,
    pub run: PathBuf,
    pub until: u64,
    adapter: Option<PathBuf>,
}

impl Source {
    pub fn of(folder: &Path) -> Self {
        let own = folder.join(CONFIG_FILE).exists().then(|| folder.to_owned());
        let source = |kind, adapter| Self { kind, run: folder.to_owned(), until: u64::MAX, adapter };
        if !folder.join(METRICS_FILE).exists() {
            return match run_around(folder) {
                Some((run, until)) => Self { kind: Kind::Checkpoint, run, until, adapter: own },
                None => source(Kind::Adapter, own),
            };
        }
        if folder.join(SUMMARY_FILE).exists() {
            return source(Kind::Finished, own);
        }
        // An adapter beside an unfinished run is from before it was given more steps.
        source(Kind::Unfinished, checkpoint::list(folder).pop().map(|(_, newest)| newest))
    }
}

/// The run that `folder` is a checkpoint of, and at which step.
fn run_around(folder: &Path) -> Option<(PathBuf, u64)> {
    let folder = folder.canonicalize().ok()?;
    let run = folder.parent().filter(|run| run.join(METRICS_FILE).exists())?;
    let (step, _) = checkpoint::list(run).into_iter().find(|(_, checkpoint)| *checkpoint == folder)?;
    Some((run.to_owned(), step as u64))
}

#[derive(Serialize)]
pub struct Run {
    kind: Kind,
    last_step: u64,
    verdict: Option<Verdict>,
    damaged_lines: usize,
    tiles: Vec<Tile>,
    charts: Vec<Drawing>,
    evaluation: Option<Evaluation>,
    scores: Part<Comparison>,
    answers: Part<SampleAnswers>,
    sampled: Part<SampledGroups>,
    writes_text: bool,
    ranks: Part<Ranks>,
    /// The checkpoint that `ranks` are of, in an unfinished run.
    ranks_of: Option<String>,
    data: Part<DataCheck>,
    settings: Part<Settings>,
}

#[derive(Serialize)]
struct Evaluation {
    step: Option<u64>,
    metrics: Vec<(String, String)>,
    confusion: Option<Confusion>,
}

impl Run {
    pub fn read(folder: &Path) -> Result<Self> {
        let Source { kind, run, until, adapter } = Source::of(folder);
        let history = History::read(&run, until)?;
        let ranks = match adapter.as_deref().map(Ranks::read).transpose() {
            // There would be nothing else to show.
            Err(error) if kind == Kind::Adapter => return Err(error),
            ranks => Part::from(ranks),
        };
        let summary = (kind == Kind::Finished).then(|| files::read_json(&run.join(SUMMARY_FILE)));
        let summary: Map<String, Value> = Part::from(summary.transpose()).found.unwrap_or_default();
        // The summary's is that of the saved adapter, which need not be the last.
        let scores = if summary.contains_key("eval_loss") { &summary } else { &history.last_evaluation };
        let evaluation = scores.get("eval_loss").map(|loss| {
            let mut evaluations = history.of("eval_loss").iter().rev();
            let at = evaluations.find(|(_, own)| loss.as_f64().map_or(own.is_nan(), |loss| loss == *own));
            let metrics =
                scores.iter().filter(|(name, value)| name.starts_with("eval_") && !value.is_array());
            let matrix = scores.get("eval_confusion_matrix");
            Evaluation {
                step: at.map(|(step, _)| *step as u64),
                metrics: metrics.map(|(name, value)| (name.clone(), numbers::metric(value))).collect(),
                confusion: matrix.and_then(|matrix| Confusion::of(matrix, adapter.as_deref())),
            }
        });
        let steps = summary.get("steps").and_then(Value::as_u64).unwrap_or(history.last_step);
        let last_step = if kind == Kind::Checkpoint { until } else { steps };
        let mut tiles = score_tiles(&history, scores, evaluation.as_ref().and_then(|found| found.step));
        let comparison = Part::from(report_inputs::read(folder));
        tiles.extend(comparison.found.as_ref().and_then(comparison_tile));
        tiles.extend(cost_tiles(&history, &summary));
        tiles.extend(ranks.found.as_ref().and_then(rank_tile));
        let mut sampled = report_inputs::read::<SampledGroups>(&run);
        if let Ok(Some(sampled)) = &mut sampled {
            sampled.groups.retain(|group| group.step as u64 <= until);
        }
        let checkpoint = adapter.filter(|_| kind == Kind::Unfinished);
        Ok(Self {
            kind,
            last_step,
            verdict: if kind == Kind::Finished { Verdict::read(&run) } else { None },
            damaged_lines: history.damaged_lines,
            tiles,
            charts: curves::of_run(&history)?,
            evaluation,
            scores: comparison,
            answers: report_inputs::read(folder).into(),
            sampled: sampled.into(),
            writes_text: stored_recipe(folder).ok().is_none_or(|recipe| recipe.train.task.writes_text()),
            ranks,
            ranks_of: checkpoint.and_then(|path| Some(path.file_name()?.display().to_string())),
            data: report_inputs::read(&run).into(),
            settings: Settings::read(folder).into(),
        })
    }
}

fn score_tiles(history: &History, scores: &Map<String, Value>, step: Option<u64>) -> Vec<Tile> {
    // GRPO's loss stays near 0, however much it learns.
    let (label, name) =
        if history.last("reward").is_some() { ("Reward", "reward") } else { ("Training loss", "loss") };
    let first = history.of(name).first().map(|(_, value)| format!("from {}", rounded(*value)));
    let loss = history.last(name).map(|value| Tile::new(label, rounded(value), first));
    let headlines = [
        ("Evaluation loss", "eval_loss"),
        ("Accuracy", "eval_accuracy"),
        ("Reward accuracy", "eval_rewards/accuracies"),
        ("F1", "eval_f1"),
        ("Spearman correlation", "eval_spearman"),
        ("Recall at 1", "eval_recall_at_1"),
    ];
    let scores = headlines.into_iter().filter_map(|(label, name)| {
        let at = step.map(|step| format!("at step {}", grouped(step)));
        Some(Tile::new(label, numbers::metric(scores.get(name)?), at))
    });
    loss.into_iter().chain(scores).collect()
}

fn comparison_tile(comparison: &Comparison) -> Option<Tile> {
    let score = comparison.scores.iter().find(|score| score.name == comparison.judged_by)?;
    Some(Tile::new(
        &score.name,
        rounded(score.adapter),
        Some(format!("from {} for the base", rounded(score.base))),
    ))
}

fn cost_tiles(history: &History, summary: &Map<String, Value>) -> Vec<Tile> {
    let total = |summed: &str, logged| summary.get(summed).and_then(Value::as_f64).or(history.last(logged));
    let (Some(tokens), Some(seconds)) = (total("tokens", "tokens"), total("train_seconds", "seconds")) else {
        return Vec::new();
    };
    let memory = summary.get("peak_memory_bytes").and_then(Value::as_u64);
    let tiles = [
        Tile::new("Training time", duration(seconds), Some(format!("{} tokens", grouped(tokens as u64)))),
        Tile::new("Speed", rounded(tokens / seconds), Some("tokens a second".to_owned())),
    ];
    let memory = memory.map(|bytes| Tile::new("Peak memory", Bytes(bytes as usize).to_string(), None));
    tiles.into_iter().chain(memory).collect()
}

fn rank_tile(ranks: &Ranks) -> Option<Tile> {
    let (median, detail) = (ranks.median?, "by the median layer".to_owned());
    Some(Tile::new("Rank used", format!("{} of {}", median.used, median.rank), Some(detail)))
}
