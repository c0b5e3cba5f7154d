//! What a file's reader yields for each row.

use super::json_row;
use super::row::{Columns, Position};
use crate::error::{Error, Result};

/// A row whose parsing may be left to another thread.
#[derive(Clone)]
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
    /// The row's number in its file, from 1. A header and a title are not counted. The blank rows of a table, and
    /// the blank lines of text that is read by lines, are counted, as a spreadsheet counts them.
    pub number: u32,
    /// Only [`super::read_with_blank_rows`] yields blank rows. Each of their columns is empty text.
    pub is_blank: bool,
    pub row: Unparsed,
    /// This is roughly the memory that the row takes.
    pub bytes: usize,
}

impl Item {
    pub(super) fn new(position: Position, number: u32, row: Unparsed, bytes: usize) -> Self {
        Self { position, number, is_blank: false, row, bytes }
    }

    /// The blank row with this `number`, where only blank rows lie between it and `self`.
    pub(super) fn blank_above(&self, number: u32) -> Self {
        let columns = match &self.row {
            Unparsed::Columns(columns) => columns.keys().map(|name| (name.clone(), "".into())).collect(),
            Unparsed::Json(_) | Unparsed::Broken(_) => Columns::new(),
        };
        let line = self.position.line.saturating_sub(self.number - number);
        let position = Position { line, item: 0 };
        Self { position, number, is_blank: true, row: Unparsed::Columns(columns), bytes: 0 }
    }
}

/// An error, unlike a broken row, leaves no way to tell where the next row starts.
pub type Items = Box<dyn Iterator<Item = Result<Item>>>;
