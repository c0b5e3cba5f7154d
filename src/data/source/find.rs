//! The files that a recipe's paths, globs and folders name.

use std::path::{Path, PathBuf};

use super::row::FORMATS;
use super::stream::{DataFile, Format};
use crate::config::Files;
use crate::error::{Error, Result};

/// The names of the files that describe a data set start with these, in lower case.
const DESCRIPTIONS: [&str; 5] = ["readme", "license", "licence", "dataset_info", "dataset_dict"];

/// A data file that is found, and not yet opened.
#[derive(Debug, Clone)]
pub struct DataPath {
    pub path: PathBuf,
}

impl DataPath {
    pub fn of(path: &Path) -> Self {
        Self { path: path.to_owned() }
    }

    pub fn open(&self) -> Result<DataFile> {
        DataFile::open(&self.path)
    }
}

/// A glob's and a folder's files come in sorted order.
pub fn expand(files: &Files, key: &str) -> Result<Vec<DataPath>> {
    let mut paths = Vec::new();
    for source in &files.0 {
        if let Some(split) = source.on_hub() {
            paths.extend(split.files(key)?);
            continue;
        }
        let given = source.path();
        let named = if Path::new(given).exists() { vec![given.into()] } else { matches(given)? };
        if named.is_empty() {
            return Err(Error::unreadable(Path::new(given), "no file has or matches that name"));
        }
        for path in named {
            paths.extend(if path.is_dir() { data_files_in(&path)? } else { vec![path] });
        }
    }
    Ok(paths.into_iter().map(|path| DataPath { path }).collect())
}

/// As in a shell, `*` does not match a hidden file.
fn matches(pattern: &str) -> Result<Vec<PathBuf>> {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let found = glob::glob_with(pattern, options).into_iter().flatten().collect::<Result<Vec<_>, _>>();
    found.map_err(|cause| Error::unreadable(cause.path(), cause.error()))
}

fn data_files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let is_data = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let describes = name.ends_with(".md") || DESCRIPTIONS.iter().any(|start| name.starts_with(start));
        path.is_file() && Format::named_by(path).is_some() && !describes
    };
    let mut paths = matches(&format!("{}/**/*", glob::Pattern::escape(&folder.to_string_lossy())))?;
    paths.retain(is_data);
    if paths.is_empty() {
        return Err(Error::input(format!("the folder {} holds no data file", folder.display()), FORMATS));
    }
    Ok(paths)
}
