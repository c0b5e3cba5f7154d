//! Writes that are whole or absent. Until it is whole, a file or a folder has a name that only `peft` gives.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use peft_kernels::random::Key;
use serde::Serialize;
use tempfile::TempDir;

use super::{MODEL_CONFIG, create_folder};
use crate::error::{Error, Result};

const PARTIAL: &str = ".partial-peft-";

/// Where `path` lies while it is written or removed.
pub(super) fn partial_path(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default().display();
    path.with_file_name(format!("{PARTIAL}{}-{name}", std::process::id()))
}

/// Puts the name of `path` on the disk, which syncing the file itself does not.
fn sync_parent(path: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    match File::open(parent).and_then(|folder| folder.sync_all()) {
        // Only some systems can sync a folder.
        Err(cause) if [InvalidInput, PermissionDenied, Unsupported].contains(&cause.kind()) => Ok(()),
        synced => synced,
    }
}

/// The new name is on the disk when this returns.
pub(super) fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).and_then(|()| sync_parent(to)).map_err(|cause| Error::unwritable(to, cause))
}

/// Makes `path` appear whole or not at all. It is on the disk when this returns.
pub fn write_with(path: &Path, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let failed = |cause| Error::unwritable(path, cause);
    let partial = partial_path(path);
    let write = || {
        let file = File::create(&partial).map_err(failed)?;
        // The lock tells the file from one that a killed process has left.
        file.try_lock().ok();
        let mut file = BufWriter::new(file);
        fill(&mut file)?;
        file.flush().and_then(|()| file.get_ref().sync_all()).map_err(failed)?;
        rename(&partial, path)
    };
    write().inspect_err(|_| drop(fs::remove_file(&partial)))
}

pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    write_with(path, |file| file.write_all(contents.as_ref()).map_err(|cause| Error::unwritable(path, cause)))
}

/// Writes the file `name`, which may lie in a folder of its own within `folder`.
pub fn write_in(folder: &Path, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
    let path = folder.join(name);
    create_folder(path.parent().unwrap_or(folder))?;
    write(&path, contents)
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write(path, json_text(value)?)
}

/// The contents of a JSON file.
pub fn json_text(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value).map_err(Error::failure)? + "\n")
}

/// A folder in which files are made before they get their place. It goes when it is dropped.
pub(super) struct Staging {
    folder: TempDir,
    /// The lock tells the folder from one that a killed process has left.
    _lock: io::Result<File>,
}

impl Staging {
    pub fn new(parent: &Path) -> Result<Self> {
        create_folder(parent)?;
        let folder = tempfile::Builder::new().prefix(PARTIAL).tempdir_in(parent);
        let folder = folder.map_err(|cause| Error::unwritable(parent, cause))?;
        let lock = File::open(folder.path()).inspect(|folder| drop(folder.lock()));
        Ok(Self { folder, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Runs `fill` on this folder. Its errors name `destination`, since users never see this one.
    pub fn fill(&self, destination: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        fill(self.path()).map_err(|error| error.with_path_replaced(self.path(), destination))
    }
}

/// Those of `names` that are in `last` come last, in that order.
pub(super) fn ordered(mut names: Vec<String>, last: &[&str]) -> Vec<String> {
    names.sort_by_key(|name| last.iter().position(|late| late == name));
    names
}

/// Makes the folder `path`, which is absent or empty, appear whole or not at all.
pub fn write_folder(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    // A folder that is there stays: it may be a shell's current one, a link or a mount point.
    if path.is_dir() {
        let staging = Staging::new(path)?;
        staging.fill(path, fill)?;
        // A model's config goes last, so that a folder that has one is whole.
        for name in ordered(super::names_in(staging.path())?, &[MODEL_CONFIG]) {
            rename(&staging.path().join(&name), &path.join(&name))?;
        }
        return Ok(());
    }
    let absolute = std::path::absolute(path).map_err(|cause| Error::unwritable(path, cause))?;
    let staging = Staging::new(absolute.parent().unwrap_or(&absolute))?;
    staging.fill(path, fill)?;
    rename(staging.path(), &absolute)
}

/// Removes what killed processes were writing in `folder`. Unless the caller `has_it_alone`, an empty file or
/// folder stays, since its writer may be about to lock it.
pub fn remove_abandoned(folder: &Path, has_it_alone: bool) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if !entry.file_name().to_string_lossy().starts_with(PARTIAL) {
            continue;
        }
        let path = entry.path();
        let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
        let has_contents = if is_folder {
            fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_some())
        } else {
            entry.metadata().is_ok_and(|file| file.len() > 0)
        };
        let is_abandoned = match File::open(&path).map(|file| file.try_lock()) {
            Ok(Ok(())) => has_contents || has_it_alone,
            Ok(Err(fs::TryLockError::WouldBlock)) => false,
            // This file system has no locks.
            _ => has_it_alone,
        };
        if is_abandoned && is_folder {
            fs::remove_dir_all(&path).ok();
        } else if is_abandoned {
            fs::remove_file(&path).ok();
        }
    }
}

/// Fails unless `folder` takes files of these `sizes`, all at once. Only writing them meets quotas and `ulimit`.
pub fn try_writing(folder: &Path, sizes: &[usize]) -> io::Result<()> {
    // A file system that compresses would find room for any number of zeros.
    let noise: Vec<u64> = (0..1 << 15).map(|index| Key::new(index).bits()).collect();
    let noise: &[u8] = bytemuck::cast_slice(&noise);
    let mut held = Vec::new();
    for size in sizes {
        let mut file = tempfile::tempfile_in(folder)?;
        for written in (0..*size).step_by(noise.len()) {
            file.write_all(&noise[..noise.len().min(size - written)])?;
        }
        // A network file system tells of a full disk only now.
        file.sync_data()?;
        held.push(file);
    }
    Ok(())
}
