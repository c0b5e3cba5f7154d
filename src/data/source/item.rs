//! What a file's reader yields for each row.

use super::json_row;
use super::row::{Columns, Position};
use crate::error::{Error, Result};

/// A row whose parsing may be left to another thread.
pub enum Unparsed {
    Json(Vec<u8>),
    Columns(Columns),
    Broken(Error),
}

impl Unparsed {
    /// In the columns for which `is_text` holds, a JSON number keeps its spelling, as text.
    pub fn parse(self, is_text: impl Fn(&str) -> bool) -> Result<Columns> {
        match self {
            Self::Json(bytes) => json_row::parse(&bytes, is_text),
            Self::Columns(columns) => Ok(columns),
            Self::Broken(error) => Err(error),
        }
    }
}

impl From<Result<Columns>> for Unparsed {
    fn from(read: Result<Columns>) -> Self {
        read.map_or_else(Self::Broken, Self::Columns)
    }
}

pub struct Item {
    pub position: Position,
    pub row: Unparsed,
    /// This is roughly the memory that the row takes.
    pub bytes: usize,
}

/// An error, unlike a broken row, leaves no way to tell where the next row starts.
pub type Items = Box<dyn Iterator<Item = Result<Item>>>;
