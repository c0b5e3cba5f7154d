//! JSON Lines and JSON lists, a row at a time, so that a list need not fit in memory.
//!
//! `serde_json` says where a row ends. It cannot go on after a syntax error, so the lines and their indentation
//! say where a broken row ends. Where they do not, the error ends the file: skipping could lose rows uncounted.

use std::io::{BufRead, Read};
use std::path::Path;
use std::sync::Arc;

use serde::de::{DeserializeOwned, IgnoredAny};

use super::item::{Item, Items, Unparsed};
use super::json_row;
use super::limits::{Gap, MAX_ROW_BYTES, MAX_SKIPPED_BYTES, too_large, too_large_to_skip};
use super::row::{FORMATS, Location, Position};
use super::text::{Text, read_error};
use crate::error::{Error, Result};

/// Besides white space, these may stand between rows: a comma, the byte-order mark of a file that was appended,
/// and the byte with which DOS ends a file.
const SEPARATORS: [&[u8]; 3] = [b",", b"\xef\xbb\xbf", b"\x1a"];
const READ_AHEAD_BYTES: usize = 1 << 20;
/// A value that stays valid for more lines past the end of a broken row shows that the row does not end there.
/// This also keeps the time linear where every line opens a value and none closes it.
const MAX_LINES_PAST_BROKEN_ROW: usize = 32;

pub fn read(text: &Text) -> Result<Items> {
    let path = text.file.path.clone();
    let input =
        Lookahead { path, source: text.open()?, buffer: Vec::new(), start: 0, is_at_end: false, line: 1 };
    let field = text.file.options.field.clone();
    let mut rows = Rows { input, field, indentation: Some(0), is_in_list: false, number: 0 };
    rows.start_list()?;
    Ok(Box::new(std::iter::from_fn(move || rows.next_row().transpose())))
}

/// A buffer over the text that counts lines.
struct Lookahead {
    path: Arc<Path>,
    source: Box<dyn BufRead>,
    buffer: Vec<u8>,
    start: usize,
    is_at_end: bool,
    line: u32,
}

impl Lookahead {
    /// Returns more than `count` bytes, unless the file ends sooner.
    fn ahead(&mut self, count: usize) -> Result<&[u8]> {
        if !self.is_at_end && self.buffer.len() - self.start <= count {
            self.buffer.drain(..self.start);
            self.start = 0;
            let wanted = count + READ_AHEAD_BYTES - self.buffer.len();
            self.buffer.reserve_exact(wanted);
            let read = self.source.by_ref().take(wanted as u64).read_to_end(&mut self.buffer);
            self.is_at_end = read.map_err(|cause| read_error(&self.path, cause))? < wanted;
        }
        Ok(&self.buffer[self.start..])
    }

    fn consume(&mut self, count: usize) {
        let lines = line_breaks(&self.buffer[self.start..][..count]);
        self.line = self.line.saturating_add(lines as u32);
        self.start += count;
    }

    fn location(&self) -> Location {
        Location::on_line(&self.path, self.line)
    }
}

struct Rows {
    input: Lookahead,
    /// The key under which the list is, if the file is one object.
    field: Option<String>,
    /// How far into its line the input is, if only separators have come on that line.
    indentation: Option<usize>,
    is_in_list: bool,
    number: u32,
}

impl Rows {
    fn consume(&mut self, count: usize) {
        self.input.consume(count);
        self.indentation = None;
    }

    /// Returns the byte that follows them.
    fn skip_separators(&mut self) -> Result<Option<u8>> {
        let mut gap = Gap::default();
        loop {
            let ahead = self.input.ahead(MAX_ROW_BYTES)?;
            let Some(&next) = ahead.first() else { return Ok(None) };
            let len = match separator_len(ahead) {
                Some(len) => len,
                None if next.is_ascii_whitespace() => 1,
                None => return Ok(Some(next)),
            };
            match next {
                b'\n' => self.indentation = Some(0),
                b' ' | b'\t' => self.indentation = self.indentation.map(|width| width + 1),
                _ => {}
            }
            gap.add(usize::from(next == b'\n'), len).map_err(|error| error.at(self.input.location()))?;
            self.input.consume(len);
        }
    }

    /// Passes over `mark` if it comes next, and says whether it did.
    fn skip_mark(&mut self, mark: u8) -> Result<bool> {
        let is_next = self.skip_separators()? == Some(mark);
        if is_next {
            self.consume(1);
        }
        Ok(is_next)
    }

    fn broken_list(&self, cause: &str) -> Error {
        Error::input(cause, FORMATS).at(self.input.location())
    }

    fn start_list(&mut self) -> Result<()> {
        let Some(field) = self.field.clone() else {
            self.is_in_list = self.skip_mark(b'[')?;
            return Ok(());
        };
        self.is_in_list =
            self.skip_mark(b'{')? && self.skip_members(Some(&field))? && self.skip_mark(b'[')?;
        if !self.is_in_list {
            let cause = format!("this is not an object with a list of rows in `{field}`, as its card says");
            return Err(Error::input(cause, "try another `revision`").at(self.input.location()));
        }
        Ok(())
    }

