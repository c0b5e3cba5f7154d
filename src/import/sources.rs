//! Turns the arguments of Python's `load_dataset` into sources of `data.train` and `data.eval`.

use std::path::{Path, PathBuf};

use serde_json::Value;
use toml::Table;

use super::draft::{Draft, Source};
use super::keys::Keys;
use crate::files::data_names::extension;
use crate::files::expand_home;

/// With one of these as its path, `load_dataset` reads the local `data_files`.
const READERS: [&str; 4] = ["json", "csv", "parquet", "text"];
const EXTENSIONS: [&str; 9] = ["json", "jsonl", "csv", "tsv", "parquet", "txt", "arrow", "gz", "zst"];

/// The other trainer's keys for the arguments of `load_dataset`.
pub struct DatasetKeys {
    pub path: String,
    pub name: String,
    pub split: String,
    pub revision: String,
    pub data_files: String,
}

impl DatasetKeys {
    /// The keys of the map `item`, which have the arguments' own names.
    pub fn under(item: &str) -> Self {
        Self {
            path: format!("{item}.path"),
            name: format!("{item}.name"),
            split: format!("{item}.split"),
            revision: format!("{item}.revision"),
            data_files: format!("{item}.data_files"),
        }
    }
}

fn exists(path: &Path) -> bool {
    let has_match = || glob::glob(&path.to_string_lossy()).is_ok_and(|mut matches| matches.next().is_some());
    path.exists() || has_match()
}

/// A file, a folder or a glob, as it is reached from the current folder.
///
/// The trainers count from where they are started. If that is not here, it is the config's folder or one above it.
pub fn locate(keys: &mut Keys, draft: &Draft, key: &str, given: &str) -> Option<String> {
    let path = expand_home(Path::new(given));
    if exists(&path) {
        return Some(path.display().to_string());
    }
    let mut candidates = draft.file.ancestors().skip(1).map(|folder| folder.join(&path));
    let found = candidates.find(|candidate| exists(candidate))?.display().to_string();
    keys.differs(key, format!("{given} is not in the current folder, so {found} is used"));
    Some(found)
}

/// The sources of one data set, each with the keys of `layout`.
pub fn read(
    keys: &mut Keys,
    draft: &Draft,
    names: &DatasetKeys,
    usual_split: &str,
    layout: &Table,
) -> Vec<Source> {
    let name = keys.text(&names.name);
    let revision = keys.text(&names.revision);
    let split = keys.text(&names.split).unwrap_or_else(|| usual_split.to_owned());
    let (split, rows) = parse_split(keys, &names.split, &split, usual_split == "train");
    let files = data_files(keys, &names.data_files, &split);
    let Some(path) = keys.text(&names.path) else {
        keys.refuse(&names.path, "is missing");
        return Vec::new();
    };
    if path.contains("://") || files.iter().any(|file| file.contains("://")) {
        keys.refuse(&names.path, "has its rows at a URL; download them, and give their path");
        return Vec::new();
    }

    let is_reader = READERS.contains(&path.as_str());
    let local = if is_reader { Some(String::new()) } else { locate(keys, draft, &names.path, &path) };
    let mut tables = Vec::new();
    if let Some(local) = local {
        for path in local_paths(keys, draft, names, &local, &files, &split) {
            tables.push(Table::from_iter([("path".to_owned(), path.into())]));
        }
        keys.no_effect(&names.revision, "the data set is local");
        if name.is_some() {
            keys.refuse(
                &names.name,
                "is a configuration of a local data set; name its files in `data_files`",
            );
        }
    } else if is_local_name(&path) {
        keys.refuse(&names.path, format!("is {path}, which {NOT_FOUND}"));
    } else {
        let mut table = Table::from_iter([("path".to_owned(), path.into())]);
        for (key, value) in [("name", name), ("split", Some(split)), ("revision", revision)] {
            if let Some(value) = value {
                table.insert(key.to_owned(), value.into());
            }
        }
        if !files.is_empty() {
            table.insert("data_files".to_owned(), files.into());
        }
        tables.push(table);
    }
    if tables.len() > 1 && rows.contains_key("max_rows") {
        keys.refuse(&names.split, "counts rows across several files; list each as a data set of its own");
    }
    let source = |mut table: Table| {
        table.extend(rows.clone());
        table.extend(layout.clone());
        Source::new(table, &names.path)
    };
    tables.into_iter().map(source).collect()
}

