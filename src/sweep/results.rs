//! The ranking, and the files that hold it.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::record::Record;
use super::trial::Trial;
use crate::error::{Error, Result};
use crate::files::{self, Owned, links};
use crate::report::standings::{self, Standing, Standings, Status};
use crate::run::HTML_FILE;
use crate::run::Merit;
use crate::run::milestone::{Milestone, adapter_bytes};

pub const CSV_FILE: &str = "results.csv";
pub const BEST_LINK: &str = "best";
/// What a sweep leaves besides its manifest, its trials and the link.
pub const FILES: [&str; 3] = [CSV_FILE, standings::FILE, HTML_FILE];
/// A trial within this share of the best score is as good.
const TOLERANCE: f64 = 0.01;

/// For a sweep that is over: a trial that neither ended nor failed was pruned.
pub fn rank(trials: &[Trial], records: &[Record], keys: &[String], merit: &Merit) -> Standings {
    let standing = |(trial, record): (&Trial, &Record)| {
        let Milestone { steps, seconds, metrics } = record.latest(trial.folder());
        // Scores at different rungs do not compare.
        let (status, tier) = match (&record.end, &record.error) {
            (Some(_), _) => (Status::Done, usize::MAX),
            (_, Some(_)) => (Status::Failed, 0),
            _ => (Status::Pruned, 1 + record.rungs.len()),
        };
        let standing = Standing {
            name: trial.name.clone(),
            values: trial.values.clone(),
            status,
            steps,
            metrics,
            trained_parameters: trial.trained_parameters,
            adapter_bytes: adapter_bytes(trial.folder()),
            seconds,
            error: record.error.clone(),
        };
        (Reverse(tier), standing)
    };
    let mut ranked: Vec<_> = trials.iter().zip(records).map(standing).collect();
    ranked.sort_by(|a, b| a.0.cmp(&b.0).then(merit.of(&b.1.metrics).total_cmp(&merit.of(&a.1.metrics))));
    let trials: Vec<_> = ranked.into_iter().map(|(_, standing)| standing).collect();

    let best = trials.first().map_or(f64::NAN, |first| merit.of(&first.metrics));
    let is_good = |trial: &&Standing| {
        trial.status == Status::Done && best - merit.of(&trial.metrics) <= TOLERANCE * best.abs()
    };
    let ranks = trials.iter().filter(is_good).filter_map(|trial| trial.values.get("lora.r")?.as_u64());
    Standings {
        metric: merit.metric.clone(),
        greater_is_better: merit.greater_is_better,
        keys: keys.to_vec(),
        smallest_good_rank: ranks.min().map(|rank| rank as usize),
        trials,
    }
}

pub fn write(folder: &Path, standings: &Standings) -> Result<()> {
    Owned::open(folder)?.write(&[], |staging| {
        files::write_json(&staging.join(standings::FILE), standings)?;
        files::write(&staging.join(CSV_FILE), table(folder, standings)?)
    })?;
    let link = folder.join(BEST_LINK);
    let winner = standings.winner();
    if winner.is_some_and(|winner| links::linked_sibling(&link).is_some_and(|name| name == winner.name)) {
        return Ok(());
    }
    remove_link(folder, |target| standings.trials.iter().any(|trial| trial.name == target))?;
    // Some file systems have no links.
    if let Some(Err(cause)) = winner.map(|winner| links::link_sibling(&winner.name, &link)) {
        tracing::warn!("cannot make the link {}: {cause}", link.display());
    }
    Ok(())
}

/// The link to the winner, if `folder` is a sweep that has one.
pub fn winner_or_self(folder: PathBuf) -> PathBuf {
    let link = folder.join(BEST_LINK);
    if folder.join(standings::FILE).is_file() && link.is_dir() { link } else { folder }
}

/// Frees the name of the link to the best trial. It is ours if it leads to a name that `is_trial`.
pub fn remove_link(folder: &Path, is_trial: impl Fn(&str) -> bool) -> Result<()> {
    let link = folder.join(BEST_LINK);
    if links::linked_sibling(&link).is_some_and(|name| is_trial(&name)) {
        links::remove_folder_link(&link).map_err(|cause| Error::unwritable(&link, cause))
    } else if link.symlink_metadata().is_ok() {
        files::owned::keep_aside(&link)
    } else {
        Ok(())
    }
}

/// Whether the table in `folder` is the one that its standings give, and so has no edits.
pub fn has_own_table(folder: &Path) -> bool {
    let written =
        files::read_json(&folder.join(standings::FILE)).and_then(|standings| table(folder, &standings));
    written.is_ok_and(|written| fs::read(folder.join(CSV_FILE)).is_ok_and(|found| found == written))
}

/// The contents of [`CSV_FILE`], for the sweep in `folder`.
fn table(folder: &Path, Standings { keys, trials, .. }: &Standings) -> Result<Vec<u8>> {
    let mut metrics: Vec<&String> = Vec::new();
    for (name, value) in trials.iter().flat_map(|trial| &trial.metrics) {
        metrics.extend((!value.is_array() && !metrics.contains(&name)).then_some(name));
    }
    let header = [
        vec![json!("run_dir")],
        keys.iter().map(|key| json!(key)).collect(),
        vec![json!("status"), json!("steps")],
        metrics.iter().map(|name| json!(name)).collect(),
        ["trained_parameters", "adapter_bytes", "seconds", "error"].map(Value::from).into(),
    ];
    let row = |trial: &Standing| {
        let run_dir = folder.join(&trial.name).display().to_string();
        [
            // An apostrophe would spoil the path.
            vec![json!(if is_misread(&run_dir) { format!("./{run_dir}") } else { run_dir })],
            keys.iter().map(|key| json!(trial.values.get(key))).collect(),
            vec![json!(trial.status), json!(trial.steps)],
            metrics.iter().map(|name| json!(trial.metrics.get(*name))).collect(),
            vec![
                json!(trial.trained_parameters),
                json!(trial.adapter_bytes),
                json!(trial.seconds),
                json!(trial.error),
            ],
        ]
    };
    let mut table = csv::Writer::from_writer(Vec::new());
    for parts in [header].into_iter().chain(trials.iter().map(row)) {
        table.write_record(parts.iter().flatten().map(cell)).map_err(Error::failure)?;
    }
    table.into_inner().map_err(Error::failure)
}

/// Whether a spreadsheet would take this text for a formula, a number or a date.
fn is_misread(text: &str) -> bool {
    let is_figures = text.starts_with(|c: char| c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_digit() || " .,-/:%eE".contains(c));
    is_figures || text.starts_with(['\t', '\r', '\n']) || text.trim_start().starts_with(['=', '+', '-', '@'])
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) if is_misread(text) => format!("'{text}"),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_text_that_a_spreadsheet_would_misread_is_marked() {
        for text in ["=1+1", " =1", "+x", "-x", "@SUM(A1)", "\tx", "007", "1e5", "2026-07-26"] {
            assert_eq!(cell(&json!(text)), format!("'{text}"));
        }
        let plain = [json!(-1), json!(1e-4), json!("nf4"), json!("a=b"), json!(["q"]), json!(null)];
        assert_eq!(plain.map(|value| cell(&value)), ["-1", "0.0001", "nf4", "a=b", "[\"q\"]", ""]);
    }
}
