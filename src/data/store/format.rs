//! Tokenized rows, in memory or in a mapped file: their records, an index, a summary as JSON, and a trailer.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::Mmap;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::record;
use crate::data::check::{Finding, Findings, RowId};
use crate::data::example::{Example, PromptHashes};
use crate::data::layout::Label;
use crate::data::prompting::Prompting;
use crate::data::source::{Location, Note, Position};
use crate::files;

const ENTRY_BYTES: usize = 48;
/// The length of the records, the number of rows, and a checksum of all before it.
const TRAILER_BYTES: usize = 24;
/// Touched pages count as resident memory, so they are given back after this many rows are read.
const READS_HELD: usize = 64;

/// What reading the files found.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    /// Each file has its own notes.
    pub notes: Vec<Vec<Note>>,
    /// This includes the rows that were left out.
    pub rows_read: usize,
    pub findings: Findings,
    /// A classifier's different labels, each with its first row. A record's label is an index of this.
    pub labels: Vec<(Label, RowId)>,
    pub prompting: Prompting,
    /// The most tokens of a row, or of one side of a pair.
    pub longest: usize,
    /// The same before any cut or split, of the rows that stop the run for their length.
    pub longest_unfit: usize,
    /// The rows that became several.
    pub split_rows: usize,
    /// The tokens that the length limits have cut or dropped.
    pub lost_tokens: u64,
}

/// What is known of a row without reading its record.
#[derive(Clone, Copy, Default)]
pub struct Entry {
    start: u64,
    /// A hash of its tokens and labels.
    pub hash: u64,
    pub tokens: u32,
    pub targets: u32,
    pub prompts: PromptHashes,
    /// The tokens that were cut from it.
    pub lost: u32,
    /// Whether it is a later piece of a row that was split.
    pub continues: bool,
}

impl Entry {
    /// The writer fills in the rest.
    pub fn new(hash: u64, prompts: PromptHashes) -> Self {
        Self { hash, prompts, ..Self::default() }
    }

    fn to_words(self) -> [u64; ENTRY_BYTES / 8] {
        let join = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let counts = join(self.tokens, self.targets);
        let cuts = join(self.lost, self.continues.into());
        [self.start, self.hash, counts, self.prompts.first, self.prompts.last, cuts]
    }

    fn from_words([start, hash, counts, first, last, cuts]: [u64; ENTRY_BYTES / 8]) -> Self {
        Self {
            start,
            hash,
            tokens: counts as u32,
            targets: (counts >> 32) as u32,
            prompts: PromptHashes { first, last },
            lost: cuts as u32,
            continues: cuts >> 32 != 0,
        }
    }
}

pub struct Writer<W> {
    output: W,
    checksum: Xxh3,
    written: u64,
    index: Vec<Entry>,
    row_ids: Vec<RowId>,
}

impl<W: Write> Writer<W> {
    pub fn new(output: W) -> Self {
        Self { output, checksum: Xxh3::new(), written: 0, index: Vec::new(), row_ids: Vec::new() }
    }

    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.checksum.update(bytes);
        self.written += bytes.len() as u64;
        self.output.write_all(bytes)
    }

    /// `file` is the number of the example's file.
    pub fn push(&mut self, example: &Example, entry: Entry, file: u32) -> io::Result<()> {
        let targets = example.sides().map(|side| side.target_count() as u32).sum();
        let tokens = example.token_count() as u32;
        self.index.push(Entry { start: self.written, tokens, targets, ..entry });
        self.row_ids.push((file, example.location.position));
        let mut bytes = Vec::new();
        record::encode(example, file, &mut bytes);
        self.put(&bytes)
    }

    pub fn finish(mut self, mut summary: Summary) -> io::Result<W> {
        let index = std::mem::take(&mut self.index);
        let records = self.written;
        for row in repeats(&index) {
            summary.findings.note(Finding::Repeated, self.row_ids[row as usize], None);
        }
        for entry in &index {
            self.put(entry.to_words().map(u64::to_le_bytes).as_flattened())?;
        }
        self.put(&serde_json::to_vec(&summary)?)?;
        self.put([records, index.len() as u64].map(u64::to_le_bytes).as_flattened())?;
        self.put(&self.checksum.digest().to_le_bytes())?;
        Ok(self.output)
    }
}

