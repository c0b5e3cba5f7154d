//! JSON Lines and JSON lists. This finds where each row ends, so that a broken row costs no other and a list
//! need not fit in memory; `serde_json` parses the rows.

use std::collections::BTreeMap;
use std::io::{self, BufRead};
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;
use serde_json::value::RawValue;

use super::stream::{Text, on_line};
use super::{FORMATS, Item, Items, MAX_ROW_BYTES, Position, Unparsed, as_utf8, too_large};
use crate::data::layout::columns::Columns;
use crate::error::{Error, Result};
use crate::files::damaged;

pub fn read(text: &Text) -> Result<Items> {
    let mut rows = Rows { path: text.file.path.clone(), input: text.open()?, line: 1, listed: None };
    if rows.skip_blanks()? == Some(b'[') {
        rows.input.consume(1);
        rows.listed = Some(0);
    }
    Ok(Box::new(std::iter::from_fn(move || rows.next_row().transpose())))
}

pub fn parse(bytes: &[u8], is_text: impl Fn(&str) -> bool) -> Result<Columns> {
    let invalid = |cause: serde_json::Error| {
        if cause.to_string().starts_with("recursion limit") {
            return Error::input("this row is nested more than 127 levels deep", "mend or remove the row");
        }
        if cause.is_eof() {
            let hint = "complete or remove it; if it is the last, the file may have been copied in part";
            return Error::input("this row is cut short, and so is not valid JSON", hint);
        }
        let hint =
            format!("mend the row, in which text needs double quotes and `\\n` for a line break; {FORMATS}");
        Error::input(format!("this is not valid JSON: {cause} of the row"), hint)
    };
    let text = as_utf8(bytes)?;
    for (mark, kind) in [("```", "a Markdown fence"), ("#", "a comment"), ("//", "a comment")] {
        if text.starts_with(mark) {
            return Err(Error::input(format!("this line is {kind}, which is not valid JSON"), "delete it"));
        }
    }
    let Value::Object(mut columns) = serde_json::from_str(text).map_err(invalid)? else {
        return Err(Error::input("this row is not an object", FORMATS));
    };
    // As a float, `1.50` would lose its zero, and a long number its last digits.
    if columns.values().any(Value::is_f64) {
        let typed: BTreeMap<String, &RawValue> = serde_json::from_str(text).map_err(invalid)?;
        for (name, value) in columns.iter_mut().filter(|(name, value)| value.is_f64() && is_text(name)) {
            *value = typed[name].get().into();
        }
    }
    Ok(columns)
}

struct Rows {
    path: Arc<Path>,
    input: Box<dyn BufRead>,
    line: u32,
    /// In a list, how many rows have come.
    listed: Option<u32>,
}

impl Rows {
    /// Moves on while `takes` holds, and returns the byte at which it does not.
    fn take_while(&mut self, mut takes: impl FnMut(u8) -> bool) -> Result<Option<u8>> {
        loop {
            let buffer = self.input.fill_buf().map_err(|cause: io::Error| damaged(&self.path, cause))?;
            let taken = buffer.iter().take_while(|byte| takes(**byte)).count();
            let (next, is_over) = (buffer.get(taken).copied(), buffer.is_empty());
            let lines = buffer[..taken].iter().filter(|byte| **byte == b'\n').count();
            self.line = self.line.saturating_add(lines as u32);
            self.input.consume(taken);
            if next.is_some() || is_over {
                return Ok(next);
            }
        }
    }

    /// Files that were joined have a byte-order mark inside, and DOS ends a file with 0x1a.
    fn skip_blanks(&mut self) -> Result<Option<u8>> {
        self.take_while(|byte| byte.is_ascii_whitespace() || b",\xef\xbb\xbf\x1a".contains(&byte))
    }

    fn broken_list(&self, cause: &str) -> Error {
        Error::input(cause, FORMATS).at(on_line(&self.path, self.line))
    }

    fn next_row(&mut self) -> Result<Option<Item>> {
        match (self.skip_blanks()?, self.listed) {
            (None, None) => return Ok(None),
            (None, Some(_)) => return Err(self.broken_list("the file ends before its list does")),
            (Some(b']'), Some(_)) => {
                self.input.consume(1);
                self.listed = None;
                return self
                    .skip_blanks()?
                    .map_or(Ok(None), |_| Err(self.broken_list("more follows the list")));
            }
            _ => {}
        }
        self.listed = self.listed.map(|count| count.saturating_add(1));
        let position = Position { line: self.line, item: self.listed.unwrap_or(0) };
        let (mut scan, mut bytes) =
            (Scan { is_listed: self.listed.is_some(), ..Scan::default() }, Vec::new());
        self.take_while(|byte| {
            let belongs = scan.belongs(byte);
            bytes.extend((belongs && bytes.len() <= MAX_ROW_BYTES).then_some(byte));
            belongs
        })?;
        let (len, is_cut_off) = (bytes.len(), scan.is_listed && (scan.in_text || scan.depth > 0));
        let row = if len > MAX_ROW_BYTES { Unparsed::Broken(too_large()) } else { Unparsed::Json(bytes) };
        // In a list, lines do not show where the next row starts.
        if is_cut_off && let Err(error) = row.clone().parse(|_| false) {
            return Err(error.at(super::Location { file: self.path.clone(), position }));
        }
        Ok(Some(Item { position, row, bytes: len }))
    }
}

/// Follows one row's brackets and quotes.
#[derive(Default)]
struct Scan {
    is_listed: bool,
    depth: usize,
    in_text: bool,
    is_escaped: bool,
    /// The latest byte that is not a space.
    last: u8,
    starts_line: bool,
}

impl Scan {
    fn belongs(&mut self, byte: u8) -> bool {
        if self.in_text {
            if byte == b'\n' {
                return false;
            }
            self.in_text = self.is_escaped || byte != b'"';
            self.is_escaped = !self.is_escaped && byte == b'\\';
            return true;
        }
        // A row that spans lines indents what it holds.
        let is_next_row = byte == b'{' && self.starts_line && !self.is_listed;
        let ends = match byte {
            _ if self.depth > 0 => is_next_row,
            b',' | b']' if self.is_listed => true,
            b',' | b'{' => self.last == b'}',
            _ => byte == b'\n',
        };
        if ends {
            return false;
        }
        match byte {
            b'"' => self.in_text = true,
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        self.starts_line = byte == b'\n';
        if !byte.is_ascii_whitespace() {
            self.last = byte;
        }
        true
    }
}
