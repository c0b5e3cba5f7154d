//! Files to rows, as a stream. Each row is read by itself, and remembers its line.

mod conll;
mod find;
mod item;
mod json;
mod json_row;
mod limits;
mod parquet;
mod plain;
mod read;
mod row;
mod stream;
mod table;
mod text;

pub use self::find::{DataPath, expand};
pub use self::item::{Item, Items};
#[cfg(test)]
pub use self::limits::MAX_ROW_BYTES;
pub use self::parquet::is_panic_caught;
pub use self::read::{read, read_with_blank_rows};
pub use self::row::{Columns, Location, Note, Position, Row, no_rows};
pub use self::stream::{DataFile, Format};
