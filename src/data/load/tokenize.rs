//! Streams files through the tokenizer into a store, a chunk of rows at a time on all threads.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use indicatif::HumanCount;
use rayon::prelude::*;
use serde_json::json;

use super::mixture::{OpenSource, files_of};
use super::prepare::{Prepared, Preparer, Purpose};
use crate::config::{Data, Files, HoldOutBy};
use crate::data::check::{Finding, RowId};
use crate::data::example::Extra;
use crate::data::layout::{Label, Layout, labels};
use crate::data::source::{self, DataFile, Item, Items, Location, Note, Row};
use crate::data::store::{Entry, Examples, Summary, Writer, cache};
use crate::error::{Error, Result};
use crate::files;

const CHUNK_BYTES: usize = 1 << 20;
const CHUNK_ROWS: usize = 2048;
/// A file's report names no more of its columns.
const MOST_COLUMNS: usize = 100;
const PROBED_ROWS: usize = 64;
const REPORT_INTERVAL: Duration = Duration::from_secs(10);

/// The rows of `sources` that are kept, from the cache if they are there.
pub fn tokenize(preparer: &Preparer, sources: &[OpenSource], purpose: Purpose) -> Result<Examples> {
    let fill = |output: &mut dyn Write, place: &Path| {
        let mut builder = StoreBuilder {
            preparer,
            purpose,
            writer: Writer::new(output),
            place,
            summary: Summary::default(),
            labels: HashMap::new(),
            reported: Instant::now(),
        };
        for source in sources {
            builder.preparer = source.preparer_or(preparer);
            builder.add_source(source)?;
        }
        builder.writer.finish(builder.summary).map_err(|cause| cache::unwritable(place, cause))?;
        Ok(())
    };
    let key = if purpose == Purpose::Probing { None } else { cache_key(preparer, sources, purpose)? };
    let store = match key {
        Some(key) => cache::entry(key, &fill)?,
        None => cache::in_memory(&fill)?,
    };
    if purpose != Purpose::Probing {
        for ((_, file), notes) in files_of(sources).zip(&store.summary.notes) {
            log(notes, file);
        }
    }
    Ok(Examples::new(store, files_of(sources).map(|(_, file)| file.path.clone()).collect()))
}

fn log(notes: &[Note], file: &DataFile) {
    for note in notes {
        note.log(&file.path);
    }
}

/// Small data has no key, and neither have pages, whose boxes depend on their images.
fn cache_key(preparer: &Preparer, sources: &[OpenSource], purpose: Purpose) -> Result<Option<u128>> {
    let mut contents = Vec::new();
    let mut bytes = 0;
    for (source, file) in files_of(sources) {
        let raw = file.raw()?;
        let unreadable = |cause| Error::unreadable(&file.path, cause);
        bytes += raw.metadata().map_err(unreadable)?.len();
        let checksum = files::checksum(raw).map_err(unreadable)?;
        // `max_rows` counts through a source's files, so it matters where each source starts.
        let limit = (source.max_rows, source.files.len());
        contents.push(json!([file.reading(), checksum, limit, row_settings(source.preparer_or(preparer))]));
    }
    if bytes < cache::MIN_CACHED_BYTES || preparer.reader.of_pages {
        return Ok(None);
    }
    // Another build of this program may tokenize otherwise.
    let program = std::env::current_exe().and_then(std::fs::metadata).ok();
    let program = program.map(|file| (file.len(), file.modified().ok()));
    let key = json!([
        env!("CARGO_PKG_VERSION"),
        program,
        contents,
        preparer.reader.task,
        preparer.reader.kind,
        preparer.model.sentences,
        preparer.model.family.model_type,
        preparer.model.vocabulary,
        preparer.model.context_length(),
        preparer.tokenizer.identity()?,
        purpose as u8
    ]);
    Ok(Some(xxhash_rust::xxh3::xxh3_128(key.to_string().as_bytes())))
}

/// The settings that a row's tokens may depend on.
fn row_settings(preparer: &Preparer) -> Data {
    Data {
        train: Files::default(),
        eval: Files::default(),
        eval_fraction: None,
        hold_out_by: HoldOutBy::default(),
        pack_length: None,
        chat_template: None,
        ..preparer.data.clone()
    }
}

fn next_chunk(items: &mut Items) -> Result<Vec<Item>> {
    let mut chunk = Vec::new();
    let mut bytes = 0;
    while bytes < CHUNK_BYTES && chunk.len() < CHUNK_ROWS {
        let Some(item) = items.next().transpose()? else { break };
        bytes += item.bytes;
        chunk.push(item);
    }
    Ok(chunk)
}

struct StoreBuilder<'a, W> {
    preparer: &'a Preparer<'a>,
    purpose: Purpose,
    writer: Writer<W>,
    /// Errors name this as the place that is written to.
    place: &'a Path,
    summary: Summary,
    /// The index of each of the summary's labels.
    labels: HashMap<Label, u32>,
    reported: Instant,
}

