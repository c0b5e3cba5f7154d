//! Finds a table's separator, and its header below any title.

use csv::StringRecord;

use super::records::{Record, Records};
use crate::data::source::row::{Location, Note};
use crate::data::source::text::Text;
use crate::error::{Error, Result};

/// Says whether a line has the names of columns that the run can use.
pub type IsHeader<'a> = &'a dyn Fn(&[String]) -> bool;

/// In much of the world, spreadsheets write semicolons.
const SEPARATORS: [u8; 4] = *b",;\t|";
/// The header is looked for among this many lines that are not blank.
const HEAD_LINES: usize = 20;
const HEAD_BYTES: usize = 1 << 20;

pub struct Start {
    pub separator: u8,
    /// The line of the header, or of the first row if the file has no header.
    pub line: u32,
}

/// The first records, as one separator reads them.
struct Head {
    separator: u8,
    records: Vec<Record>,
}

/// `promised` is the separator that the file's name promises, and `names` are those of a file that has no header.
pub fn find(
    text: &Text,
    promised: u8,
    names: Option<&[String]>,
    is_header: IsHeader,
    notes: &mut Vec<Note>,
) -> Result<Start> {
    if let Some(separator) = text.file.options.separator {
        return Ok(Start { separator, line: 0 });
    }
    let mut heads = Vec::new();
    for separator in [promised].into_iter().chain(SEPARATORS.into_iter().filter(|other| *other != promised)) {
        heads.push(Head { separator, records: head_of(Records::new(text, separator, true)?) });
    }
    if let Some(names) = names {
        let fits = |head: &&Head| head.records.first().is_some_and(|first| first.cells.len() == names.len());
        return Ok(Start {
            separator: heads.iter().find(fits).map_or(promised, |head| head.separator),
            line: 0,
        });
    }

    let mut candidates = Vec::new();
    for head in &heads {
        candidates.extend(head.records.iter().enumerate().map(|(index, record)| (head, index, record)));
    }
    candidates.sort_by_key(|(_, _, record)| record.line);
    for &(head, index, record) in &candidates {
        if is_header(&names_in(&record.cells)) && has_only_title_above(text, head, index, is_header)? {
            if let [title, ..] = &head.records[..index] {
                let line = record.line;
                let title = &title.source;
                let note = format!("the header is on line {line}; what is above is left out: {title:.60}");
                notes.push(Note::Warning(note));
            }
            return Ok(Start { separator: head.separator, line: record.line });
        }
    }

    // No line has known names. The first that has several cells makes for the most useful error about them.
    let is_first_full = |(head, index, record): &(&Head, usize, &Record)| {
        record.filled_cells() > 1 && head.rows_above(*index).is_empty()
    };
    let Some((head, index, record)) = candidates.into_iter().find(is_first_full) else {
        return Ok(Start { separator: promised, line: 0 });
    };
    if index > 0 || head.follows_blank_row(index + 1) {
        let line = record.line;
        let header = &record.source;
        let note =
            format!("line {line} is taken for the header; delete any title above the header: {header:.60}");
        notes.push(Note::Warning(note));
    }
    Ok(Start { separator: head.separator, line: record.line })
}

/// An error ends the head, and is met again if the table is read with this separator.
pub fn head_of(records: impl Iterator<Item = Result<Record>>) -> Vec<Record> {
    let mut head = Vec::new();
    let mut bytes = 0;
    for record in records.take(HEAD_LINES).map_while(Result::ok) {
        bytes += record.source.len();
        head.push(record);
        if bytes > HEAD_BYTES {
            break;
        }
    }
    head
}

impl Head {
    /// The records above one that are as full as it is, and so may be rows.
    fn rows_above(&self, index: usize) -> Vec<&Record> {
        let width = self.records[index].cells.len();
        self.records[..index].iter().filter(|above| above.filled_cells() == width).collect()
    }

    fn follows_blank_row(&self, index: usize) -> bool {
        let pair = index.checked_sub(1).and_then(|above| self.records.get(above..=index));
        pair.is_some_and(|pair| pair[1].sheet_row - pair[0].sheet_row > 1)
    }
}

/// A title may have as many cells as the header. A blank row below it then tells it from a row of data.
fn has_only_title_above(text: &Text, head: &Head, index: usize, is_header: IsHeader) -> Result<bool> {
    let record = &head.records[index];
    let rows_above = head.rows_above(index);
    let Some(first) = rows_above.first() else { return Ok(true) };
    let is_sure = needs_several_names(&names_in(&record.cells), is_header);
    if head.follows_blank_row(index) {
        return Ok(is_sure || rows_above.len() == 1);
    }
    if !is_sure && index > 1 {
        return Ok(false);
    }
    let cause = format!(
        "this line looks like the header, but line {} above it has as many cells, and may be a title or a row",
        first.line
    );
    let hint = "delete the title, or move the header to the top";
    Err(Error::input(cause, hint).at(Location::on_line(&text.file.path, record.line)))
}

/// One cell such as `text` may be a row's word by chance, but `prompt` beside `completion` is not.
fn needs_several_names(names: &[String], is_header: IsHeader) -> bool {
    !names.chunks(1).any(is_header)
}

fn names_in(cells: &StringRecord) -> Vec<String> {
    cells.iter().filter(|cell| !cell.is_empty()).map(str::to_owned).collect()
}

/// Whether the `start` of a `.txt` file has a table's header. Below the first line, prose must not pass for one.
pub fn has_header(start: &str, is_header: IsHeader) -> bool {
    let lines = start.lines().filter(|line| !line.trim().is_empty());
    lines.take(HEAD_LINES).enumerate().any(|(index, line)| {
        SEPARATORS.into_iter().any(|separator| {
            let cells = line.split(char::from(separator));
            let names: Vec<String> = cells.map(|cell| cell.trim_matches('"').to_owned()).collect();
            let is_unlike_prose = || separator == b'\t' || needs_several_names(&names, is_header);
            names.len() > 1 && is_header(&names) && (index == 0 || is_unlike_prose())
        })
    })
}

/// Whether tabs divide each of the first lines into the same number of cells, as in a sheet that is saved as text.
pub fn has_tab_columns(start: &str) -> bool {
    let lines: Vec<_> = start.lines().filter(|line| !line.trim().is_empty()).take(HEAD_LINES).collect();
    let tabs = |line: &str| line.trim_start().matches('\t').count();
    let [first, _, _, ..] = lines[..] else { return false };
    tabs(first.trim_end()) > 0 && lines.iter().all(|line| tabs(line) == tabs(first))
}
