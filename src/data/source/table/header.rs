//! A table's columns, and whether a record's cells fit them.

use std::collections::BTreeSet;

use super::records::Record;
use crate::data::source::row::{Columns, is_blank};
use crate::error::{Error, Result, quoted};

pub struct Header {
    /// A column without a name, such as the index that pandas writes, is left out.
    names: Vec<String>,
    /// A row has at least this many cells, and only these may hold anything.
    width: usize,
    /// How many cells most rows have, if they end with more separators than the header does.
    padded_width: Option<usize>,
    /// Whether a space follows each separator, as people type it.
    is_spaced: bool,
    /// This is 0 where the file has no header.
    pub sheet_row: u32,
}

impl Header {
    /// The columns of a file that has no header.
    pub fn named(names: &[String]) -> Self {
        Self { names: names.to_vec(), width: names.len(), padded_width: None, is_spaced: false, sheet_row: 0 }
    }

    pub fn of(record: &Record) -> Result<Self> {
        let names: Vec<String> = record.cells.iter().map(|name| trimmed(name).to_owned()).collect();
        let mut seen = BTreeSet::new();
        if let Some(name) = names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
            let hint =
                "give each column a name of its own; `data.columns` names those of a file with no header";
            return Err(Error::input(format!("two columns are named `{name}`"), hint));
        }
        let width = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        let has_space = |name: &str| name.starts_with(' ');
        let is_spaced =
            !has_space(&record.cells[0]) && record.cells.iter().take(width).skip(1).all(has_space);
        Ok(Self { names, width, padded_width: None, is_spaced, sheet_row: record.sheet_row })
    }

    /// Some programs end every row with a separator. In a single row, an extra one may instead be a comma in the
    /// text that has pushed an empty last cell out of its column.
    pub fn learn_padding(&mut self, first_rows: &[Record]) {
        let widths: Vec<_> = first_rows.iter().map(|row| row.cells.len()).collect();
        let is_usual = |width: &usize| {
            let count = widths.iter().filter(|other| *other == width).count();
            count > 1 && 2 * count > widths.len()
        };
        self.padded_width = widths.iter().copied().find(is_usual).filter(|width| *width > self.names.len());
    }

    pub fn columns_of(&self, record: &Record) -> Result<Columns> {
        let cells = &record.cells;
        self.check_width(record)?;
        if cells.iter().zip(&self.names).all(|(cell, name)| trimmed(cell).eq_ignore_ascii_case(name)) {
            let hint = "remove the line; `data.columns` is only for a file that has no header";
            return Err(Error::input("this row repeats the names of the columns", hint));
        }
        let mut columns = Columns::new();
        for (index, (name, mut cell)) in self.names.iter().zip(cells).enumerate() {
            if self.is_spaced && index > 0 && cell.starts_with(' ') {
                cell = &cell[1..];
                if cell.starts_with('"') {
                    return Err(Error::input(
                        "a space comes before a cell's opening quote",
                        "remove the space",
                    ));
                }
            }
            if !name.is_empty() {
                columns.insert(name.clone(), cell.into());
            }
        }
        Ok(columns)
    }

    fn check_width(&self, record: &Record) -> Result<()> {
        let count = record.cells.len();
        let fits = (self.width..=self.names.len()).contains(&count) || self.padded_width == Some(count);
        if fits && record.cells.iter().skip(self.width).all(is_blank) {
            return Ok(());
        }
        if record.source.starts_with("```") {
            return Err(Error::input("this line is a Markdown fence, not a row", "delete it"));
        }
        let names = quoted(&self.names[..self.width]);
        let hint = "put a cell that holds the separator in double quotes; the first line must name the \
                    columns, unless `data.columns` does";
        Err(Error::input(format!("this row has {count} cells, but the columns are {names:.300}"), hint))
    }
}

/// A file that was appended to another brings its byte-order mark along with its header.
fn trimmed(name: &str) -> &str {
    let Some(marked) = name.strip_prefix('\u{feff}') else { return name.trim() };
    marked.trim_matches('"').trim()
}