pub const NOT_FOUND: &str = "is not there; run `peft import` in the folder where the trainer is started";

/// Whether `path` cannot be the id of a data set on the Hub.
fn is_local_name(path: &str) -> bool {
    path.starts_with(['.', '/', '~'])
        || path.ends_with('/')
        || path.contains(['\\', '*'])
        || path.matches('/').count() > 1
        || EXTENSIONS.contains(&extension(path).as_str())
}

/// `data_files` is one name, a list, or either of those for each split.
fn data_files(keys: &mut Keys, key: &str, split: &str) -> Vec<String> {
    let given = match keys.take(key) {
        None => return Vec::new(),
        Some(Value::Object(mut splits)) => splits.remove(split).unwrap_or_default(),
        Some(given) => given,
    };
    if let Value::String(file) = given {
        return vec![file];
    }
    serde_json::from_value(given).unwrap_or_else(|_| {
        keys.refuse(key, format!("must give a file or a list of files for the split `{split}`"));
        Vec::new()
    })
}

/// Splits `train[:500]` into the split's name, and the keys of a source that take as many rows.
fn parse_split(keys: &mut Keys, key: &str, given: &str, is_training: bool) -> (String, Table) {
    let (name, slice) = given.split_at(given.find(['[', '+']).unwrap_or(given.len()));
    let end = slice.strip_prefix("[:").or(slice.strip_prefix("[0:")).and_then(|rest| rest.strip_suffix(']'));
    let count = end.and_then(|end| end.parse::<u32>().ok());
    let percent = end.and_then(|end| end.strip_suffix('%')?.parse::<u8>().ok());
    let mut rows = Table::new();
    if let Some(count) = count {
        rows.insert("max_rows".to_owned(), count.into());
    } else if let Some(percent) = percent.filter(|percent| is_training && *percent <= 100) {
        rows.insert("weight".to_owned(), (f64::from(percent) / 100.0).into());
        keys.differs(
            key,
            format!("a seeded {percent}% of the rows is trained on, and not the first {percent}%"),
        );
    } else if !slice.is_empty() {
        keys.refuse(
            key,
            format!("is `{given}`, and `peft` takes a whole split or its first rows: `{name}[:1000]`"),
        );
    }
    (name.to_owned(), rows)
}

/// The files of a split of the local file or folder `local`, which is empty if there are only `files`.
fn local_paths(
    keys: &mut Keys,
    draft: &Draft,
    names: &DatasetKeys,
    local: &str,
    files: &[String],
    split: &str,
) -> Vec<String> {
    let folder = Path::new(local);
    let mut paths = Vec::new();
    for file in files {
        let inside = Some(folder.join(file)).filter(|path| exists(path));
        let found = inside.map(|path| path.display().to_string());
        match found.or_else(|| locate(keys, draft, &names.data_files, file)) {
            Some(path) => paths.push(path),
            None => keys.refuse(&names.data_files, format!("names {file}, which {NOT_FOUND}")),
        }
    }
    if !files.is_empty() {
        return paths;
    }
    if local.is_empty() {
        keys.refuse(&names.path, "names a format, but no `data_files`");
    } else if split == "train" || folder.is_file() {
        paths.push(local.to_owned());
    } else {
        let escaped = PathBuf::from(glob::Pattern::escape(local));
        let pattern = escaped.join("**").join(format!("*{}*", glob::Pattern::escape(split)));
        match [folder.join(split), pattern].into_iter().find(|path| exists(path)) {
            Some(path) => paths.push(path.display().to_string()),
            None => keys.refuse(&names.path, format!("has no file of the split `{split}`")),
        }
    }
    paths
}

/// Reads a number of rows that the other trainer draws at random, as a source's `max_rows`.
pub fn drawn_rows(keys: &mut Keys, key: &str) -> Option<i64> {
    let count = keys.count(key)?;
    keys.differs(
        key,
        format!(
            "the first {count} rows are taken, and none twice; a `weight` takes a random share, or repeats rows"
        ),
    );
    Some(count)
}

/// The keys of a source that say how its rows are read.
pub fn layout<const N: usize>(templates: [(&str, String); N]) -> Table {
    templates.into_iter().map(|(key, template)| (key.to_owned(), template.into())).collect()
}
