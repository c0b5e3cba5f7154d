//! Streams files through the tokenizer into a store, a chunk of rows at a time on all threads.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::HumanCount;
use rayon::prelude::*;
use serde_json::json;

use super::prepare::Prepared;
use crate::config::Data;
use crate::data::check::findings::{Finding, Spot};
use crate::data::layout::labels::{self, Label};
use crate::data::layout::reader::Layout;
use crate::data::source::{self, DataFile, Item, Items, Location, Note, Row, Unparsed};
use crate::data::store::cache;
use crate::data::store::format::{Summary, Writer};
use crate::data::{Examples, Extra, Loader, Prompting};
use crate::error::{Error, Result};
use crate::files;

const CHUNK_BYTES: usize = 1 << 20;
const CHUNK_ROWS: usize = 2048;
/// A file's report names no more of its columns.
const MOST_COLUMNS: usize = 100;
const PROBED_ROWS: usize = 64;
const REPORT_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Training,
    /// Labels are not read, long rows are cut, and no row may be left out.
    Predicting,
    /// Only a file's first rows are read, and nothing is said of them.
    Probing,
}

impl Loader<'_> {
    /// The rows of `paths` that are kept, from the cache if they are there.
    pub fn tokenize(&self, paths: &[PathBuf], purpose: Purpose) -> Result<Examples> {
        let files = paths.iter().map(|path| DataFile::open(path)).collect::<Result<Vec<_>>>()?;
        let fill = |output: &mut dyn Write, place: &Path| {
            let (writer, summary, labels) = (Writer::new(output), Summary::default(), HashMap::new());
            let mut intake =
                Intake { loader: self, purpose, writer, place, summary, labels, reported: Instant::now() };
            files.iter().zip(0..).try_for_each(|(file, number)| intake.read(file, number))?;
            intake.writer.finish(intake.summary).map(drop).map_err(|cause| cache::unwritable(place, cause))
        };
        let is_whole = purpose != Purpose::Probing;
        let store = match is_whole.then(|| self.cache_key(&files, purpose)).transpose()?.flatten() {
            Some(key) => cache::entry(key, &fill)?,
            None => cache::in_memory(&fill)?,
        };
        for (file, notes) in files.iter().zip(&store.summary.notes).filter(|_| is_whole) {
            notes.iter().for_each(|note| note.log(file));
        }
        Ok(Examples::new(store, files.iter().map(|file| file.path.clone()).collect()))
    }

    /// `None` for small data, and for pages, whose boxes depend on their images.
    fn cache_key(&self, files: &[DataFile], purpose: Purpose) -> Result<Option<u128>> {
        let (mut contents, mut bytes) = (Vec::new(), 0);
        for file in files {
            let (raw, unreadable) = (file.raw()?, |cause| Error::unreadable(&file.path, cause));
            bytes += raw.metadata().map_err(unreadable)?.len();
            contents.push((format!("{:?}", file.format), files::checksum(raw).map_err(unreadable)?));
        }
        if bytes < cache::MIN_CACHED_BYTES || self.reader.of_pages {
            return Ok(None);
        }
        // Another build of this program may tokenize otherwise.
        let program = std::env::current_exe().and_then(std::fs::metadata).ok();
        let program = program.map(|file| (file.len(), file.modified().ok()));
        let (train, eval) = Default::default();
        let settings = Data { train, eval, eval_fraction: None, chat_template: None, ..self.data.clone() };
        let (task, model) = (self.recipe.train.task, (self.model.family.model_type, self.model.vocabulary));
        let tokenizer = self.tokenizer.identity()?;
        let key = json!([
            env!("CARGO_PKG_VERSION"),
            program,
            contents,
            settings,
            task,
            model,
            tokenizer,
            purpose as u8
        ]);
        Ok(Some(xxhash_rust::xxh3::xxh3_128(key.to_string().as_bytes())))
    }
}

fn next_chunk(items: &mut Items) -> Result<Vec<Item>> {
    let (mut chunk, mut bytes) = (Vec::new(), 0);
    while bytes < CHUNK_BYTES && chunk.len() < CHUNK_ROWS {
        let Some(item) = items.next().transpose()? else { break };
        bytes += item.bytes;
        chunk.push(item);
    }
    Ok(chunk)
}

struct Intake<'a, W> {
    loader: &'a Loader<'a>,
    purpose: Purpose,
    writer: Writer<W>,
    place: &'a Path,
    summary: Summary,
    /// The index of each of the summary's labels.
    labels: HashMap<Label, u32>,
    reported: Instant,
}

