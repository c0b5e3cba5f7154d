//! The rows of a data set, by number. Their tokens are read when they are needed.

use std::path::Path;
use std::sync::Arc;

use super::format::{Entry, Store, Summary, Writer};
use crate::data::check::RowId;
use crate::data::example::{Example, Extra, PromptHashes};
use crate::data::source::{Location, Position};
use crate::error::{Error, Result};

#[derive(Clone)]
pub struct Examples {
    store: Arc<Store>,
    files: Arc<[Arc<Path>]>,
    /// The numbers of its rows in the store, unless it has all of them.
    rows: Option<Arc<[u32]>>,
    /// The class of each of the store's labels.
    classes: Option<Arc<[u32]>>,
    padding: Option<Padding>,
}

/// The lengths to which rows grow when their answers are sampled.
#[derive(Clone, Copy)]
struct Padding {
    answer: usize,
    row: usize,
}

impl Padding {
    fn of(self, entry: Entry) -> usize {
        self.answer.saturating_sub(entry.targets as usize).min(self.row.saturating_sub(entry.tokens as usize))
    }
}

impl Examples {
    pub fn new(store: Store, files: Arc<[Arc<Path>]>) -> Self {
        Self { store: store.into(), files, rows: None, classes: None, padding: None }
    }

    pub fn of(examples: &[Example]) -> Result<Self> {
        let mut writer = Writer::new(Vec::new());
        for (example, file) in examples.iter().zip(0..) {
            let entry = Entry::new(example.hash(), PromptHashes::default());
            writer.push(example, entry, file).map_err(Error::failure)?;
        }
        let store = writer.finish(Summary::default()).and_then(Store::hold).map_err(Error::failure)?;
        let files = examples.iter().map(|example| example.location.file.clone()).collect();
        Ok(Self::new(store, files))
    }

    pub fn len(&self) -> usize {
        self.rows.as_ref().map_or(self.store.rows, |rows| rows.len())
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn stored(&self, row: usize) -> usize {
        self.rows.as_ref().map_or(row, |rows| rows[row] as usize)
    }

    pub fn get(&self, row: usize) -> Example {
        let locate = |file: u32, position: Position| self.locate((file, position));
        let mut example = self.store.example(self.stored(row), locate);
        if let (Extra::Class { target, .. }, Some(classes)) = (&mut example.extra, &self.classes) {
            target.renumber(|label| classes[label as usize]);
        }
        if let Some(padding) = self.padding {
            let len = example.tokens.len() + padding.of(self.store.entry(self.stored(row)));
            example.tokens.resize(len, 0);
            example.labels.resize(len, 0);
        }
        example
    }

    pub fn iter(&self) -> impl Iterator<Item = Example> {
        (0..self.len()).map(|row| self.get(row))
    }

    /// For a pair, this counts both sides, each with its prompt.
    pub fn tokens(&self, row: usize) -> usize {
        self.entry(row).tokens as usize
    }

    pub fn token_count(&self, rows: &[usize]) -> usize {
        rows.iter().map(|row| self.tokens(*row)).sum()
    }

    /// The most tokens of a row.
    pub fn longest(&self) -> usize {
        self.entries().map(|entry| entry.tokens as usize).max().unwrap_or(0)
    }

    pub fn entry(&self, row: usize) -> Entry {
        let mut entry = self.store.entry(self.stored(row));
        let added = self.padding.map_or(0, |padding| padding.of(entry)) as u32;
        entry.tokens += added;
        entry.targets += added;
        entry
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        (0..self.len()).map(|row| self.entry(row))
    }

    /// One row for each that the files gave: of a row that was split, the first piece.
    pub fn row_starts(&self) -> impl Iterator<Item = usize> {
        (0..self.len()).filter(|row| !self.entry(*row).continues)
    }

    /// This covers all the store's rows, even for a subset.
    pub fn summary(&self) -> &Summary {
        &self.store.summary
    }

    pub fn locate(&self, (file, position): RowId) -> Location {
        Location { file: self.files[file as usize].clone(), position }
    }

    /// A file that two sources name has two numbers.
    pub fn file_number(&self, row: usize) -> usize {
        self.store.file_number(self.stored(row)) as usize
    }

    pub fn subset(&self, has: impl Fn(usize) -> bool) -> Self {
        self.select(&Vec::from_iter((0..self.len()).filter(|row| has(*row))))
    }

    /// These rows, in this order. A row may come several times.
    pub fn select(&self, rows: &[usize]) -> Self {
        let rows = rows.iter().map(|row| self.stored(*row) as u32);
        Self { rows: Some(rows.collect()), ..self.clone() }
    }

    /// Stands for the longest rows that sampling can make: each has an `answer` of so many tokens, within the `row`'s.
    pub fn with_longest_answers(&self, answer: usize, row: usize) -> Self {
        Self { padding: Some(Padding { answer, row }), ..self.clone() }
    }

    pub fn with_classes(self, classes: Vec<u32>) -> Self {
        Self { classes: Some(classes.into()), ..self }
    }
}
