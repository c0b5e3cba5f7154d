//! CoNLL files to rows: a word on each line with its tags beside it, and a blank line after each sentence.

use std::io::{BufRead, Read};
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::item::{Item, Items};
use super::limits::{Gap, MAX_ROW_BYTES, MAX_SKIPPED_BYTES, too_large, too_large_to_skip};
use super::row::{Columns, Location, Position, as_utf8, is_blank};
use super::text::{Text, read_error};
use crate::error::{Error, Result};

const DOCUMENT_MARK: &str = "-DOCSTART-";

/// Without the columns' `names`, the first is `tokens` and the last is `ner_tags`.
pub fn read(text: &Text, names: Option<&[String]>) -> Result<Items> {
    let mut sentences = Sentences {
        path: text.file.path.clone(),
        input: text.open()?,
        names: names.map(<[String]>::to_vec),
        width: names.map(<[String]>::len),
        lines_read: 0,
        number: 0,
    };
    Ok(Box::new(std::iter::from_fn(move || sentences.next_sentence().transpose())))
}

struct Sentences {
    path: Arc<Path>,
    input: Box<dyn BufRead>,
    names: Option<Vec<String>>,
    /// How many columns every line has.
    width: Option<usize>,
    lines_read: u32,
    number: u32,
}

/// Tabs set the cells apart where a line has any, so that a word may hold a space.
fn cells_of(line: &str) -> Vec<&str> {
    // A file that was appended to another brings its byte-order mark.
    let line = line.trim_start_matches('\u{feff}').trim_end_matches([' ', '\t', '\n', '\x1a']);
    if line.contains('\t') {
        line.split('\t').map(|cell| cell.trim_matches(' ')).collect()
    } else {
        line.split_ascii_whitespace().collect()
    }
}

/// `#` is a word too, so a comment needs more, as in `# sent_id = 3`.
fn is_between_sentences(line: &str) -> bool {
    let line = line.trim_start_matches('\u{feff}');
    let is_comment =
        |rest: &str| rest.contains('=') || rest.starts_with("newdoc") || rest.starts_with("newpar");
    is_blank(line) || line.starts_with(DOCUMENT_MARK) || line.strip_prefix("# ").is_some_and(is_comment)
}

fn names_columns(line: &str) -> bool {
    let line = line.to_lowercase();
    let [first, .., last] = cells_of(&line)[..] else { return false };
    let [first, last] = [first, last].map(|name| name.trim_end_matches('s'));
    ["word", "token"].contains(&first) && ["tag", "label", "ner", "ner_tag"].contains(&last)
}

impl Sentences {
    fn next_line(&mut self) -> Result<Option<String>> {
        let mut line = Vec::new();
        let mut input = self.input.by_ref().take(MAX_SKIPPED_BYTES as u64 + 1);
        if input.read_until(b'\n', &mut line).map_err(|cause| read_error(&self.path, cause))? == 0 {
            return Ok(None);
        }
        self.lines_read = self.lines_read.saturating_add(1);
        if line.len() > MAX_SKIPPED_BYTES {
            return Err(too_large_to_skip().at(Location::on_line(&self.path, self.lines_read)));
        }
        Ok(Some(as_utf8(&line)?.to_owned()))
    }

    fn next_sentence(&mut self) -> Result<Option<Item>> {
        let mut gap = Gap::default();
        let mut text = loop {
            let Some(line) = self.next_line()? else { return Ok(None) };
            let is_header = self.lines_read == 1 && names_columns(&line);
            if !is_between_sentences(&line) && !is_header {
                break line;
            }
            gap.add(1, line.len())
                .map_err(|error| error.at(Location::on_line(&self.path, self.lines_read)))?;
        };
        let first_line = self.lines_read;
        while let Some(line) = self.next_line()?.filter(|line| !is_blank(line)) {
            text += &line;
            if text.len() > MAX_SKIPPED_BYTES {
                return Err(too_large_to_skip().at(Location::on_line(&self.path, first_line)));
            }
        }
        self.number = self.number.saturating_add(1);
        let columns = self.columns_of(&text, first_line);
        Ok(Some(Item::new(Position { line: first_line, item: 0 }, self.number, columns.into(), text.len())))
    }

    fn columns_of(&mut self, text: &str, first_line: u32) -> Result<Columns> {
        if text.len() > MAX_ROW_BYTES {
            return Err(too_large().with_hint("put a blank line after each sentence"));
        }
        let lines = Vec::from_iter(text.lines().map(cells_of));
        let width = *self.width.get_or_insert(lines[0].len());
        if let Some(index) = lines.iter().position(|cells| cells.len() != width || cells[0].is_empty()) {
            let line = first_line as usize + index;
            let given = lines[index].iter().filter(|cell| !cell.is_empty()).count();
            let source =
                if self.names.is_some() { "`data.columns` names" } else { "the file's first word has" };
            let cause = format!("line {line} fills {given} of its columns, but {source} {width}");
            return Err(Error::input(
                cause,
                "give each word a line with its tag, and set them apart by a tab",
            ));
        }
        let column = |index: usize| Value::from_iter(lines.iter().map(|cells| cells[index]));
        if let Some(names) = &self.names {
            return Ok(names.iter().cloned().zip((0..width).map(column)).collect());
        }
        let is_numbered = lines.iter().zip(1..).all(|(cells, number)| cells[0].parse() == Ok(number));
        if width > 2 && lines.len() > 1 && is_numbered {
            let hint = "name the columns under [data], as in: columns = [\"id\", \"tokens\", \"ner_tags\"]";
            return Err(Error::input("the first column numbers the words", hint));
        }
        let mut columns = Columns::from_iter([("tokens".to_owned(), column(0))]);
        if width > 1 {
            columns.insert("ner_tags".to_owned(), column(width - 1));
        }
        Ok(columns)
    }
}