impl<W: Write> Intake<'_, W> {
    fn read(&mut self, file: &DataFile, number: u32) -> Result<()> {
        let mut notes = Vec::new();
        // How the file was read may be why a row fails.
        self.read_rows(file, number, &mut notes)
            .inspect_err(|_| notes.iter().for_each(|note| note.log(file)))?;
        self.summary.notes.push(notes);
        Ok(())
    }

    fn read_rows(&mut self, file: &DataFile, number: u32, notes: &mut Vec<Note>) -> Result<()> {
        let (loader, purpose, reader) = (self.loader, self.purpose, &self.loader.reader);
        let mut items = source::read(file, &loader.data, &|names| reader.is_header(names), notes)?;
        if purpose == Purpose::Probing {
            items = Box::new(items.take(PROBED_ROWS));
        }
        let path = &file.path;
        let parse = |position, row: Unparsed| -> Result<Row> {
            let columns = reader.respell(row.parse(|name| !reader.computes_with(name))?)?;
            Ok(Row { location: Location { file: path.clone(), position }, columns })
        };
        let (mut first, mut given, mut rows): (Option<(Layout, Row)>, _, _) = (None, BTreeSet::new(), 0);
        loop {
            let chunk = next_chunk(&mut items)?;
            if chunk.is_empty() {
                break;
            }
            rows += chunk.len();
            let parsed: Vec<_> =
                chunk.into_par_iter().map(|item| (item.position, parse(item.position, item.row))).collect();
            for row in parsed.iter().filter_map(|(_, row)| row.as_ref().ok()) {
                if first.is_none() && (self.skips() || parsed[0].1.is_ok()) {
                    first = Some((reader.recognize(row)?, row.clone()));
                }
                let unseen =
                    row.columns.keys().filter(|name| !given.contains(*name)).cloned().collect::<Vec<_>>();
                given.extend(unseen.into_iter().take(MOST_COLUMNS.saturating_sub(given.len())));
            }
            let layout = first.as_ref().map_or(Layout::Templates, |(layout, _)| *layout);
            let prepare = |row: Row| -> Result<Prepared> {
                let prepared = loader.prepare(layout, &row, purpose)?;
                first.iter().try_for_each(|(_, first)| reader.check_like_first(&row, layout, first))?;
                Ok(prepared)
            };
            let prepared: Vec<_> =
                parsed.into_par_iter().map(|(position, row)| (position, row.and_then(prepare))).collect();
            for (position, row) in prepared {
                self.take(row, (number, position)).map_err(|error| match error.is_bad_input() {
                    true => error.at(Location { file: path.clone(), position }),
                    false => error,
                })?;
            }
            self.report_progress();
        }
        if rows == 0 {
            return Err(source::no_rows(path));
        }
        notes.extend(first.iter().flat_map(|(layout, first)| reader.describe(*layout, first, &given, rows)));
        Ok(())
    }

    fn skips(&self) -> bool {
        self.loader.data.skip_bad_rows && self.purpose != Purpose::Predicting
    }

    fn take(&mut self, row: Result<Prepared>, spot: Spot) -> Result<()> {
        self.summary.rows_read += 1;
        let mut row = match row {
            Err(error) if error.is_bad_input() && self.skips() => {
                self.summary.findings.note(Finding::Broken, spot, Some(error.cause().to_owned()));
                return Ok(());
            }
            row => row?,
        };
        let is_kept = row.is_kept();
        let remarks = row.remarks.into_iter().filter(|_| is_kept);
        for (finding, detail) in row.fate.map(|fate| (fate, None)).into_iter().chain(remarks) {
            self.summary.findings.note(finding, spot, detail);
        }
        if !is_kept {
            return Ok(());
        }
        // Before its label is numbered, which differs from one set of files to the next.
        let hash = row.example.hash() ^ row.label.as_ref().map_or(0, Label::checksum);
        if let (Extra::Class { label, .. }, Some(given)) = (&mut row.example.extra, row.label) {
            *label = Some(self.index_of(given, spot)?);
        }
        let summary = &mut self.summary;
        if row.prompting.chat && summary.prompting != row.prompting {
            let system = row.prompting.system.filter(|_| !summary.prompting.chat);
            summary.prompting = Prompting { chat: true, system };
        }
        summary.longest = row.example.sides().map(|side| side.tokens.len()).fold(summary.longest, usize::max);
        self.writer.push(&row.example, hash, spot.0).map_err(|cause| cache::unwritable(self.place, cause))
    }

    fn index_of(&mut self, label: Label, spot: Spot) -> Result<u32> {
        let next = self.labels.len() as u32;
        let index = *self.labels.entry(label.clone()).or_insert(next);
        if index == next {
            self.summary.labels.push((label, spot));
        }
        if index > labels::MAX_CLASSES {
            let cause = format!("there are more than {} different labels", labels::MAX_CLASSES);
            return Err(Error::input(cause, "name the label's column in `data.label`"));
        }
        Ok(index)
    }

    fn report_progress(&mut self) {
        if self.reported.elapsed() > REPORT_INTERVAL {
            tracing::info!("tokenized {} rows so far", HumanCount(self.summary.rows_read as u64));
            self.reported = Instant::now();
        }
    }
}
