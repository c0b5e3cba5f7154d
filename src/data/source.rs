//! Files to rows. Each row is read by itself, and remembers its line.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::table;
use crate::config::Files;
use crate::error::{Error, Result};
use crate::files::{line_at, read_text};

#[derive(Debug, Clone)]
pub struct Location {
    file: Arc<Path>,
    line: usize,
    /// Its number in a JSON list, which may be all on one line.
    item: Option<usize>,
}

impl Location {
    /// That of its file.
    pub(super) fn folder(&self) -> &Path {
        self.file.parent().unwrap_or(&self.file)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.line)?;
        self.item.iter().try_for_each(|item| write!(f, " (row {item})"))
    }
}

pub struct Row {
    pub location: Location,
    pub columns: Map<String, Value>,
}

/// The files that paths and globs name, a glob's in sorted order.
pub fn expand(files: &Files, key: &str) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for source in &files.0 {
        if let Some(split) = source.on_hub() {
            paths.extend(split.files(key)?);
            continue;
        }
        let given = source.path();
        if Path::new(given).exists() {
            paths.push(given.into());
            continue;
        }
        let matches = glob::glob(given).into_iter().flatten().collect::<Result<Vec<_>, _>>();
        let matches = matches.map_err(|cause| Error::unreadable(cause.path(), cause.error()))?;
        if matches.is_empty() {
            return Err(Error::unreadable(Path::new(given), "no file has or matches that name"));
        }
        paths.extend(matches);
    }
    Ok(paths)
}

const FORMATS: &str =
    "give JSON Lines (an object on each line), a JSON list of objects, or a .csv or .tsv file";

/// There is at least one row. `names` are those of the columns of a table that has no header.
pub fn read(path: &Path, names: Option<&[String]>) -> Result<Vec<Row>> {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    if path.is_dir() || ["parquet", "arrow", "gz", "zst", "xlsx"].contains(&extension.as_str()) {
        return Err(Error::input(
            format!("{}: this kind of data is not supported yet", path.display()),
            FORMATS,
        ));
    }
    let (text, file) = (read_text(path)?, Arc::<Path>::from(path));
    let row = |(line, columns)| Row { location: Location { file: file.clone(), line, item: None }, columns };
    let rows = match table::separator_of(path) {
        Some(separator) => table::read(path, &text, separator, names)?.into_iter().map(row).collect(),
        None => read_json(&file, &text)?,
    };
    if rows.is_empty() {
        return Err(Error::input(format!("{} has no rows", path.display()), FORMATS));
    }
    Ok(rows)
}

/// JSON Lines or a JSON list, told apart by their content.
fn read_json(file: &Arc<Path>, text: &str) -> Result<Vec<Row>> {
    let is_list = text.trim_start().starts_with('[');
    let items = split(text, is_list).map_err(|(line, cause)| {
        let hint =
            format!("mend the row, in which text needs double quotes and `\\n` for a line break; {FORMATS}");
        Error::input(format!("{}:{line}: this is not valid JSON: {cause}", file.display()), hint)
    })?;
    let (mut offset, mut line) = (0, 1);
    let rows = items.into_iter().enumerate().map(|(index, item)| {
        let start = item.get().as_ptr().addr() - text.as_ptr().addr();
        line += line_at(&text[offset..], start - offset) - 1;
        offset = start;
        let location = Location { file: file.clone(), line, item: is_list.then_some(index + 1) };
        match serde_json::from_str(item.get()) {
            Ok(Value::Object(columns)) => Ok(Row { location, columns }),
            Ok(_) => Err(Error::input("this row is not an object", FORMATS).at(location)),
            Err(cause) => {
                Err(Error::input(format!("{cause} of this row"), "mend or remove the row").at(location))
            }
        }
    });
    rows.collect()
}

/// The text of each row, or the line at which the broken one starts.
fn split(text: &str, is_list: bool) -> Result<Vec<&RawValue>, (usize, serde_json::Error)> {
    if is_list {
        return serde_json::from_str(text).map_err(|cause| (cause.line(), cause));
    }
    let mut stream = serde_json::Deserializer::from_str(text).into_iter();
    let items: Result<_, _> = stream.by_ref().collect();
    items
        .map_err(|cause| (line_at(text, text.len() - text[stream.byte_offset()..].trim_start().len()), cause))
}
