//! Plain text to rows of one column, `text`.

use std::io::{self, BufRead, Read};

use super::item::{Item, Items};
use super::row::{Columns, MAX_ROW_BYTES, Position, as_utf8, too_large};
use super::stream::Text;
use crate::config::SampleBy;
use crate::error::Result;
use crate::files::damaged;

pub fn read(text: &Text, unit: Option<SampleBy>) -> Result<Items> {
    let path = text.file.path.clone();
    let mut rows =
        Rows { input: text.open()?, unit: unit.unwrap_or(SampleBy::Line), lines_read: 0, number: 0 };
    Ok(Box::new(std::iter::from_fn(move || {
        rows.next_row().map_err(|cause| damaged(&path, cause)).transpose()
    })))
}

struct Rows {
    input: Box<dyn BufRead>,
    unit: SampleBy,
    lines_read: u32,
    number: u32,
}

impl Rows {
    /// Of a line that is too long for a row, this keeps only enough to show that.
    fn next_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        if self.input.by_ref().take(MAX_ROW_BYTES as u64 + 2).read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        if !line.ends_with(b"\n") {
            self.input.skip_until(b'\n')?;
        }
        self.lines_read = self.lines_read.saturating_add(1);
        Ok(Some(line))
    }

    /// Blank lines before a row and after it are no part of it.
    fn next_row(&mut self) -> io::Result<Option<Item>> {
        let mut bytes = loop {
            match self.next_line()? {
                Some(line) if is_blank(&line) => {}
                Some(line) => break line,
                None => return Ok(None),
            }
        };
        let position = Position { line: self.lines_read, item: 0 };
        self.number =
            if self.unit == SampleBy::Line { self.lines_read } else { self.number.saturating_add(1) };
        while self.unit != SampleBy::Line
            && let Some(line) = self.next_line()?
        {
            if self.unit == SampleBy::Paragraph && is_blank(&line) {
                break;
            }
            if bytes.len() <= MAX_ROW_BYTES {
                bytes.extend(line);
            }
        }
        Ok(Some(Item::new(position, self.number, columns_of(&bytes).into(), bytes.len())))
    }
}

fn is_blank(line: &[u8]) -> bool {
    line.trim_ascii().is_empty()
}

fn columns_of(bytes: &[u8]) -> Result<Columns> {
    if bytes.len() > MAX_ROW_BYTES {
        return Err(too_large());
    }
    let text = as_utf8(bytes)?.trim_end_matches('\n');
    Ok(Columns::from_iter([("text".to_owned(), text.into())]))
}
