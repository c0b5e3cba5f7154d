//! Parquet files to rows.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Once;

use parquet::file::reader::SerializedFileReader;
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use serde_json::Value;

use super::{DataFile, Item, Items, MAX_ROW_BYTES, Position, Unparsed, too_large};
use crate::data::layout::columns::Columns;
use crate::error::{Error, Result};

pub fn read(file: &DataFile) -> Result<Items> {
    let (path, contents) = (file.path.clone(), file.seekable()?);
    let reader = guarded(&path, || SerializedFileReader::new(contents))?;
    let mut rows = guarded(&path, || Ok(RowIter::from_file_into(Box::new(reader)).with_batch_size(64)))?;
    let mut item = 0u32;
    Ok(Box::new(std::iter::from_fn(move || {
        let row = guarded(&path, || rows.next().transpose()).transpose()?;
        item = item.saturating_add(1);
        Some(row.map(|row| {
            let mut bytes = 0;
            let columns = fields(&row, &mut bytes).collect();
            let row = if bytes > MAX_ROW_BYTES {
                Unparsed::Broken(too_large())
            } else {
                Unparsed::Columns(columns)
            };
            Item { position: Position { line: 0, item }, row, bytes }
        }))
    })))
}

fn fields<'a>(row: &'a Row, bytes: &'a mut usize) -> impl Iterator<Item = (String, Value)> {
    row.get_column_iter().map(|(name, field)| (name.clone(), value_of(field, bytes)))
}

/// Adds its size to `bytes`.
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
        // By its digits, so that 0.1 in 32 bits is 0.1.
        Field::Float(number) => number.to_string().parse::<f64>().ok().into(),
        Field::Decimal(_) => field.to_string().into(),
        other => other.to_string().parse().unwrap_or_else(|_| other.to_string().into()),
    }
}

thread_local!(static IS_GUARDED: Cell<bool> = const { Cell::new(false) });

/// The crate panics on some damaged files and on types that it lacks. That is bad input like any other.
fn guarded<T>(path: &Path, read: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T> {
    static QUIET_HOOK: Once = Once::new();
    QUIET_HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_GUARDED.get() {
                usual(info);
            }
        }));
    });
    IS_GUARDED.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(read));
    IS_GUARDED.set(false);
    let cause = match outcome {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error.to_string(),
        Err(panic) => panic.downcast_ref::<String>().cloned().unwrap_or("it is damaged".to_owned()),
    };
    Err(Error::input(
        format!("cannot read {} as Parquet: {cause:.200}", path.display()),
        "get the file again, or save it with Snappy, zstd, gzip or LZ4 compression",
    ))
}
