//! Plain text to rows of one column, `text`.

use std::io::{BufRead, Read};
use std::path::Path;
use std::sync::Arc;

use super::item::{Item, Items};
use super::limits::{Gap, MAX_ROW_BYTES, MAX_SKIPPED_BYTES, too_large, too_large_to_skip};
use super::row::{Columns, Location, Position, as_utf8, is_blank};
use super::text::{Text, read_error};
use crate::config::SampleBy;
use crate::error::Result;

pub fn read(text: &Text, unit: SampleBy) -> Result<Items> {
    let mut rows = Rows { path: text.file.path.clone(), input: text.open()?, unit, lines_read: 0, number: 0 };
    Ok(Box::new(std::iter::from_fn(move || rows.next_row().transpose())))
}

struct Rows {
    path: Arc<Path>,
    input: Box<dyn BufRead>,
    unit: SampleBy,
    lines_read: u32,
    number: u32,
}

impl Rows {
    /// Adds the next line to the `row` that starts on `first_line`, and says whether it is blank. Returns `None`
    /// at the end of the file.
    fn append_line(&mut self, row: &mut Vec<u8>, first_line: u32) -> Result<Option<bool>> {
        let start = row.len();
        let mut input = self.input.by_ref().take((MAX_SKIPPED_BYTES + 1 - start) as u64);
        if input.read_until(b'\n', row).map_err(|cause| read_error(&self.path, cause))? == 0 {
            return Ok(None);
        }
        if row.len() > MAX_SKIPPED_BYTES {
            return Err(too_large_to_skip().at(Location::on_line(&self.path, first_line)));
        }
        self.lines_read = self.lines_read.saturating_add(1);
        Ok(Some(is_blank(as_utf8(&row[start..])?)))
    }

    /// Blank lines before a row and after it are no part of it.
    fn next_row(&mut self) -> Result<Option<Item>> {
        let mut row = Vec::new();
        let mut gap = Gap::default();
        loop {
            match self.append_line(&mut row, self.lines_read.saturating_add(1))? {
                None => return Ok(None),
                Some(false) => break,
                Some(true) => {
                    let location = Location::on_line(&self.path, self.lines_read);
                    gap.add(1, row.len()).map_err(|error| error.at(location))?;
                    row.clear();
                }
            }
        }
        let line = self.lines_read;
        self.number = if self.unit == SampleBy::Line { line } else { self.number.saturating_add(1) };
        while self.unit != SampleBy::Line {
            let len = row.len();
            let Some(is_blank) = self.append_line(&mut row, line)? else { break };
            if is_blank && self.unit == SampleBy::Paragraph {
                row.truncate(len);
                break;
            }
        }
        Ok(Some(Item::new(Position { line, item: 0 }, self.number, columns_of(&row).into(), row.len())))
    }
}

fn columns_of(bytes: &[u8]) -> Result<Columns> {
    if bytes.len() > MAX_ROW_BYTES {
        return Err(too_large());
    }
    // A file that was appended to another brings its byte-order mark, and DOS ends a file with the byte 1A.
    let text = as_utf8(bytes)?.trim_start_matches('\u{feff}').trim_end_matches(['\n', '\x1a']);
    Ok(Columns::from_iter([("text".to_owned(), text.into())]))
}
