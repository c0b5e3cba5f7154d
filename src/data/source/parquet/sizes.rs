//! Refuses a row group that holds a huge row, before any row of it is built.
//!
//! The `parquet` crate decompresses a whole page and assembles a whole row before either can be measured, and a few
//! kilobytes can stand for gigabytes of both.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::Arc;

use bytes::Bytes;
use parquet::basic::{Encoding, Type};
use parquet::column::page::Page;
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::ByteArrayType;
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;

use crate::data::source::limits::{MAX_ROW_BYTES, MAX_SKIPPED_BYTES};

/// pyarrow ends a page after 1,024 values at the earliest, so a page of long documents is far larger than a row.
pub const MAX_PAGE_BYTES: usize = 256 << 20;
/// Each value of a list counts as two bytes of its row at least.
const MAX_LIST_VALUES: usize = MAX_ROW_BYTES / 2;

/// What is too large. Rows count from 0 within their group.
pub enum Excess {
    Page { column: String },
    Row(usize),
}

pub fn find_excess(file: &File, group: &RowGroupMetaData) -> Result<Option<Excess>> {
    let rows = usize::try_from(group.num_rows())?;
    for column in group.columns() {
        let pages = SerializedPageReader::new(Arc::new(SmallPages(file.try_clone()?)), column, rows, None)?;
        match long_list(pages, column) {
            Ok(None) => {}
            Ok(Some(row)) => return Ok(Some(Excess::Row(row))),
            Err(ParquetError::External(cause)) if cause.is::<LargePage>() => {
                return Ok(Some(Excess::Page { column: column.column_path().string() }));
            }
            Err(error) => return Err(error),
        }
        if let Some(row) = long_text(file, column, rows)? {
            return Ok(Some(Excess::Row(row)));
        }
    }
    Ok(None)
}

#[derive(Debug)]
struct LargePage;

impl std::fmt::Display for LargePage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a page is too large")
    }
}

impl std::error::Error for LargePage {}

/// A file that fails to give a page over the limit. The crate calls `get_read` at the header of each page in turn.
struct SmallPages(File);

impl Length for SmallPages {
    fn len(&self) -> u64 {
        self.0.len()
    }
}

impl ChunkReader for SmallPages {
    type T = BufReader<File>;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        /// In Thrift's compact protocol, this byte says that the next field is a 32-bit integer.
        const NEXT_I32: u8 = 0x15;
        let mut reader = self.0.get_read(start)?;
        // A header starts with the page's type, and then its uncompressed size, which zigzag encoding doubles.
        if let [NEXT_I32, _, NEXT_I32, size @ ..] = reader.fill_buf()?
            && varint(&mut &*size)? / 2 > MAX_PAGE_BYTES
        {
            return Err(ParquetError::External(Box::new(LargePage)));
        }
        Ok(reader)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        self.0.get_bytes(start, length)
    }
}

/// Parquet's variable-length integers are those of Protocol Buffers.
fn varint(bytes: &mut &[u8]) -> Result<usize> {
    prost::decode_length_delimiter(bytes).map_err(|cause| ParquetError::General(cause.to_string()))
}

/// Reads every page of a column, and finds a row that has too many values in it.
fn long_list(pages: SerializedPageReader<SmallPages>, column: &ColumnChunkMetaData) -> Result<Option<usize>> {
    let level_bits = (i16::BITS - column.column_descr().max_rep_level().leading_zeros()) as usize;
    let mut lists = Lists::default();
    for page in pages {
        let page = page?;
        let levels = match &page {
            _ if level_bits == 0 => continue,
            // Here the levels follow their length, which takes four bytes.
            Page::DataPage { buf, rep_level_encoding: Encoding::RLE, .. } => buf.get(4..).unwrap_or_default(),
            Page::DataPageV2 { buf, .. } => buf,
            _ => continue,
        };
        lists.add_page(levels, level_bits, page.num_values() as usize)?;
        if lists.values > MAX_LIST_VALUES {
            return Ok(Some(lists.rows.saturating_sub(1)));
        }
    }
    Ok(None)
}

/// Follows a column's repetition levels, of which 0 starts a row.
#[derive(Default)]
struct Lists {
    rows: usize,
    /// How many values the last row has. Counting stops at the first row that has too many.
    values: usize,
}

impl Lists {
    /// `levels` are in Parquet's hybrid of run lengths and bit packing, which the crate decodes only into memory.
    fn add_page(&mut self, mut levels: &[u8], level_bits: usize, mut count: usize) -> Result<()> {
        while count > 0 {
            let header = varint(&mut levels)?;
            let is_packed = header % 2 == 1;
            let length = header / 2;
            let len = if is_packed { length.saturating_mul(level_bits) } else { level_bits.div_ceil(8) };
            let (bytes, rest) = levels.split_at(len.min(levels.len()));
            levels = rest;
            if is_packed {
                let packed = count.min(bytes.len() * 8 / level_bits);
                let is_set = |bit: usize| (bytes[bit / 8] >> (bit % 8)) & 1 == 1;
                for index in 0..packed {
                    self.add_run(!(index * level_bits..(index + 1) * level_bits).any(is_set), 1);
                }
                count -= packed;
            } else {
                let repeated = count.min(length);
                self.add_run(bytes.iter().all(|byte| *byte == 0), repeated);
                count -= repeated;
            }
        }
        Ok(())
    }

    fn add_run(&mut self, starts_rows: bool, count: usize) {
        if self.values > MAX_LIST_VALUES || count == 0 {
            return;
        }
        if starts_rows {
            self.rows += count;
            self.values = 1;
        } else {
            self.values += count;
        }
    }
}

/// Finds a row that has too much text in a column. The values only point into their page or their dictionary.
fn long_text(file: &File, column: &ColumnChunkMetaData, rows: usize) -> Result<Option<usize>> {
    if column.column_type() != Type::BYTE_ARRAY {
        return Ok(None);
    }
    let pages = SerializedPageReader::new(Arc::new(file.try_clone()?), column, rows, None)?;
    let mut reader = ColumnReaderImpl::<ByteArrayType>::new(column.column_descr_ptr(), Box::new(pages));
    let mut definitions = Vec::new();
    let mut repetitions = Vec::new();
    let mut values = Vec::new();
    for row in 0..rows {
        let (rows_read, ..) =
            reader.read_records(1, Some(&mut definitions), Some(&mut repetitions), &mut values)?;
        if rows_read == 0 {
            break;
        }
        if values.drain(..).map(|value| value.len()).sum::<usize>() > MAX_SKIPPED_BYTES {
            return Ok(Some(row));
        }
        definitions.clear();
        repetitions.clear();
    }
    Ok(None)
}
