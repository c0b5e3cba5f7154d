//! Plain text to rows of one column, `text`.

use std::io::{BufRead, Read};

use super::stream::Text;
use super::{Item, Items, MAX_ROW_BYTES, Position, Unparsed, as_utf8, too_large};
use crate::config::SampleBy;
use crate::error::Result;
use crate::files::damaged;

/// Blank lines before a row and after it are no part of it.
pub fn read(text: &Text, unit: Option<SampleBy>) -> Result<Items> {
    let (path, mut input, unit) = (text.file.path.clone(), text.open()?, unit.unwrap_or(SampleBy::Line));
    let (mut line, mut number) = (Vec::new(), 0u32);
    let mut next_row = move || {
        let (mut bytes, mut start) = (Vec::new(), None);
        loop {
            line.clear();
            let mut read = input.by_ref().take(MAX_ROW_BYTES as u64 + 2).read_until(b'\n', &mut line);
            if line.last().is_some_and(|last| *last != b'\n') {
                read = read.and(input.skip_until(b'\n'));
            }
            read.map_err(|cause| damaged(&path, cause))?;
            number = number.saturating_add(1);
            let is_blank = line.trim_ascii().is_empty();
            if line.is_empty() || (is_blank && start.is_some() && unit == SampleBy::Paragraph) {
                break;
            }
            start = start.or((!is_blank).then_some(number));
            if start.is_some() && bytes.len() <= MAX_ROW_BYTES {
                bytes.extend(&line);
            }
            if start.is_some() && unit == SampleBy::Line {
                break;
            }
        }
        Ok(start.map(|line| Item {
            position: Position { line, item: 0 },
            row: row_of(&bytes),
            bytes: bytes.len(),
        }))
    };
    Ok(Box::new(std::iter::from_fn(move || next_row().transpose())))
}

fn row_of(bytes: &[u8]) -> Unparsed {
    let text = if bytes.len() > MAX_ROW_BYTES { Err(too_large()) } else { as_utf8(bytes) };
    let columns =
        |text: &str| [("text".to_owned(), text.trim_end_matches('\n').into())].into_iter().collect();
    text.map(columns).map_or_else(Unparsed::Broken, Unparsed::Columns)
}
