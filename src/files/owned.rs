//! The record of the files that `peft` wrote in a folder, and the only code that removes or replaces them.
//!
//! A file is ours while it has the checksum that we wrote it with. Any other file is the user's, whatever its name:
//! it stays where it is or, if its name is needed, gets another.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::atomic::{self, Staging};
use crate::error::{Error, Result};

pub const RECORD_FILE: &str = "peft-files.json";
const FORMAT_VERSION: u64 = 1;
/// No program reads this file, so the user's own keeps its name, and ours is left out.
pub const README_FILE: &str = "README.md";

#[derive(Default, Serialize, Deserialize)]
struct Record {
    format_version: u64,
    /// A file that is being replaced has two checksums, so that it is ours whenever the process is killed.
    files: BTreeMap<String, BTreeSet<String>>,
}

pub struct Owned {
    folder: PathBuf,
    record: Record,
}

/// The checksum of a plain file. A link is never ours, whatever it leads to.
pub fn checksum_of(path: &Path) -> Option<String> {
    if !path.symlink_metadata().ok()?.is_file() {
        return None;
    }
    let checksum = fs::File::open(path).and_then(super::checksum).ok()?;
    Some(format!("{checksum:016x}"))
}

/// Renames what is at `path` to the first free name that `name_of` gives, from the number 1 on.
pub fn move_aside(path: &Path, name_of: impl Fn(usize) -> PathBuf) -> Result<PathBuf> {
    let mut number = 1;
    while name_of(number).symlink_metadata().is_ok() {
        number += 1;
    }
    atomic::rename(path, &name_of(number))?;
    Ok(name_of(number))
}

/// `recipe.toml` becomes `recipe.kept.toml`, then `recipe.kept-2.toml`, and so on.
pub fn keep_aside(path: &Path) -> Result<()> {
    let aside = move_aside(path, |number| {
        let mark = if number == 1 { "kept".to_owned() } else { format!("kept-{number}") };
        path.with_extension(mark).with_added_extension(path.extension().unwrap_or_default())
    })?;
    tracing::warn!("{} may hold changes of yours, so it is kept as {}", path.display(), aside.display());
    Ok(())
}

