//! Chooses the reader for a file.

use super::item::Items;
use super::row::Note;
use super::stream::{DataFile, Format, Text};
use super::{json, parquet, plain, table};
use crate::config::Data;
use crate::error::Result;

/// Like [`read`], for a caller that owes an output line to each input row: it also yields the blank rows of a table
/// or of text, so that the items' numbers have no gaps. Blank rows after the last row of data are not rows.
#[allow(dead_code)]
pub fn read_with_blank_rows(
    file: &DataFile,
    settings: &Data,
    is_header: &dyn Fn(&[String]) -> bool,
    notes: &mut Vec<Note>,
) -> Result<Items> {
    let mut items = read(file, settings, is_header, notes)?.peekable();
    let mut number = 0u32;
    Ok(Box::new(std::iter::from_fn(move || {
        number = number.saturating_add(1);
        match items.peek()? {
            Ok(next) if next.number > number => Some(Ok(next.blank_above(number))),
            _ => items.next(),
        }
    })))
}

/// Yields the rows that are not blank. `is_header` says whether a table's line has the names of columns that the run can use.
pub fn read(
    file: &DataFile,
    settings: &Data,
    is_header: &dyn Fn(&[String]) -> bool,
    notes: &mut Vec<Note>,
) -> Result<Items> {
    if file.format == Format::Parquet {
        return parquet::read(file);
    }
    let text = Text::new(file, settings.encoding.as_deref(), notes)?;
    let names = settings.columns.as_deref();
    match file.format {
        Format::Table(separator) => table::read(&text, separator, names, is_header, notes),
        // Spreadsheets save tables under this extension, and editors save anything under it.
        Format::Plain if settings.sample_by.is_none() => {
            let line = text.first_line()?;
            if line.trim_start().starts_with("{\"") {
                json::read(&text)
            } else if table::is_header_line(&line, is_header) || (names.is_some() && line.contains('\t')) {
                table::read(&text, b'\t', names, is_header, notes)
            } else {
                plain::read(&text, None)
            }
        }
        Format::Plain => plain::read(&text, settings.sample_by),
        Format::Json | Format::Parquet => json::read(&text),
    }
}
