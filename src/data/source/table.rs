//! CSV and TSV files to rows. Every cell stays the text that it is.

use std::io::{self, BufRead, Read};
use std::path::Path;
use std::sync::Arc;

use super::item::{Item, Items, Unparsed};
use super::row::{Columns, Location, MAX_ROW_BYTES, Note, Position, as_utf8, too_large};
use super::stream::Text;
use crate::error::{Error, Result, quoted};
use crate::files::damaged;

/// In much of the world, spreadsheets write semicolons.
const SEPARATORS: [u8; 4] = *b",;\t|";
/// The header is looked for among this many lines that are not blank.
const HEAD_LINES: usize = 20;

struct Record {
    line: u32,
    /// Its row in a spreadsheet, where blank rows count too.
    sheet_row: u32,
    /// The record as the file has it, without its line break.
    source: Vec<u8>,
    cells: Vec<String>,
    quotes: Quotes,
}

/// How a record uses quotes, from the most regular way to the least.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Quotes {
    /// Each quote is part of a quoted cell, as a CSV writer makes it.
    Regular,
    /// A cell that is not quoted has a quote in its text.
    Bare,
    /// A cell opens a quote and does not end with it.
    Unclosed,
}

impl Quotes {
    /// The `csv` crate has no strict mode: it reads `"a" b` as `a b`, and an open quote takes the rest of the file.
    /// Such a cell, quoted again, differs from its `source`.
    fn of(source: &[u8], cells: &[String]) -> Self {
        if !source.contains(&b'"') {
            return Self::Regular;
        }
        let source = String::from_utf8_lossy(source);
        let mut rest = &*source;
        let mut quotes = Self::Regular;
        for cell in cells {
            let mut len = cell.len();
            if rest.starts_with('"') {
                let requoted = format!("\"{}\"", cell.replace('"', "\"\""));
                if !rest.starts_with(&requoted) {
                    return Self::Unclosed;
                }
                len = requoted.len();
            } else if cell.contains('"') {
                quotes = Self::Bare;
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
struct Records {
    path: Arc<Path>,
    reader: csv::Reader<Recorder>,
    line: u32,
    sheet_row: u32,
}

impl Records {
    fn new(text: &Text, separator: u8, quoting: bool) -> Result<Self> {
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
}

impl Iterator for Records {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Result<Record>> {
        let mut cells = csv::ByteRecord::new();
        loop {
            let start = self.reader.position().byte();
            match self.reader.read_byte_record(&mut cells) {
                Ok(true) => {}
                Ok(false) => return None,
                Err(_) if self.reader.get_ref().kept.len() > MAX_ROW_BYTES => {
                    return Some(Err(too_large().at(Location::on_line(&self.path, self.line))));
                }
                Err(cause) => return Some(Err(damaged(&self.path, cause))),
            }
            let len = (self.reader.position().byte() - start) as usize;
            let read: Vec<u8> = self.reader.get_mut().kept.drain(..len).collect();
            let blank_lines = read.iter().take_while(|byte| **byte == b'\n').count();
            let line = self.line.saturating_add(blank_lines as u32);
            self.line = self.line.saturating_add(read.iter().filter(|byte| **byte == b'\n').count() as u32);
            self.sheet_row = self.sheet_row.saturating_add(blank_lines as u32 + 1);
            let cells: Vec<String> = cells.iter().map(|cell| String::from_utf8_lossy(cell).into()).collect();
            if cells.iter().any(|cell| !cell.trim().is_empty() && cell != "\x1a") {
                let source = &read[blank_lines..];
                let source = source.strip_suffix(b"\n").unwrap_or(source).to_vec();
                let quotes = Quotes::of(&source, &cells);
                return Some(Ok(Record { line, sheet_row: self.sheet_row, source, cells, quotes }));
            }
        }
    }
}

/// Whether a line of a `.txt` file is that of a table's header.
pub fn is_header_line(line: &str, is_header: &dyn Fn(&[String]) -> bool) -> bool {
    SEPARATORS.into_iter().any(|separator| {
        let cells: Vec<String> =
            line.split(char::from(separator)).map(|cell| cell.trim_matches('"').into()).collect();
        cells.len() > 1 && is_header(&cells)
    })
}

/// `names` are those of a file that has no header.
pub fn read(
    text: &Text,
    promised: u8,
    names: Option<&[String]>,
    is_header: &dyn Fn(&[String]) -> bool,
    notes: &mut Vec<Note>,
) -> Result<Items> {
    let (separator, first_line) = find_start(text, promised, names, is_header)?;
    let from_start = |quoting| -> Result<_> {
        let is_title = move |record: &Result<Record>| record.as_ref().is_ok_and(|one| one.line < first_line);
        Ok(Records::new(text, separator, quoting)?.skip_while(is_title))
    };
    let quoting = separator != b'\t' || is_quoted(from_start(true)?);
    if quoting && separator == b'\t' {
        notes.push(Note::Info("cells are read as quoted, the way spreadsheets write them".to_owned()));
    }
    if names.is_none()
        && let Some(Ok(title)) = Records::new(text, separator, quoting)?.next()
        && title.line < first_line
    {
        let title = String::from_utf8_lossy(&title.source);
        notes.push(Note::Warning(format!(
            "the header is on line {first_line}; what is above is left out: {title:.60}"
        )));
    }
    let path = text.file.path.clone();
    let mut records = from_start(quoting)?;
    let header = match names {
        Some(names) => Header { names: names.to_vec(), is_spaced: false, sheet_row: 0 },
        None => match records.next().transpose()? {
            Some(first) => {
                Header::of(&first).map_err(|error| error.at(Location::on_line(&path, first.line)))?
            }
            None => return Ok(Box::new(std::iter::empty())),
        },
    };
    Ok(Box::new(records.map(move |record| {
        let record = record?;
        let position = Position { line: record.line, item: 0 };
        let number = record.sheet_row - header.sheet_row;
        let bytes = record.source.len();
        if !quoting || record.quotes != Quotes::Unclosed {
            return Ok(Item::new(position, number, header.columns_of(record).into(), bytes));
        }
        let hint = "put the whole cell in double quotes, and double each one inside it";
        let error = Error::input("a cell opens a quote and does not end with it", hint);
        // A quote that stays open across lines may have swallowed any number of rows.
        if record.source.contains(&b'\n') {
            return Err(error.at(Location::on_line(&path, record.line)));
        }
        Ok(Item::new(position, number, Unparsed::Broken(error), bytes))
    })))
}

/// Finds the separator, and the line of the header or of the first row.
fn find_start(
    text: &Text,
    promised: u8,
    names: Option<&[String]>,
    is_header: &dyn Fn(&[String]) -> bool,
) -> Result<(u8, u32)> {
    let mut head = Vec::new();
    for separator in [promised].into_iter().chain(SEPARATORS) {
        let records = Records::new(text, separator, true)?.take(if names.is_some() { 1 } else { HEAD_LINES });
        head.extend(records.map_while(Result::ok).map(|record| (separator, record)));
    }
    head.sort_by_key(|(_, record)| record.line);
    // A line as full as this one above it is no title.
    let is_below_row = |separator: u8, record: &Record| {
        let mut above = head.iter().filter(|(other, one)| *other == separator && one.line < record.line);
        above.any(|(_, one)| one.cells.iter().filter(|cell| !cell.is_empty()).count() == record.cells.len())
    };
    let find = |fits: &dyn Fn(&[String]) -> bool| {
        head.iter().find(|(separator, record)| fits(&record.cells) && !is_below_row(*separator, record))
    };
    let found = match names {
        Some(names) => find(&|cells| cells.len() == names.len()),
        None => find(is_header)
            .or_else(|| find(&|cells| cells.iter().filter(|cell| !cell.is_empty()).count() > 1)),
    };
    Ok(found.map_or((promised, 0), |(separator, record)| (*separator, record.line)))
}

struct Header {
    names: Vec<String>,
    /// Whether a space follows each separator, as people type it.
    is_spaced: bool,
    /// This is 0 where the file has no header.
    sheet_row: u32,
}

impl Header {
    fn of(record: &Record) -> Result<Self> {
        as_utf8(&record.source)?;
        let names: Vec<String> = record.cells.iter().map(|name| name.trim().to_owned()).collect();
        let mut seen = std::collections::BTreeSet::new();
        if let Some(name) = names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
            let hint =
                "give each column a name of its own; `data.columns` names those of a file with no header";
            return Err(Error::input(format!("two columns are named `{name}`"), hint));
        }
        let is_spaced =
            !record.cells[0].starts_with(' ') && record.cells[1..].iter().all(|name| name.starts_with(' '));
        Ok(Self { names, is_spaced, sheet_row: record.sheet_row })
    }

    /// A column without a name, such as the index that pandas writes, is left out.
    fn columns_of(&self, Record { source, mut cells, .. }: Record) -> Result<Columns> {
        as_utf8(&source)?;
        while cells.len() > self.names.len() && cells.last().is_some_and(String::is_empty) {
            cells.pop();
        }
        let named = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        if !(named..=self.names.len()).contains(&cells.len()) {
            if source.starts_with(b"```") {
                return Err(Error::input("this line is a Markdown fence, not a row", "delete it"));
            }
            let cause =
                format!("this row has {} cells, but the columns are {}", cells.len(), quoted(&self.names));
            let hint = "put a cell that holds the separator in double quotes; the first line must name the \
                        columns, unless `data.columns` does";
            return Err(Error::input(cause, hint));
        }
        if cells.iter().zip(&self.names).all(|(cell, name)| cell.trim().eq_ignore_ascii_case(name)) {
            let hint = "remove the line; `data.columns` is only for a file that has no header";
            return Err(Error::input("this row repeats the names of the columns", hint));
        }
        for cell in cells[1..].iter_mut().filter(|cell| self.is_spaced && cell.starts_with(' ')) {
            cell.remove(0);
            if cell.starts_with('"') {
                return Err(Error::input("a space comes before a cell's opening quote", "remove the space"));
            }
        }
        let cells = self.names.iter().zip(cells).filter(|(name, _)| !name.is_empty());
        Ok(cells.map(|(name, cell)| (name.clone(), cell.into())).collect())
    }
}

/// In TSV a quote is text, as in GLUE's files. A writer that quotes shows itself: it leaves no quote bare,
/// and quotes the cells that need it, or some on every line.
fn is_quoted(records: impl Iterator<Item = Result<Record>>) -> bool {
    let mut count = 0;
    let mut quotes_all = true;
    let mut needs_quotes = false;
    for record in records {
        let record = match record {
            Ok(record) if record.quotes == Quotes::Regular => record,
            _ => return false,
        };
        count += 1;
        quotes_all &= record.source.contains(&b'"');
        needs_quotes |= record.cells.iter().any(|cell| cell.contains(['"', '\t', '\n']));
    }
    needs_quotes || (quotes_all && count > 1)
}
