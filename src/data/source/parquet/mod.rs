//! Parquet files to rows.

mod class_names;
mod sizes;

use std::cell::Cell;
use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Arc;

use parquet::file::metadata::RowGroupMetaData;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use serde_json::Value;

use self::class_names::ClassNames;
use self::sizes::{Excess, MAX_PAGE_BYTES};
use super::item::{Item, Items, Unparsed};
use super::limits::{MAX_ROW_BYTES, too_large, too_large_to_skip};
use super::row::{Columns, Location, Position};
use super::stream::DataFile;
use crate::error::{Error, Result};

/// The crate decodes this many rows at a time, each of which may be as large as a row can be.
const BATCH_ROWS: usize = 8;

pub fn read(file: &DataFile) -> Result<Items> {
    let contents = file.seekable()?;
    let mut rows = guarded(&file.path, || {
        let reader = SerializedFileReader::new(contents.try_clone()?)?;
        Ok(Rows {
            path: file.path.clone(),
            contents,
            class_names: ClassNames::of(reader.metadata().file_metadata()),
            unchecked_groups: reader.metadata().row_groups().to_vec().into_iter(),
            rows: RowIter::from_file_into(Box::new(reader)).with_batch_size(BATCH_ROWS),
            checked: 0,
            number: 0,
        })
    })?;
    Ok(Box::new(std::iter::from_fn(move || rows.next_row().transpose())))
}

struct Rows {
    path: Arc<Path>,
    contents: File,
    class_names: ClassNames,
    unchecked_groups: std::vec::IntoIter<RowGroupMetaData>,
    rows: RowIter<'static>,
    /// How many rows the groups have whose sizes are checked.
    checked: u32,
    number: u32,
}

impl Rows {
    fn next_row(&mut self) -> Result<Option<Item>> {
        while self.checked <= self.number
            && let Some(group) = self.unchecked_groups.next()
        {
            if let Some(excess) = guarded(&self.path, || sizes::find_excess(&self.contents, &group))? {
                return Err(self.refusal(excess));
            }
            self.checked = self.checked.saturating_add(u32::try_from(group.num_rows()).unwrap_or(u32::MAX));
        }
        self.number = self.number.saturating_add(1);
        guarded(&self.path, || {
            Ok(self.rows.next().transpose()?.map(|row| item_of(&row, self.number, &self.class_names)))
        })
    }

    fn refusal(&self, excess: Excess) -> Error {
        match excess {
            Excess::Row(index) => {
                let item = self.checked.saturating_add(index as u32).saturating_add(1);
                too_large_to_skip()
                    .at(Location { file: self.path.clone(), position: Position { line: 0, item } })
            }
            Excess::Page { column } => {
                let cause = format!(
                    "a cell of the column `{column}`, or one page of its cells, has more than {} MiB",
                    MAX_PAGE_BYTES >> 20
                );
                let hint = format!(
                    "split any row of more than {} MiB; if there is none, write smaller pages, as pyarrow does \
                     with `write_batch_size=16`",
                    MAX_ROW_BYTES >> 20
                );
                Error::input(cause, hint).at(self.path.display())
            }
        }
    }
}

fn item_of(row: &Row, number: u32, class_names: &ClassNames) -> Item {
    let mut bytes = 0;
    let mut columns = fields(row, &mut bytes).collect();
    class_names.apply(&mut columns);
    let row = if bytes > MAX_ROW_BYTES { Unparsed::Broken(too_large()) } else { Unparsed::Columns(columns) };
    Item::new(Position { line: 0, item: number }, number, row, bytes)
}

fn fields<'a>(row: &'a Row, bytes: &'a mut usize) -> impl Iterator<Item = (String, Value)> {
    row.get_column_iter().map(|(name, field)| (name.clone(), value_of(field, bytes)))
}

/// Converts a field, and adds its size to `bytes`.
fn value_of(field: &Field, bytes: &mut usize) -> Value {
    *bytes += if let Field::Str(text) = field { text.len() } else { 2 };
    match field {
        Field::Null => Value::Null,
        Field::Bool(truth) => (*truth).into(),
        Field::Str(text) => text.as_str().into(),
        // Older writers do not mark text as such. An image's bytes are of no use here.
        Field::Bytes(data) => data.as_utf8().map_or(Value::Null, |text| {
            *bytes += text.len();
            text.into()
        }),
        // Each row has the keys of all rows, with null for those that were not its own.
        Field::Group(row) => {
            fields(row, bytes).filter(|(_, value)| !value.is_null()).collect::<Columns>().into()
        }
        Field::ListInternal(list) => list.elements().iter().map(|item| value_of(item, bytes)).collect(),
        Field::MapInternal(map) => {
            let name = |key: &Field| if let Field::Str(name) = key { name.clone() } else { key.to_string() };
            map.entries()
                .iter()
                .map(|(key, item)| (name(key), value_of(item, bytes)))
                .collect::<Columns>()
                .into()
        }
        Field::Int(number) => (*number).into(),
        Field::Long(number) => (*number).into(),
        Field::Double(number) => (*number).into(),
        // Going through its digits keeps a 32-bit 0.1 at 0.1.
        Field::Float(number) => number.to_string().parse::<f64>().ok().into(),
        Field::Decimal(_) => field.to_string().into(),
        other => other.to_string().parse().unwrap_or_else(|_| other.to_string().into()),
    }
}

thread_local!(static IS_GUARDED: Cell<bool> = const { Cell::new(false) });

/// Whether a panic on this thread would now become an error about a file, so that a program need not print it.
pub fn is_panic_caught() -> bool {
    IS_GUARDED.get()
}

/// The `parquet` crate panics on some damaged files, and on dates that are out of range. That is bad input like
/// any other.
fn guarded<T>(path: &Path, read: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T> {
    IS_GUARDED.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(read));
    IS_GUARDED.set(false);
    let cause = match outcome {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "it is damaged, or holds a value that cannot be read".to_owned(),
    };
    Err(Error::input(
        format!("cannot read {} as Parquet: {cause:.200}", path.display()),
        "get the file again, or save it with Snappy, zstd, gzip or LZ4 compression",
    ))
}
