//! The rows of an `--input` file as the user wrote them, so that each output line can be joined to its row.

use serde_json::{Value, json};

use super::source::{self, Columns, DataFile, Format, Item, Location};
use crate::config::Data;
use crate::error::Result;

pub struct InputRow {
    pub location: Location,
    /// A table's blank row gets a line too, with no result.
    pub is_blank: bool,
    number: u32,
    pub(super) columns: Columns,
}

impl InputRow {
    /// The start of its output line.
    pub fn line(&self) -> Value {
        json!({ "row": self.number, "input": self.columns })
    }
}

pub type InputRows = Box<dyn Iterator<Item = Result<InputRow>>>;

/// The rows that are not blank are those of [`source::read`], in its order.
pub(super) fn input_rows(
    file: &DataFile,
    settings: &Data,
    is_header: &dyn Fn(&[String]) -> bool,
) -> Result<InputRows> {
    // The blank lines of plain text only set its rows apart.
    let read = if file.format == Format::Plain { source::read } else { source::read_with_blank_rows };
    // The notes are logged where the rows are tokenized.
    let items = read(file, settings, is_header, &mut Vec::new())?;
    let path = file.path.clone();
    let input_row = move |item: Item| {
        let location = Location { file: path.clone(), position: item.position };
        let columns = item.row.parse(|_| false).map_err(|error| error.at(&location))?;
        Ok(InputRow { location, is_blank: item.is_blank, number: item.number, columns })
    };
    Ok(Box::new(items.map(move |item| input_row(item?))))
}
