//! The files that a recipe's paths, globs, folders and Hub data sets name.

mod folder;
mod walk;

use std::path::{Path, PathBuf};

use super::stream::{DataFile, Format};
use crate::config::{RowKind, Source};
use crate::error::Result;
use crate::hub::ReadOptions;

/// A data file that is found, and not yet opened.
#[derive(Debug, Clone)]
pub struct DataPath {
    pub path: PathBuf,
    pub options: ReadOptions,
}

impl DataPath {
    pub fn of(path: &Path) -> Self {
        Self { path: path.to_owned(), options: ReadOptions::default() }
    }

    pub fn open(&self) -> Result<DataFile> {
        let mut file = DataFile::open(&self.path)?;
        file.options = self.options.clone();
        Ok(file)
    }

    /// Opens it to train or evaluate on rows of this `kind`.
    pub fn open_for(&self, kind: RowKind) -> Result<DataFile> {
        let mut file = self.open()?;
        // CoNLL files are often named `train.txt`, and plain text has no tags to train on.
        if file.format == Format::Plain && kind == RowKind::Words {
            file.format = Format::Conll;
        }
        Ok(file)
    }
}

/// `key` is the recipe's, and decides which split a folder, a glob or a Hub data set gives.
pub fn expand(source: &Source, key: &str) -> Result<Vec<DataPath>> {
    if let Some(split) = source.on_hub() {
        let (paths, options) = split.files(key)?;
        return Ok(paths.into_iter().map(|path| DataPath { path, options: options.clone() }).collect());
    }
    let given = Path::new(source.path());
    if given.exists() && !given.is_dir() {
        return Ok(vec![DataPath::of(given)]);
    }
    Ok(folder::data_files(source.path(), key)?.iter().map(|path| DataPath::of(path)).collect())
}