impl Owned {
    /// Where the record is missing or damaged, no file is ours.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(RECORD_FILE);
        let stored: serde_json::Value = super::read_json(&path).unwrap_or_default();
        super::check_format(&path, &stored, FORMAT_VERSION)?;
        let mut record: Record = serde_json::from_value(stored).unwrap_or_default();
        // The record may come from anywhere, and must not reach outside its folder.
        let is_name = |part: &str| Path::new(part).file_name() == Some(part.as_ref());
        record.files.retain(|name, _| name.splitn(2, '/').all(is_name));
        Ok(Self { folder: folder.to_owned(), record })
    }

    pub fn is_recorded(&self) -> bool {
        self.record.format_version > 0
    }

    /// Whether `peft` once wrote a file of this name here. It may have been changed since.
    pub fn lists(&self, name: &str) -> bool {
        self.record.files.contains_key(name)
    }

    pub fn owns(&self, name: &str) -> bool {
        let Some(written) = self.record.files.get(name) else { return false };
        !self.is_behind_link(name)
            && checksum_of(&self.folder.join(name)).is_some_and(|found| written.contains(&found))
    }

    /// The folder of a name such as `folder/name`.
    fn inner_folder(&self, name: &str) -> Option<PathBuf> {
        name.split_once('/').map(|(inner, _)| self.folder.join(inner))
    }

    fn is_behind_link(&self, name: &str) -> bool {
        self.inner_folder(name).is_some_and(|inner| inner.is_symlink())
    }

    /// The names of all files that are ours.
    pub fn names(&self) -> Vec<String> {
        self.record.files.keys().filter(|name| self.owns(name)).cloned().collect()
    }

    /// Records that the files of these `names`, as far as they are there, are as `peft` wrote them.
    pub fn adopt(&mut self, names: &[impl AsRef<str>]) -> Result<()> {
        for name in names {
            if let Some(checksum) = checksum_of(&self.folder.join(name.as_ref())) {
                self.record.files.insert(name.as_ref().to_owned(), [checksum].into());
            }
        }
        self.save()
    }

    fn save(&mut self) -> Result<()> {
        self.record.format_version = FORMAT_VERSION;
        atomic::write_json(&self.folder.join(RECORD_FILE), &self.record)
    }

    pub fn write_file(&mut self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        self.write(&[], |staging| atomic::write(&staging.join(name), contents))
    }

    /// Puts the files that `fill` makes into the folder. A folder that is not there yet appears whole. In one that
    /// is, the files that are named in `last` appear last, in that order.
    pub fn write(&mut self, last: &[&str], fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        if !self.folder.exists() {
            atomic::write_folder(&self.folder, |staging| {
                fill(staging)?;
                Self::open(staging)?.adopt(&super::paths_in(staging)?)
            })?;
            *self = Self::open(&self.folder)?;
            return Ok(());
        }

        let staging = Staging::new(&self.folder)?;
        staging.fill(&self.folder, fill)?;
        let mut written = Vec::new();
        for name in atomic::ordered(super::paths_in(staging.path())?, last) {
            let checksum = checksum_of(&staging.path().join(&name));
            let checksum =
                checksum.ok_or_else(|| Error::unwritable(&self.folder.join(&name), "it is gone"))?;
            if self.make_way(&name, &checksum)? {
                self.record.files.entry(name.clone()).or_default().insert(checksum.clone());
                written.push((name, checksum));
            }
        }
        self.save()?;
        for (name, checksum) in written {
            atomic::rename(&staging.path().join(&name), &self.folder.join(&name))?;
            self.record.files.insert(name, [checksum].into());
        }
        self.save()
    }

    /// Returns whether a file with this `checksum` may take the `name`.
    fn make_way(&self, name: &str, checksum: &str) -> Result<bool> {
        if let Some(inner) = self.inner_folder(name) {
            if inner.is_symlink() || inner.is_file() {
                keep_aside(&inner)?;
            }
            super::create_folder(&inner)?;
        }
        let path = self.folder.join(name);
        let is_free = path.symlink_metadata().is_err();
        if is_free || self.owns(name) || checksum_of(&path).as_deref() == Some(checksum) {
            return Ok(true);
        }
        if name == README_FILE {
            tracing::warn!(
                "{} is not as `peft` wrote it, so it stays, and no model card is written there",
                path.display()
            );
            return Ok(false);
        }
        keep_aside(&path)?;
        Ok(true)
    }

    /// Frees these `names`, in their order: our files are removed, and the user's are kept.
    pub fn remove(&mut self, names: &[impl AsRef<str>]) -> Result<()> {
        let listed = self.record.files.len();
        for name in names.iter().map(AsRef::as_ref) {
            let path = self.folder.join(name);
            if self.owns(name) {
                super::remove(&path)?;
                if let Some(inner) = self.inner_folder(name) {
                    // It stays if it holds anything else.
                    fs::remove_dir(inner).ok();
                }
            } else if path.symlink_metadata().is_ok() && name != README_FILE && !self.is_behind_link(name) {
                // Under its name, it would pass for a part of what is written here next.
                keep_aside(&path)?;
            }
            self.record.files.remove(name);
        }
        if self.record.files.len() == listed { Ok(()) } else { self.save() }
    }

    /// Removes the folder, if all in it is ours. Otherwise it frees `names` and removes the rest of our files.
    pub fn discard(mut self, names: &[&str]) -> Result<()> {
        let present = super::paths_in(&self.folder)?;
        if present.iter().all(|name| name == RECORD_FILE || self.owns(name)) {
            // The folder vanishes at once. If this is cut short, what is left has a name that says so.
            let doomed = atomic::partial_path(&self.folder);
            atomic::rename(&self.folder, &doomed)?;
            return match fs::remove_dir_all(&doomed) {
                Err(cause) if doomed.exists() => Err(Error::unwritable(&doomed, cause)),
                _ => Ok(()),
            };
        }
        self.remove(names)?;
        self.remove(&self.names())?;
        let mut kept = super::names_in(&self.folder)?;
        kept.retain(|name| name != RECORD_FILE);
        tracing::info!("{} stays, for what else it holds: {:.200}", self.folder.display(), kept.join(", "));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_cannot_name_a_file_outside_its_folder() {
        let root = tempfile::tempdir().unwrap();
        let run = root.path().join("run");
        let outside = root.path().join("notes.txt");
        fs::create_dir_all(run.join("mine")).unwrap();
        fs::write(&outside, "mine").unwrap();
        let checksums = [checksum_of(&outside).unwrap()];
        let files = serde_json::json!({ "../notes.txt": checksums, outside.to_str().unwrap(): checksums });
        let record = serde_json::json!({ "format_version": 1, "files": files });
        fs::write(run.join(RECORD_FILE), record.to_string()).unwrap();
        Owned::open(&run).unwrap().discard(&[]).unwrap();
        assert!(outside.exists());
    }

    #[test]
    fn each_changed_version_of_a_file_is_kept_under_a_name_of_its_own() {
        let root = tempfile::tempdir().unwrap();
        let read = |name: &str| fs::read_to_string(root.path().join(name)).unwrap();
        let mut owned = Owned::open(root.path()).unwrap();
        for edit in ["first", "second"] {
            owned.write_file("a.toml", "ours").unwrap();
            owned.write_file("a.toml", "ours again").unwrap();
            fs::write(root.path().join("a.toml"), edit).unwrap();
        }
        owned.remove(&["a.toml"]).unwrap();
        assert_eq!(
            super::super::names_in(root.path()).unwrap(),
            ["a.kept-2.toml", "a.kept.toml", RECORD_FILE]
        );
        assert_eq!([read("a.kept.toml"), read("a.kept-2.toml")], ["first", "second"]);
    }
}
