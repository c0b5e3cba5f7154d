//! Chooses the reader for a file.

use super::item::Items;
use super::row::Note;
use super::stream::{DataFile, Format};
use super::text::Text;
use super::{conll, json, parquet, plain, table};
use crate::config::{Data, SampleBy};
use crate::error::{Error, Result};

/// Like [`read`], for a caller that owes an output line to each input row: it also yields the blank rows of a table
/// or of text, so that the items' numbers have no gaps. Blank rows after the last row of data are not rows.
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
    let text = Text::new(file, settings.encoding.as_deref());
    // The columns are a fact that the publisher knows best, while what makes a row of text is the user's choice.
    let names = file.options.column_names.as_deref().or(settings.columns.as_deref());
    let sample_by = settings.sample_by.or(file.options.sample_by.as_deref().map(unit_named));
    match (file.format, sample_by) {
        (Format::Json | Format::Parquet, _) => json::read(&text),
        (Format::Table(separator), _) => table::read(&text, separator, names, is_header, notes),
        (Format::Conll, _) => conll::read(&text, names),
        (Format::Plain, Some(unit)) => plain::read(&text, unit),
        // Spreadsheets save tables under this extension, and editors save anything under it.
        (Format::Plain, None) => {
            let start = text.start()?;
            let first_line = start.lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
            if starts_as_json(&start) {
                json::read(&text)
            } else if table::has_header(&start, is_header) || (names.is_some() && first_line.contains('\t')) {
                table::read(&text, b'\t', names, is_header, notes)
            } else if table::has_tab_columns(&start) {
                Err(Error::input(
                    format!(
                        "{} has columns between tabs, but no header with known names",
                        file.path.display()
                    ),
                    "to read a table, give it the extension .tsv; to read each whole line as text, set \
                     `data.sample_by` to \"line\"",
                ))
            } else {
                plain::read(&text, SampleBy::Line)
            }
        }
    }
}

fn unit_named(name: &str) -> SampleBy {
    match name {
        "paragraph" => SampleBy::Paragraph,
        "document" => SampleBy::Document,
        _ => SampleBy::Line,
    }
}

fn starts_as_json(start: &str) -> bool {
    let marks: String = start.chars().filter(|character| !character.is_whitespace()).take(3).collect();
    marks.starts_with("{\"") || marks == "[{\""
}
