//! A row, its place in its file, and what all formats have to say about rows.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::{Error, Result};

pub const FORMATS: &str = "give JSON Lines (an object on each line), a JSON list of objects, or a .csv, .tsv, \
                           .parquet or .txt file";

pub type Columns = Map<String, Value>;

/// Where a row is in its file. Both numbers count from 1, and are 0 where they do not apply.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub line: u32,
    /// The row's number in a Parquet file, or in a JSON list, which may be all on one line.
    pub item: u32,
}

#[derive(Debug, Clone)]
pub struct Location {
    pub file: Arc<Path>,
    pub position: Position,
}

impl Location {
    pub fn on_line(file: &Arc<Path>, line: u32) -> Self {
        Self { file: file.clone(), position: Position { line, item: 0 } }
    }

    /// The folder that holds the row's file.
    pub fn folder(&self) -> &Path {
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

/// A message about a file, which is logged after the file's name.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Note {
    Info(String),
    Warning(String),
}

impl Note {
    pub fn log(&self, path: &Path) {
        match self {
            Self::Info(text) => tracing::info!("{}: {text}", path.display()),
            Self::Warning(text) => tracing::warn!("{}: {text}", path.display()),
        }
    }
}

pub fn no_rows(path: &Path) -> Error {
    Error::input(format!("{} has no rows", path.display()), FORMATS)
}

/// The byte-order mark of a file that was appended, and the byte with which DOS ends a file, are no text either.
pub fn is_blank(text: &str) -> bool {
    text.chars().all(|character| character.is_whitespace() || matches!(character, '\u{feff}' | '\x1a'))
}

/// A row is a part of decoded text, and so this holds unless it was cut inside a character.
pub fn as_utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| Error::input("this row has part of a character", FORMATS))
}
