//! A line of JSON for each row of a file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use indicatif::ProgressBar;
use serde_json::{Value, json};

use super::voice::Voice;
use crate::cli::console::{STOPPED, print, rows_bar};
use crate::cli::printable::printable;
use crate::cli::signals::Signals;
use crate::data::{InputRow, Prompt};
use crate::error::{Error, Result};
use crate::generate::{Answer, Generator, Sampling};

/// Refuses a file that exists, cannot be made or has another format's name, before the weights load.
pub fn check_new(path: &Path) -> Result<()> {
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    if ["csv", "tsv", "parquet", "xlsx", "gz", "zst"].iter().any(|other| extension == *other) {
        let cause = format!("--output is {}, but it gets JSON Lines", path.display());
        return Err(Error::input(cause, "give a name that ends in .jsonl"));
    }
    if path.symlink_metadata().is_ok() {
        return Err(Error::input(
            format!("{} exists", path.display()),
            "give --output a new name, or remove it",
        ));
    }
    let folder = path.parent().unwrap_or(path);
    tempfile::tempfile_in(Path::new(".").join(folder)).map(drop).map_err(|_| {
        let cause = format!("cannot make a file at {}", path.display());
        Error::input(cause, "give --output a name in a folder that exists, and that you may write to")
    })
}

/// The lines come in the rows' order. That of a blank row has the same keys, with nulls.
pub fn answer<'a>(
    mut generator: Generator<'a>,
    voices: &[Voice<'a>],
    rows: &[(InputRow, Option<Prompt>)],
    sampling: Sampling,
    output: Option<&Path>,
) -> Result<ExitCode> {
    let mut deferral = None;
    if output.is_some() {
        deferral = Some(Signals::catch()?.defer("stopping; the finished rows are kept")?);
    }
    let stop = deferral.as_ref().map_or_else(Arc::default, |deferral| deferral.stop.clone());
    let mut lines = Lines {
        rows,
        voices,
        output,
        file: None,
        has_failed: false,
        bar: rows_bar(rows.len()),
        next: 0,
        waiting: BTreeMap::new(),
        written: 0,
    };

    let asked = Vec::from_iter(
        rows.iter().enumerate().filter_map(|(row, (_, prompt))| Some((row, prompt.as_ref()?))),
    );
    let requests = asked.iter().enumerate().flat_map(|(number, (_, prompt))| {
        voices.iter().map(move |voice| voice.request(&prompt.tokens, sampling.with(number)))
    });
    let began = Instant::now();
    let mut drawn = 0;
    let outcome = generator.answer_all(requests, &stop, |index, answer| {
        let (row, _) = asked[index / voices.len()];
        let answer = answer.map_err(|error| error.at(&rows[row].0.location))?;
        drawn += answer.drawn.len();
        lines.waiting.entry(row).or_insert_with(|| vec![None; voices.len()])[index % voices.len()] =
            Some(answer);
        lines.write_next()
    });
    let seconds = began.elapsed().as_secs_f64();
    let flushed = lines.write_all_finished();
    lines.bar.finish_and_clear();
    outcome.and(flushed)?;
    if stop.load(Ordering::Relaxed) && lines.written < rows.len() {
        tracing::info!("stopped with {} of {} rows", lines.written, rows.len());
        return Ok(STOPPED.into());
    }
    tracing::info!("generated {drawn} tokens in {seconds:.2} s");
    Ok(ExitCode::SUCCESS)
}

struct Lines<'a> {
    rows: &'a [(InputRow, Option<Prompt>)],
    voices: &'a [Voice<'a>],
    output: Option<&'a Path>,
    /// It is made with its first line, so that an early failure leaves nothing in the way.
    file: Option<File>,
    /// Whether a line may be half written.
    has_failed: bool,
    bar: ProgressBar,
    /// The first row that has no line yet.
    next: usize,
    /// Each voice's answer to the rows that wait for an earlier one.
    waiting: BTreeMap<usize, Vec<Option<Answer>>>,
    written: usize,
}

impl Lines<'_> {
    fn is_finished(&self, row: usize) -> bool {
        self.waiting.get(&row).is_some_and(|answers| answers.iter().all(Option::is_some))
    }

    fn write_next(&mut self) -> Result<()> {
        while self
            .rows
            .get(self.next)
            .is_some_and(|(_, prompt)| prompt.is_none() || self.is_finished(self.next))
        {
            self.write(self.next)?;
            self.next += 1;
        }
        self.bar.set_position((self.next + self.waiting.len()) as u64);
        Ok(())
    }

    /// Those behind a row that is not finished get their lines too.
    fn write_all_finished(&mut self) -> Result<()> {
        if self.has_failed {
            return Ok(());
        }
        self.write_next()?;
        let finished = Vec::from_iter(self.waiting.keys().copied().filter(|row| self.is_finished(*row)));
        finished.into_iter().try_for_each(|row| self.write(row))
    }

    fn write(&mut self, row: usize) -> Result<()> {
        let line = format!("{}\n", self.line(row));
        let outcome = match self.output {
            // The file gets what standard output would, with control characters as JSON's escapes.
            Some(path) => {
                self.append(path, &printable(&line)).map_err(|cause| Error::unwritable(path, cause))
            }
            None => self.bar.suspend(|| print(line)),
        };
        self.has_failed = outcome.is_err();
        self.written += 1;
        outcome
    }

    fn append(&mut self, path: &Path, line: &str) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            empty => empty.insert(File::create_new(path)?),
        };
        file.write_all(line.as_bytes())
    }

    fn line(&mut self, row: usize) -> Value {
        let answers = self.waiting.remove(&row).unwrap_or_else(|| vec![None; self.voices.len()]);
        let (row, prompt) = &self.rows[row];
        let mut line = row.line();
        line["prompt"] = json!(prompt.as_ref().map(|prompt| &prompt.asked));
        line["prompt_tokens"] = json!(prompt.as_ref().map(|prompt| prompt.tokens.len()));
        for (Voice { prefix, .. }, answer) in self.voices.iter().zip(&answers).rev() {
            let answer = answer.as_ref();
            line[format!("{prefix}answer")] = json!(answer.map(|answer| &answer.text));
            line[format!("{prefix}tokens")] = json!(answer.map(|answer| &answer.tokens));
            line[format!("{prefix}stopped")] = json!(answer.map(|answer| answer.stopped));
        }
        line
    }
}
