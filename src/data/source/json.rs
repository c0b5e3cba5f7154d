//! JSON Lines and JSON lists, a row at a time, so that a list need not fit in memory.
//!
//! `serde_json` says where a row ends. It cannot go on after a syntax error, so the lines and their indentation
//! say where a broken row ends. Where they do not, the error ends the file: skipping could lose rows uncounted.

use std::io::{self, BufRead, Read};
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::item::{Item, Items, Unparsed};
use super::json_row;
use super::row::{FORMATS, Location, MAX_ROW_BYTES, Position, too_large};
use super::stream::Text;
use crate::error::{Error, Result};
use crate::files::damaged;

/// Besides white space, these may stand between rows: a comma, the byte-order mark of a file that was appended,
/// and the byte with which DOS ends a file.
const SEPARATORS: &[u8] = b",\xef\xbb\xbf\x1a";
const READ_AHEAD_BYTES: usize = 1 << 20;

pub fn read(text: &Text) -> Result<Items> {
    let input = Lookahead { source: text.open()?, buffer: Vec::new(), start: 0, is_at_end: false, line: 1 };
    let mut rows =
        Rows { path: text.file.path.clone(), input, indentation: Some(0), rows_in_list: None, number: 0 };
    if rows.skip_separators()? == Some(b'[') {
        rows.consume(1);
        rows.rows_in_list = Some(0);
    }
    Ok(Box::new(std::iter::from_fn(move || rows.next_row().transpose())))
}

/// A reader that counts lines, and whose buffer holds more than the largest row unless the file ends sooner.
struct Lookahead {
    source: Box<dyn BufRead>,
    buffer: Vec<u8>,
    start: usize,
    is_at_end: bool,
    line: u32,
}

impl BufRead for Lookahead {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if !self.is_at_end && self.buffer.len() - self.start <= MAX_ROW_BYTES {
            self.buffer.drain(..self.start);
            self.start = 0;
            let wanted = MAX_ROW_BYTES + READ_AHEAD_BYTES - self.buffer.len();
            let count = self.source.by_ref().take(wanted as u64).read_to_end(&mut self.buffer)?;
            self.is_at_end = count < wanted;
        }
        Ok(&self.buffer[self.start..])
    }

    fn consume(&mut self, count: usize) {
        let lines = self.buffer[self.start..][..count].iter().filter(|byte| **byte == b'\n').count();
        self.line = self.line.saturating_add(lines as u32);
        self.start += count;
    }
}

impl Read for Lookahead {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(output)?;
        self.consume(count);
        Ok(count)
    }
}

struct Rows {
    path: Arc<Path>,
    input: Lookahead,
    /// How far into its line the input is, if only separators have come on that line.
    indentation: Option<usize>,
    /// How many rows have come, if the file is a list.
    rows_in_list: Option<u32>,
    number: u32,
}

impl Rows {
    fn ahead(&mut self) -> Result<&[u8]> {
        self.input.fill_buf().map_err(|cause| damaged(&self.path, cause))
    }

    fn consume(&mut self, count: usize) {
        self.input.consume(count);
        self.indentation = None;
    }

    /// Returns the byte that follows them.
    fn skip_separators(&mut self) -> Result<Option<u8>> {
        loop {
            match self.ahead()?.first().copied() {
                Some(b'\n') => self.indentation = Some(0),
                Some(b' ' | b'\t') => self.indentation = self.indentation.map(|width| width + 1),
                Some(byte) if byte.is_ascii_whitespace() || SEPARATORS.contains(&byte) => {}
                next => return Ok(next),
            }
            self.input.consume(1);
        }
    }

    fn broken_list(&self, cause: &str) -> Error {
        Error::input(cause, FORMATS).at(Location::on_line(&self.path, self.input.line))
    }

