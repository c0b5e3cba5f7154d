//! CSV and TSV files to rows. Every cell stays the text that it is.

mod header;
mod records;
mod start;

use std::iter::Peekable;
use std::path::Path;
use std::sync::Arc;

use self::header::Header;
use self::records::{Quotes, Record, Records};
use self::start::{IsHeader, Start};
pub use self::start::{has_header, has_tab_columns};
use super::item::{Item, Items};
use super::row::{Location, Note, Position};
use super::text::Text;
use crate::error::{Error, Result};

/// `promised` is the separator that the file's name promises, and `names` are those of a file that has no header.
pub fn read(
    text: &Text,
    promised: u8,
    names: Option<&[String]>,
    is_header: IsHeader,
    notes: &mut Vec<Note>,
) -> Result<Items> {
    let path = text.file.path.clone();
    let options = &text.file.options;
    if options.has_no_header && names.is_none() {
        let cause = format!("{} has no header, as its data set's card says", path.display());
        return Err(Error::input(cause, "name its columns in `data.columns`"));
    }
    let Start { separator, line: first_line } = start::find(text, promised, names, is_header, notes)?;
    let from_start = |quoting| -> Result<_> {
        let is_title = move |record: &Result<Record>| record.as_ref().is_ok_and(|one| one.line < first_line);
        Ok(Records::new(text, separator, quoting)?.skip_while(is_title))
    };
    let quoting = match options.quoting {
        Some(quoting) => quoting,
        None => separator != b'\t' || is_quoted(from_start(true)?),
    };
    if quoting && separator == b'\t' {
        notes.push(Note::Info("cells are read as quoted, the way spreadsheets write them".to_owned()));
    }
    let mut records = from_start(quoting)?;
    let mut header = match names {
        Some(names) => Header::named(names),
        None => {
            let Some(first) = records.next().transpose()? else { return Ok(Box::new(std::iter::empty())) };
            let at_line = |error: Error| error.at(Location::on_line(&path, first.line));
            if quoting && first.quotes() == Quotes::Unclosed {
                return Err(at_line(unclosed_quote()));
            }
            Header::of(&first).map_err(at_line)?
        }
    };
    header.learn_padding(&start::head_of(from_start(quoting)?.skip(usize::from(names.is_none()))));
    let mut rows = Rows { path, records: records.peekable(), header, quoting };
    Ok(Box::new(std::iter::from_fn(move || rows.next_row().transpose())))
}

struct Rows<R: Iterator> {
    path: Arc<Path>,
    records: Peekable<R>,
    header: Header,
    quoting: bool,
}

impl<R: Iterator<Item = Result<Record>>> Rows<R> {
    fn next_row(&mut self) -> Result<Option<Item>> {
        let Some(record) = self.records.next().transpose()? else { return Ok(None) };
        let row = if self.quoting && record.quotes() == Quotes::Unclosed {
            // A quote that stays open across lines may have swallowed any number of rows.
            if record.source.contains('\n') {
                return Err(unclosed_quote().at(Location::on_line(&self.path, record.line)));
            }
            Err(unclosed_quote())
        } else if is_total(&record) && self.records.peek().is_none() {
            let hint = "delete it; if it is data, move it above another row";
            Err(Error::input("this last row looks like a spreadsheet's total", hint))
        } else {
            self.header.columns_of(&record)
        };
        let position = Position { line: record.line, item: 0 };
        let number = record.sheet_row - self.header.sheet_row;
        Ok(Some(Item::new(position, number, row.into(), record.source.len())))
    }
}

/// Whether a record is a word such as `Total`, and then only numbers and empty cells.
fn is_total(record: &Record) -> bool {
    let mut filled = record.cells.iter().map(str::trim).filter(|cell| !cell.is_empty());
    let first = filled.next().unwrap_or_default().trim_end_matches(':');
    let is_word =
        ["total", "totals", "grand total", "sum"].iter().any(|word| first.eq_ignore_ascii_case(word));
    is_word && record.cells.len() > 1 && filled.all(|cell| !cell.contains(char::is_alphabetic))
}

fn unclosed_quote() -> Error {
    let hint = "put the whole cell in double quotes, and double each one inside it";
    Error::input("a cell opens a quote and does not end with it", hint)
}

/// In TSV a quote is text, as in GLUE's files. A writer that quotes shows itself: it leaves no quote bare,
/// and quotes the cells that need it, or some on every line.
fn is_quoted(records: impl Iterator<Item = Result<Record>>) -> bool {
    let mut count = 0;
    let mut quotes_all = true;
    let mut needs_quotes = false;
    for record in records {
        let record = match record {
            Ok(record) if record.quotes() == Quotes::Regular => record,
            _ => return false,
        };
        count += 1;
        quotes_all &= record.source.contains('"');
        needs_quotes |= record.cells.as_slice().contains(['"', '\t', '\n']);
    }
    needs_quotes || (quotes_all && count > 1)
}
