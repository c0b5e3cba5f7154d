//! Files to rows, as a stream. Each row is read by itself, and remembers its line.

mod find;
mod json;
mod parquet;
mod plain;
mod stream;
mod table;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::find::expand;
use self::stream::Text;
pub use self::stream::{DataFile, Format};
use super::layout::columns::Columns;
use crate::config::Data;
use crate::error::{Error, Result};

/// About a million tokens. Tokenizing takes a hundred times a row's size in memory.
pub const MAX_ROW_BYTES: usize = 4 << 20;
const FORMATS: &str = "give JSON Lines (an object on each line), a JSON list of objects, or a .csv, .tsv, \
                       .parquet or .txt file";

/// Where a row is in its file. Both count from 1, and are 0 where they do not apply.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub line: u32,
    /// Its number in a Parquet file, or in a JSON list, which may be all on one line.
    pub item: u32,
}

#[derive(Debug, Clone)]
pub struct Location {
    pub(super) file: Arc<Path>,
    pub(super) position: Position,
}

impl Location {
    /// That of its file.
    pub(super) fn folder(&self) -> &Path {
        self.file.parent().unwrap_or(&self.file)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.file.display())?;
        match self.position {
            Position { line: 0, item: 0 } => Ok(()),
            Position { line, item: 0 } => write!(f, ":{line}"),
            Position { line: 0, item } => write!(f, " (row {item})"),
            Position { line, item } => write!(f, ":{line} (row {item})"),
        }
    }
}

#[derive(Clone)]
pub struct Row {
    pub location: Location,
    pub columns: Columns,
}

/// A row whose parsing may be left to another thread.
#[derive(Clone)]
pub enum Unparsed {
    Json(Vec<u8>),
    Columns(Columns),
    Broken(Error),
}

impl Unparsed {
    /// A JSON number keeps its spelling, as text, in the columns of which `is_text` holds.
    pub fn parse(self, is_text: impl Fn(&str) -> bool) -> Result<Columns> {
        match self {
            Self::Json(bytes) => json::parse(&bytes, is_text),
            Self::Columns(columns) => Ok(columns),
            Self::Broken(error) => Err(error),
        }
    }
}

pub struct Item {
    pub position: Position,
    pub row: Unparsed,
    /// About the memory that it takes.
    pub bytes: usize,
}

/// An error, unlike a broken row, leaves no way to tell where the next row starts.
pub type Items = Box<dyn Iterator<Item = Result<Item>>>;

/// What is to be said of a file, after its name.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Note {
    Info(String),
    Warning(String),
}

impl Note {
    pub fn log(&self, file: &DataFile) {
        match self {
            Self::Info(text) => tracing::info!("{}: {text}", file.path.display()),
            Self::Warning(text) => tracing::warn!("{}: {text}", file.path.display()),
        }
    }
}

/// `is_header` says whether a table's line has the names of columns that the run can use.
pub fn read(
    file: &DataFile,
    settings: &Data,
    is_header: &dyn Fn(&[String]) -> bool,
    notes: &mut Vec<Note>,
) -> Result<Items> {
    if file.format == Format::Parquet {
        return parquet::read(file);
    }
    let (text, names) = (Text::new(file, settings.encoding.as_deref(), notes)?, settings.columns.as_deref());
    match file.format {
        Format::Table(separator) => table::read(&text, separator, names, is_header, notes),
        // Spreadsheets save tables under this extension, and editors anything.
        Format::Plain if settings.sample_by.is_none() => match text.first_line()? {
            line if line.trim_start().starts_with("{\"") => json::read(&text),
            line if table::is_header_line(&line, is_header) || (names.is_some() && line.contains('\t')) => {
                table::read(&text, b'\t', names, is_header, notes)
            }
            _ => plain::read(&text, None),
        },
        Format::Plain => plain::read(&text, settings.sample_by),
        Format::Json | Format::Parquet => json::read(&text),
    }
}

pub fn no_rows(path: &Path) -> Error {
    Error::input(format!("{} has no rows", path.display()), FORMATS)
}

fn too_large() -> Error {
    let cause = format!("this row has more than {} MiB", MAX_ROW_BYTES >> 20);
    Error::input(cause, "split it, or look for a quote or a bracket that is not closed")
}

fn as_utf8(bytes: &[u8]) -> Result<&str> {
    let hint = "save the file as UTF-8, or name its encoding in `data.encoding`";
    str::from_utf8(bytes).map_err(|_| Error::input("this is not UTF-8 text", hint))
}