/// The rows that equal an earlier one, in order.
fn repeats(index: &[Entry]) -> Vec<u32> {
    // Two texts may have the same first piece, but their prompts' hashes cover all of them.
    let key = |row: u32| (index[row as usize].hash, index[row as usize].prompts.last);
    let mut rows: Vec<u32> = (0..index.len() as u32).filter(|row| !index[*row as usize].continues).collect();
    rows.sort_unstable_by_key(|row| (key(*row), *row));
    let same_hash = |pair: &&[u32]| key(pair[0]) == key(pair[1]);
    let mut repeats: Vec<u32> = rows.windows(2).filter(same_hash).map(|pair| pair[1]).collect();
    repeats.sort_unstable();
    repeats
}

enum Bytes {
    Held(Vec<u8>),
    Mapped(Mmap),
}

pub struct Store {
    bytes: Bytes,
    index_start: usize,
    pub rows: usize,
    pub summary: Summary,
    reads: AtomicUsize,
}

fn word_at(bytes: &[u8], start: usize) -> u64 {
    bytes[start..].first_chunk().map_or(0, |word| u64::from_le_bytes(*word))
}

impl Store {
    pub fn hold(bytes: Vec<u8>) -> io::Result<Self> {
        Self::over(Bytes::Held(bytes))
    }

    /// Fails unless the file, which is read from its start, is whole.
    #[allow(unsafe_code)]
    pub fn map(file: &File) -> io::Result<Self> {
        // SAFETY: these files are only ever replaced by a rename, never changed in place.
        let map = unsafe { Mmap::map(file)? };
        let len = map.len().checked_sub(TRAILER_BYTES).ok_or(io::ErrorKind::InvalidData)? + 16;
        if files::checksum(file.take(len as u64))? != word_at(&map, len) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Self::over(Bytes::Mapped(map))
    }

    fn over(bytes: Bytes) -> io::Result<Self> {
        let mut store = Self { bytes, index_start: 0, rows: 0, summary: Summary::default(), reads: 0.into() };
        let trailer = store.bytes().len() - TRAILER_BYTES;
        [store.index_start, store.rows] = [0, 8].map(|at| word_at(store.bytes(), trailer + at) as usize);
        let summary = store.bytes().get(store.index_start + store.rows * ENTRY_BYTES..trailer);
        store.summary = serde_json::from_slice(summary.unwrap_or_default())?;
        Ok(store)
    }

    fn bytes(&self) -> &[u8] {
        match &self.bytes {
            Bytes::Held(bytes) => bytes,
            Bytes::Mapped(map) => map,
        }
    }

    pub fn entry(&self, row: usize) -> Entry {
        let start = self.index_start + row * ENTRY_BYTES;
        Entry::from_words(std::array::from_fn(|word| word_at(self.bytes(), start + 8 * word)))
    }

    pub fn example(&self, row: usize, locate: impl Fn(u32, Position) -> Location) -> Example {
        let example = record::decode(&self.bytes()[self.entry(row).start as usize..], locate);
        if self.reads.fetch_add(1, Ordering::Relaxed).is_multiple_of(READS_HELD) {
            self.release();
        }
        example
    }

    /// The number of the file that a row is from.
    pub fn file_number(&self, row: usize) -> u32 {
        record::file_number(&self.bytes()[self.entry(row).start as usize..])
    }

    #[allow(unsafe_code)]
    fn release(&self) {
        #[cfg(unix)]
        if let Bytes::Mapped(map) = &self.bytes {
            // SAFETY: the map is read-only, so a page comes back from the file as it was.
            unsafe { map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed).ok() };
        }
    }
}
