//! CSV and TSV files to rows. Every cell stays the text that it is.

use std::path::Path;

use fancy_regex::Regex;

use super::columns::Columns;
use crate::error::{Error, Result, quoted};
use crate::files::line_at;

struct Record<'a> {
    line: usize,
    /// As the file has it, without its line break.
    source: &'a str,
    cells: Vec<String>,
}

/// The separator that a file's extension promises, if it is a table's.
pub fn separator_of(path: &Path) -> Option<u8> {
    match path.extension()?.to_str()?.to_lowercase().as_str() {
        "csv" => Some(b','),
        "tsv" => Some(b'\t'),
        _ => None,
    }
}

/// Each row with its line. `names` are those of a file that has no header.
pub fn read(
    path: &Path,
    text: &str,
    promised: u8,
    names: Option<&[String]>,
) -> Result<Vec<(usize, Columns)>> {
    let at = |record: &Record, error: Error| error.at(format_args!("{}:{}", path.display(), record.line));
    let separator = separator_in(text, promised, names);
    let mut records = split(text, separator, true)?;
    if separator != b'\t' {
        let grammar = grammar(separator, true)?;
        if let Some(broken) = records.iter().find(|record| !record.obeys(&grammar)) {
            let hint = "put the whole cell in double quotes, and double each one inside it";
            return Err(at(broken, Error::input("a cell opens a quote and does not end with it", hint)));
        }
    } else if is_quoted(&records)? {
        tracing::info!("{}: cells are read as quoted, the way spreadsheets write them", path.display());
    } else {
        records = split(text, separator, false)?;
    }
    let Some(first) = records.first() else { return Ok(Vec::new()) };
    let header: Vec<&str> = names.unwrap_or(&first.cells).iter().map(|name| name.trim()).collect();
    if let Some(name) = repeated(header.iter().copied().filter(|name| !name.is_empty())) {
        let hint = "give each column a name of its own; `data.columns` names those of a file with no header";
        return Err(at(first, Error::input(format!("two columns are named `{name}`"), hint)));
    }
    let rows = records.iter().skip(usize::from(names.is_none()));
    rows.map(|record| Ok((record.line, record.named(&header).map_err(|error| at(record, error))?))).collect()
}

fn repeated<'a>(mut names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let mut seen = std::collections::BTreeSet::new();
    names.find(|name| !seen.insert(*name))
}

impl Record<'_> {
    fn obeys(&self, grammar: &Regex) -> bool {
        !self.source.contains('"') || grammar.is_match(self.source).unwrap_or(false)
    }

    /// A column without a name, such as the index that pandas writes, is left out.
    fn named(&self, header: &[&str]) -> Result<Columns> {
        if self.cells.len() != header.len() {
            let cause =
                format!("this row has {} cells, but the columns are {}", self.cells.len(), quoted(header));
            let hint = "put a cell that holds the separator in double quotes; the first line must name the \
                        columns, unless `data.columns` does";
            return Err(Error::input(cause, hint));
        }
        if self.cells.iter().zip(header).all(|(cell, name)| cell.trim().eq_ignore_ascii_case(name)) {
            let hint = "remove the line; `data.columns` is only for a file that has no header";
            return Err(Error::input("this row repeats the names of the columns", hint));
        }
        let cells = header.iter().zip(&self.cells).filter(|(name, _)| !name.is_empty());
        Ok(cells.map(|(name, cell)| ((*name).to_owned(), cell.as_str().into())).collect())
    }
}

fn reader(text: &str, separator: u8, quoting: bool) -> csv::Reader<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(separator).quoting(quoting);
    builder.from_reader(text.as_bytes())
}

/// The first that splits the first line as it should: in much of the world, spreadsheets write semicolons.
fn separator_in(text: &str, promised: u8, names: Option<&[String]>) -> u8 {
    let fits = |separator: &u8| {
        let first = reader(text, *separator, true).into_records().next().and_then(Result::ok);
        first.is_some_and(|first| names.map_or(first.len() > 1, |names| first.len() == names.len()))
    };
    [promised, b';', b'\t'].into_iter().find(fits).unwrap_or(promised)
}

/// The records that are not blank.
fn split(text: &str, separator: u8, quoting: bool) -> Result<Vec<Record<'_>>> {
    const BREAKS: [char; 2] = ['\r', '\n'];
    let (mut reader, mut cells) = (reader(text, separator, quoting), csv::StringRecord::new());
    let (mut records, mut start, mut line) = (Vec::new(), 0, 1);
    while reader.read_record(&mut cells).map_err(Error::failure)? {
        let end = reader.position().byte() as usize;
        let read = &text[start..end];
        if cells.iter().any(|cell| !cell.trim().is_empty()) {
            records.push(Record {
                line: line + line_at(read, read.len() - read.trim_start_matches(BREAKS).len()) - 1,
                source: read.trim_matches(BREAKS),
                cells: cells.iter().map(str::to_owned).collect(),
            });
        }
        (start, line) = (end, line + line_at(read, read.len()) - 1);
    }
    Ok(records)
}

/// A record whose quotes are in order; the `csv` crate takes any. `bare` allows them inside a plain cell.
fn grammar(separator: u8, bare: bool) -> Result<Regex> {
    let (separator, quote) = (char::from(separator), if bare { "" } else { "\"" });
    let cell = format!(r#"(?:"(?:[^"]|"")*"|[^"{separator}][^{quote}{separator}]*)?"#);
    Regex::new(&format!("^{cell}(?:{separator}{cell})*$")).map_err(Error::failure)
}

/// In TSV a quote is text, as in GLUE's files. A writer that quotes shows itself: it leaves no quote bare,
/// and quotes the cells that need it, or some on every line.
fn is_quoted(records: &[Record]) -> Result<bool> {
    let grammar = grammar(b'\t', false)?;
    let needs_quotes = |cell: &String| cell.contains(['"', '\t', '\n']);
    let quotes_all = records.iter().all(|record| record.source.contains('"')) && records.len() > 1;
    Ok(records.iter().all(|record| record.obeys(&grammar))
        && (quotes_all || records.iter().flat_map(|record| &record.cells).any(needs_quotes)))
}
