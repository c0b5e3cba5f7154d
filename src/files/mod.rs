//! Reading and writing files: text, tensors, and writes that are whole or absent.

pub mod data_names;
mod stored;
pub mod tensors;
pub mod text;
mod torch;

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::text::{line_at, read_text};
use crate::error::{Error, Result};

/// Every model's folder has this file.
pub const MODEL_CONFIG: &str = "config.json";

/// Reads a file that a program wrote.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|cause| damaged(path, cause))
}

pub fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::input(format!("{}: {cause}", path.display()), "the file is damaged or incomplete; get it again")
}

/// XXH3 of all that `contents` gives.
pub fn checksum(mut contents: impl std::io::Read) -> std::io::Result<u64> {
    let mut hash = xxhash_rust::xxh3::Xxh3::new();
    let mut buffer = vec![0; 1 << 18];
    loop {
        match contents.read(&mut buffer)? {
            0 => return Ok(hash.digest()),
            count => hash.update(&buffer[..count]),
        }
    }
}

/// The path that an environment variable holds, unless it is empty.
pub fn path_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(|value| expand_home(Path::new(&value)))
}

/// The user's folder for caches.
pub fn caches() -> PathBuf {
    path_variable("XDG_CACHE_HOME").unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"))
}

/// A path as one word of a shell command.
pub fn shell_word(path: impl AsRef<Path>) -> String {
    let text = path.as_ref().to_string_lossy();
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
    if is_plain { text.into_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// Expands a leading `~/`, as a shell does.
pub fn expand_home(path: &Path) -> PathBuf {
    let parts = path.strip_prefix("~").ok().zip(std::env::home_dir());
    parts.map_or_else(|| path.to_owned(), |(rest, home)| home.join(rest))
}

/// The file or broken link, at `folder` or above it, that keeps it from being a folder.
pub fn obstacle(folder: &Path) -> Option<&Path> {
    let nearest = folder.components().as_path().ancestors().find(|path| path.symlink_metadata().is_ok());
    nearest.filter(|path| !path.is_dir())
}

pub fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).map_err(|cause| Error::unwritable(path, cause))
}

/// Removes a file or a folder, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    match removed {
        Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => Err(Error::unwritable(path, cause)),
        _ => Ok(()),
    }
}

/// Makes a folder vanish at once. If this is cut short, what is left has a name that says so.
pub fn discard(folder: &Path) -> Result<()> {
    let name = folder.file_name().unwrap_or_default().display();
    let aside = folder.with_file_name(format!("{PARTIAL_FOLDER}{name}"));
    rename_folder(folder, &aside)?;
    remove(&aside)
}

/// Replaces what is at `to`.
pub fn rename_folder(from: &Path, to: &Path) -> Result<()> {
    remove(to)?;
    fs::rename(from, to).and_then(|()| sync_parent(to)).map_err(|cause| Error::unwritable(to, cause))
}

/// Puts the name of `path` on the disk, which syncing the file itself does not.
fn sync_parent(path: &Path) -> std::io::Result<()> {
    use std::io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    match File::open(parent).and_then(|folder| folder.sync_all()) {
        // Only some systems can sync a folder.
        Err(cause) if [InvalidInput, PermissionDenied, Unsupported].contains(&cause.kind()) => Ok(()),
        synced => synced,
    }
}

/// Where the file `path` lies while it is written.
pub fn partial_file(path: &Path) -> PathBuf {
    path.with_added_extension("partial")
}

/// Makes `path` appear whole or not at all. It is on the disk when this returns.
pub fn write_with(path: &Path, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let failed = |cause| Error::unwritable(path, cause);
    let partial = partial_file(path);
    let write = || {
        let mut file = BufWriter::new(File::create(&partial).map_err(failed)?);
        fill(&mut file)?;
        file.flush().and_then(|()| file.get_ref().sync_all()).map_err(failed)?;
        fs::rename(&partial, path).and_then(|()| sync_parent(path)).map_err(failed)
    };
    write().inspect_err(|_| drop(fs::remove_file(&partial)))
}

pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    write_with(path, |file| file.write_all(contents.as_ref()).map_err(|cause| Error::unwritable(path, cause)))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write(path, serde_json::to_string_pretty(value).map_err(|cause| Error::unwritable(path, cause))? + "\n")
}

/// Copies the contents alone: the Hub's cache holds links to files that may be read-only.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    write(to, fs::read(from).map_err(|cause| Error::unreadable(from, cause))?)
}

/// Makes the folder `path`, which is absent or empty, appear whole or not at all.
pub fn write_folder(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let failed = |cause| Error::unwritable(path, cause);
    let path = std::path::absolute(path).map_err(failed)?;
    // A folder that is there stays: it may be a shell's current one, a link or a mount point.
    let stays = path.is_dir();
    let parent = path.parent().filter(|_| !stays).unwrap_or(&path);
    create_folder(parent)?;
    let partial = tempfile::Builder::new().prefix(PARTIAL_FOLDER).tempdir_in(parent).map_err(failed)?;
    // This tells it from the folder of a process that was killed.
    let _lock = File::open(partial.path()).inspect(|folder| drop(folder.lock()));
    fill(partial.path())?;
    if stays {
        move_files(partial.path(), &path).map_err(failed)?;
    } else {
        fs::rename(partial.path(), &path).map_err(failed)?;
    }
    sync_parent(partial.path()).map_err(failed)
}

/// Removes what killed processes left of folders that they were writing as `path`, or beside it.
pub fn remove_abandoned(path: &Path) {
    let Ok(path) = std::path::absolute(path) else { return };
    let entries = path.ancestors().take(2).flat_map(fs::read_dir).flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PARTIAL_FOLDER)) {
        let has_weights = |file: fs::DirEntry| file.file_name().to_string_lossy().starts_with("model");
        let is_of_merge = fs::read_dir(entry.path()).into_iter().flatten().flatten().any(has_weights);
        if is_of_merge && File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok()) {
            fs::remove_dir_all(entry.path()).ok();
        }
    }
}

/// A model's config goes last, so that a folder that has one is whole.
fn move_files(from: &Path, to: &Path) -> std::io::Result<()> {
    let mut names =
        fs::read_dir(from)?.map(|entry| Ok(entry?.file_name())).collect::<std::io::Result<Vec<_>>>()?;
    names.sort_by_key(|name| name == MODEL_CONFIG);
    names.iter().try_for_each(|name| fs::rename(from.join(name), to.join(name)))
}

/// How the names of folders that are being written or removed begin.
pub const PARTIAL_FOLDER: &str = ".partial-";
