//! A table's text to records of cells, each with its line and its spelling.

use std::io::{self, BufRead, Read};
use std::path::Path;
use std::sync::Arc;

use csv::StringRecord;

use crate::data::source::limits::{Gap, MAX_ROW_BYTES, too_large};
use crate::data::source::row::{Location, as_utf8, is_blank};
use crate::data::source::text::{Text, read_error};
use crate::error::{Error, Result};
use crate::files::damaged;

pub struct Record {
    pub line: u32,
    /// Its row in a spreadsheet, where blank rows count too.
    pub sheet_row: u32,
    /// The record as the file has it, without its line break.
    pub source: String,
    pub cells: StringRecord,
}

/// How a record uses quotes, from the most regular way to the least.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quotes {
    /// Each quote is part of a quoted cell, as a CSV writer makes it.
    Regular,
    /// A cell that is not quoted has a quote in its text.
    Bare,
    /// A cell opens a quote and does not end with it.
    Unclosed,
}

impl Record {
    pub fn filled_cells(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    /// The `csv` crate has no strict mode: it reads `"a" b` as `a b`, and an open quote takes the rest of the file.
    /// Such a cell, quoted again, differs from its source.
    pub fn quotes(&self) -> Quotes {
        let mut quotes = Quotes::Regular;
        if !self.source.contains('"') {
            return quotes;
        }
        let mut rest = self.source.as_str();
        for cell in &self.cells {
            let mut len = cell.len();
            if rest.starts_with('"') {
                let requoted = format!("\"{}\"", cell.replace('"', "\"\""));
                if !rest.starts_with(&requoted) {
                    return Quotes::Unclosed;
                }
                len = requoted.len();
            } else if cell.contains('"') {
                quotes = Quotes::Bare;
            }
            // A separator of one byte follows the cell.
            rest = rest.get(len + 1..).unwrap_or_default();
        }
        quotes
    }
}

/// Keeps what the `csv` crate has read, which does not say how a record was spelt.
struct Recorder {
    input: Box<dyn BufRead>,
    kept: Vec<u8>,
}

impl Read for Recorder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.kept.len() > MAX_ROW_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let count = self.input.read(buffer)?;
        self.kept.extend(&buffer[..count]);
        Ok(count)
    }
}

/// Yields the records that are not blank.
pub struct Records {
    path: Arc<Path>,
    reader: csv::Reader<Recorder>,
    line: u32,
    sheet_row: u32,
}

impl Records {
    pub fn new(text: &Text, separator: u8, quoting: bool) -> Result<Self> {
        let recorder = Recorder { input: text.open()?, kept: Vec::new() };
        let mut builder = csv::ReaderBuilder::new();
        builder.has_headers(false).flexible(true).delimiter(separator).quoting(quoting);
        Ok(Self {
            path: text.file.path.clone(),
            reader: builder.from_reader(recorder),
            line: 1,
            sheet_row: 0,
        })
    }

    fn next_record(&mut self) -> Result<Option<Record>> {
        let mut cells = StringRecord::new();
        let mut gap = Gap::default();
        loop {
            let start = self.reader.position().byte();
            if !self.reader.read_record(&mut cells).map_err(|cause| self.explain(cause))? {
                return Ok(None);
            }
            let len = (self.reader.position().byte() - start) as usize;
            let kept = &mut self.reader.get_mut().kept;
            let read = as_utf8(&kept[..len])?;
            let source = read.trim_start_matches('\n');
            let empty_lines = len - source.len();
            let line = self.line.saturating_add(empty_lines as u32);
            self.line = line.saturating_add(source.matches('\n').count() as u32);
            self.sheet_row = self.sheet_row.saturating_add(empty_lines as u32 + 1);
            let source = source.strip_suffix('\n').unwrap_or(source).to_owned();
            kept.drain(..len);

            let at_line = |error: Error| error.at(Location::on_line(&self.path, line));
            if source.len() > MAX_ROW_BYTES {
                return Err(at_line(too_large()));
            }
            if !is_blank(cells.as_slice()) {
                gap.add(empty_lines, empty_lines).map_err(at_line)?;
                return Ok(Some(Record { line, sheet_row: self.sheet_row, source, cells }));
            }
            gap.add(empty_lines + 1, len).map_err(at_line)?;
        }
    }

    fn explain(&self, cause: csv::Error) -> Error {
        let kept = &self.reader.get_ref().kept;
        if kept.len() > MAX_ROW_BYTES {
            let empty_lines = kept.iter().take_while(|byte| **byte == b'\n').count();
            let error = Gap::default().add(empty_lines, empty_lines).err().unwrap_or_else(too_large);
            return error.at(Location::on_line(&self.path, self.line.saturating_add(empty_lines as u32)));
        }
        let message = cause.to_string();
        match cause.into_kind() {
            csv::ErrorKind::Io(cause) => read_error(&self.path, cause),
            _ => damaged(&self.path, message),
        }
    }
}

impl Iterator for Records {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Result<Record>> {
        self.next_record().transpose()
    }
}