impl<W: Write> StoreBuilder<'_, W> {
    fn add_source(&mut self, source: &OpenSource) -> Result<()> {
        let mut rows_left = if self.purpose == Purpose::Probing { PROBED_ROWS } else { source.max_rows };
        for file in &source.files {
            let mut notes = Vec::new();
            if rows_left > 0 {
                // How the file was read may be why a row fails.
                rows_left -= self.add_file(file, rows_left, &mut notes).inspect_err(|_| log(&notes, file))?;
                if rows_left == 0 {
                    notes.push(Note::Info(format!("`max_rows` ends the source at {} rows", source.max_rows)));
                }
            }
            self.summary.notes.push(notes);
        }
        Ok(())
    }

    /// Returns how many rows it has read.
    fn add_file(&mut self, file: &DataFile, max_rows: usize, notes: &mut Vec<Note>) -> Result<usize> {
        let Self { preparer, purpose, .. } = *self;
        let number = self.summary.notes.len() as u32;
        let reader = &preparer.reader;
        let items = source::read(file, &preparer.data, &|names| reader.is_header(names), notes)?;
        let mut items: Items = Box::new(items.take(max_rows));
        let path = &file.path;
        let locate = |position| Location { file: path.clone(), position };
        let parse = |item: Item| -> Result<Row> {
            let columns = item.row.parse(|name| !reader.computes_with(name))?;
            Ok(Row { location: locate(item.position), columns: reader.normalize_names(columns)? })
        };
        let mut first: Option<(Layout, Row)> = None;
        let mut column_names = BTreeSet::new();
        let mut rows = 0;
        loop {
            let chunk = next_chunk(&mut items)?;
            if chunk.is_empty() {
                break;
            }
            rows += chunk.len();
            let parsed: Vec<_> = chunk.into_par_iter().map(|item| (item.position, parse(item))).collect();
            for row in parsed.iter().filter_map(|(_, row)| row.as_ref().ok()) {
                // A broken first row that is not skipped is the error to report, whatever the next row's layout.
                if first.is_none() && (self.skips_broken_rows() || parsed[0].1.is_ok()) {
                    first = Some((reader.recognize(row)?, row.clone()));
                }
                for name in row.columns.keys() {
                    if column_names.len() < MOST_COLUMNS && !column_names.contains(name) {
                        column_names.insert(name.clone());
                    }
                }
            }
            let layout = first.as_ref().map_or(Layout::Templates, |(layout, _)| *layout);
            let prepare = |row: Row| -> Result<Prepared> {
                let prepared = preparer.prepare(layout, &row, purpose)?;
                if let Some((_, first)) = &first {
                    reader.check_like_first(&row, layout, first)?;
                }
                Ok(prepared)
            };
            let prepared: Vec<_> =
                parsed.into_par_iter().map(|(position, row)| (position, row.and_then(prepare))).collect();
            for (position, row) in prepared {
                match self.add_row(row, (number, position)) {
                    Err(error) if error.is_bad_input() => return Err(error.at(locate(position))),
                    added => added?,
                }
            }
            self.report_progress();
        }
        if rows == 0 {
            return Err(source::no_rows(path));
        }
        if let Some((layout, first)) = &first {
            notes.extend(reader.describe(*layout, first, &column_names, rows));
        }
        Ok(rows)
    }

    fn skips_broken_rows(&self) -> bool {
        self.preparer.data.skip_bad_rows && self.purpose != Purpose::Predicting
    }

    fn add_row(&mut self, row: Result<Prepared>, row_id: RowId) -> Result<()> {
        self.summary.rows_read += 1;
        let mut row = match row {
            Err(error) if error.is_bad_input() && self.skips_broken_rows() => {
                self.summary.findings.note(Finding::Broken, row_id, Some(error.cause().to_owned()));
                return Ok(());
            }
            row => row?,
        };
        if let Some(outcome) = row.outcome {
            self.summary.findings.note(outcome, row_id, None);
        }
        self.summary.lost_tokens += row.lost as u64;
        let longest = row.example.longest();
        let is_beyond_positions = row.is_kept() && longest > self.preparer.model.context_length();
        if row.outcome == Some(Finding::Unfit) || is_beyond_positions {
            self.summary.longest_unfit = self.summary.longest_unfit.max(row.whole_len);
        }
        if !row.is_kept() {
            return Ok(());
        }
        for (finding, detail) in row.remarks {
            self.summary.findings.note(finding, row_id, detail);
        }
        // The hashes are taken before the labels are numbered, because the numbers differ from one set of files to
        // the next.
        let of_labels = row.labels.iter().fold(0, |hash: u64, label| hash.rotate_left(7) ^ label.checksum());
        let hash = row.example.hash() ^ of_labels;
        let hashes = Vec::from_iter(row.continuations.iter().map(|piece| piece.hash() ^ of_labels));
        if !row.labels.is_empty() {
            let indices: Vec<u32> =
                row.labels.into_iter().map(|label| self.index_of(label, row_id)).collect::<Result<_>>()?;
            for example in [&mut row.example].into_iter().chain(&mut row.continuations) {
                if let Extra::Class { target, .. } = &mut example.extra {
                    target.renumber(|own| indices[own as usize]);
                }
            }
        }
        let summary = &mut self.summary;
        summary.prompting.add_row(row.prompting);
        summary.longest = summary.longest.max(longest);
        summary.split_rows += usize::from(!row.continuations.is_empty());

        let (file, _) = row_id;
        let unwritable = |cause| cache::unwritable(self.place, cause);
        let mut entry = Entry::new(hash, row.prompts);
        entry.lost = row.lost as u32;
        self.writer.push(&row.example, entry, file).map_err(unwritable)?;
        for (piece, hash) in row.continuations.iter().zip(hashes) {
            let mut entry = Entry::new(hash, row.prompts);
            entry.continues = true;
            self.writer.push(piece, entry, file).map_err(unwritable)?;
        }
        Ok(())
    }

    fn index_of(&mut self, label: Label, row_id: RowId) -> Result<u32> {
        let next = self.labels.len() as u32;
        let index = *self.labels.entry(label.clone()).or_insert(next);
        if index == next {
            self.summary.labels.push((label, row_id));
        }
        if index > labels::MAX_CLASSES {
            return Err(labels::not_classes(format!(
                "there are more than {} different labels",
                labels::MAX_CLASSES
            )));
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