    /// Passes over an object's members, up to the value of the `wanted` one or past the object's end. Says whether
    /// that value follows.
    fn skip_members(&mut self, wanted: Option<&str>) -> Result<bool> {
        while !self.skip_mark(b'}')? {
            let key: String = self.next_value()?;
            if !self.skip_mark(b':')? {
                return Err(self.broken_list("a colon must follow a key"));
            }
            if wanted == Some(&key) {
                return Ok(true);
            }
            self.next_value::<IgnoredAny>()?;
        }
        Ok(false)
    }

    /// Reads a value that is not a row.
    fn next_value<T: DeserializeOwned>(&mut self) -> Result<T> {
        for limit in [MAX_ROW_BYTES, MAX_SKIPPED_BYTES] {
            let mut values = serde_json::Deserializer::from_slice(self.input.ahead(limit)?).into_iter();
            if let Some(Ok(value)) = values.next() {
                let len = values.byte_offset();
                self.consume(len);
                return Ok(value);
            }
        }
        let cause = format!(
            "what stands beside the list of rows is not valid JSON, or has more than {} MiB",
            MAX_SKIPPED_BYTES >> 20
        );
        Err(self.broken_list(&cause))
    }

    fn next_row(&mut self) -> Result<Option<Item>> {
        match self.skip_separators()? {
            None if self.is_in_list => return Err(self.broken_list("the file ends before its list does")),
            None => return Ok(None),
            Some(b']') if self.is_in_list => return self.end_list().map(|()| None),
            Some(_) => {}
        }
        self.number = self.number.saturating_add(1);
        let position =
            Position { line: self.input.line, item: if self.is_in_list { self.number } else { 0 } };
        let location = Location { file: self.input.path.clone(), position };
        for limit in [MAX_ROW_BYTES, MAX_SKIPPED_BYTES] {
            let ahead = self.input.ahead(limit)?;
            let len = row_len(ahead, limit, self.is_in_list, self.indentation);
            let len = len.map_err(|error| error.at(&location))?;
            if len <= limit {
                let is_too_large = len > MAX_ROW_BYTES;
                let row = if is_too_large {
                    Unparsed::Broken(too_large())
                } else {
                    Unparsed::Json(ahead[..len].to_vec())
                };
                self.consume(len);
                return Ok(Some(Item::new(position, self.number, row, len)));
            }
        }
        Err(too_large_to_skip().at(&location))
    }

    fn end_list(&mut self) -> Result<()> {
        self.consume(1);
        self.is_in_list = false;
        if self.field.is_some() {
            self.skip_members(None)?;
        }
        match self.skip_separators()? {
            None => Ok(()),
            Some(_) => Err(self.broken_list("more follows the list")),
        }
    }
}

fn separator_len(text: &[u8]) -> Option<usize> {
    SEPARATORS.iter().find(|separator| text.starts_with(separator)).map(|separator| separator.len())
}

fn line_breaks(text: &[u8]) -> usize {
    text.iter().filter(|byte| **byte == b'\n').count()
}

/// The length of the row that `text` starts with, whether it is valid or not. A length over `limit` says only that
/// the row is longer than that.
fn row_len(text: &[u8], limit: usize, is_list: bool, indentation: Option<usize>) -> Result<usize> {
    let is_other_line = !is_list && indentation.is_some() && !text.starts_with(b"{");
    if is_other_line || json_row::annotation(text).is_some() {
        let line = first_line(text);
        // A comment or a fence may stand above a whole list on one line.
        if line.starts_with(b"[") && may_hold_several_rows(line, true) {
            return Err(Error::input(
                "this line is a list of rows, but the file does not start as a list",
                FORMATS,
            ));
        }
        return Ok(line.len());
    }
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<IgnoredAny>();
    let valid_lines = match values.next() {
        Some(Ok(_)) if ends_row(&text[values.byte_offset()..], is_list) => return Ok(values.byte_offset()),
        Some(Err(cause)) if cause.is_eof() && text.len() > limit => return Ok(text.len()),
        Some(Err(cause)) => cause.line(),
        _ => line_breaks(&text[..values.byte_offset()]),
    };
    if let Some(indentation) = indentation {
        let row = &text[..broken_row_len(text, indentation)];
        if valid_lines <= line_breaks(row) + MAX_LINES_PAST_BROKEN_ROW && !may_hold_several_rows(row, is_list)
        {
            return Ok(row.len());
        }
    }
    Err(if limit > MAX_ROW_BYTES { too_large() } else { json_row::syntax_error(text) })
}

/// Whether `rest`, which follows a valid value, shows that the value was the whole row.
fn ends_row(rest: &[u8], is_list: bool) -> bool {
    let spaces = rest.iter().take_while(|byte| matches!(byte, b' ' | b'\t')).count();
    match rest.get(spaces) {
        None | Some(b'\n' | b'{') => true,
        Some(b']') => is_list,
        Some(_) => separator_len(&rest[spaces..]).is_some(),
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