    fn next_row(&mut self) -> Result<Option<Item>> {
        let is_list = self.rows_in_list.is_some();
        match self.skip_separators()? {
            None if is_list => return Err(self.broken_list("the file ends before its list does")),
            None => return Ok(None),
            Some(b']') if is_list => return self.end_list().map(|()| None),
            Some(_) => {}
        }
        self.rows_in_list = self.rows_in_list.map(|count| count.saturating_add(1));
        self.number = self.number.saturating_add(1);
        let position = Position { line: self.input.line, item: self.rows_in_list.unwrap_or(0) };
        let location = Location { file: self.path.clone(), position };
        let indentation = self.indentation;
        let ahead = self.ahead()?;
        let len = row_len(ahead, is_list, indentation).map_err(|error| error.at(&location))?;
        if len > MAX_ROW_BYTES {
            self.skip_large_row().map_err(|_| too_large().at(&location))?;
            return Ok(Some(Item::new(position, self.number, Unparsed::Broken(too_large()), len)));
        }
        let row = Unparsed::Json(ahead[..len].to_vec());
        self.consume(len);
        Ok(Some(Item::new(position, self.number, row, len)))
    }

    fn end_list(&mut self) -> Result<()> {
        self.consume(1);
        self.rows_in_list = None;
        match self.skip_separators()? {
            None => Ok(()),
            Some(_) => Err(self.broken_list("more follows the list")),
        }
    }

    /// Passes over a row without holding it. This fails if the row's syntax is broken too.
    fn skip_large_row(&mut self) -> serde_json::Result<IgnoredAny> {
        self.indentation = None;
        IgnoredAny::deserialize(&mut serde_json::Deserializer::from_reader(&mut self.input))
    }
}

/// The length of the row that `text` starts with, whether it is valid or not. A row that is too large is only
/// known to be longer than [`MAX_ROW_BYTES`].
fn row_len(text: &[u8], is_list: bool, indentation: Option<usize>) -> Result<usize> {
    let is_other_line = !is_list && indentation.is_some() && !text.starts_with(b"{");
    if is_other_line || json_row::annotation(text).is_some() {
        return Ok(first_line(text).len());
    }
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<IgnoredAny>();
    match values.next() {
        Some(Ok(_)) if ends_row(&text[values.byte_offset()..], is_list) => return Ok(values.byte_offset()),
        Some(Err(cause)) if cause.is_eof() && text.len() > MAX_ROW_BYTES => return Ok(text.len()),
        _ => {}
    }
    if let Some(indentation) = indentation {
        let len = broken_row_len(text, indentation);
        if !may_hold_several_rows(&text[..len], is_list) {
            return Ok(len);
        }
    }
    Err(json_row::syntax_error(text))
}

/// Whether `rest`, which follows a valid value, shows that the value was the whole row.
fn ends_row(rest: &[u8], is_list: bool) -> bool {
    match rest.iter().find(|byte| !matches!(byte, b' ' | b'\t')) {
        None | Some(b'\n' | b'{') => true,
        Some(b']') => is_list,
        Some(byte) => SEPARATORS.contains(byte),
    }
}

fn may_hold_several_rows(broken: &[u8], is_list: bool) -> bool {
    if first_line(broken).trim_ascii() == b"{" {
        // Rows that are indented over several lines share none of them.
        return false;
    }
    let mut compact = broken.to_vec();
    compact.retain(|byte| !byte.is_ascii_whitespace());
    let has = |pattern: &[u8]| compact.windows(pattern.len()).any(|bytes| bytes == pattern);
    has(b"}{\"") || (is_list && has(b"},{"))
}

/// The length of a broken row that starts its line.
fn broken_row_len(text: &[u8], indentation: usize) -> usize {
    let first = first_line(text);
    let goes_on = serde_json::from_slice::<IgnoredAny>(first).is_err_and(|cause| cause.is_eof());
    if !goes_on {
        return first.len();
    }
    // A row that spans lines indents what it holds, and may end with a brace that is not indented.
    let mut len = first.len();
    let mut line_start = first.len() + 1;
    for line in text.split(|byte| *byte == b'\n').skip(1) {
        let content = line.trim_ascii_start();
        let own_indentation = line.len() - content.len();
        match content.first() {
            None => {}
            Some(_) if own_indentation > indentation => len = line_start + line.len(),
            Some(b'}') => return line_start + own_indentation + 1,
            Some(_) => break,
        }
        line_start += line.len() + 1;
    }
    len
}

fn first_line(text: &[u8]) -> &[u8] {
    text.split(|byte| *byte == b'\n').next().unwrap_or(text)
}
