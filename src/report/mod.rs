//! One HTML page for a run, a sweep or an adapter.

mod axis;
mod chart;
mod comparison;
mod confusion;
mod curves;
mod heat;
mod history;
mod html;
mod numbers;
mod ranks;
mod run;
mod settings;
pub mod standings;
mod sweep;

use std::path::{Path, PathBuf};

use crate::adapter;
use crate::error::{Error, Result};
use crate::files::{self, Owned};
use crate::run::{HTML_FILE, METRICS_FILE, unrecorded};

/// [`write`] for work that is done and safe, which a missing page must not fail.
pub fn leave(folder: &Path) -> Option<PathBuf> {
    let warn = |error: &Error| {
        let folder = files::shell_word(folder);
        tracing::warn!("there is no report: {}; try `peft report {folder}`", error.cause());
    };
    write(folder).inspect_err(warn).ok()
}

/// Writes the page of `folder` into it, and returns its path.
pub fn write(folder: &Path) -> Result<PathBuf> {
    let whole = folder.canonicalize().map_err(|cause| Error::unreadable(folder, cause))?;
    let (name, has) =
        (whole.file_name().unwrap_or_default().to_string_lossy(), |file| folder.join(file).exists());
    let path = folder.join(HTML_FILE);
    if path.symlink_metadata().is_ok() && !unrecorded::has_report(folder) {
        return Err(Error::input(
            format!("{} was not written by `peft`", path.display()),
            "move or delete it",
        ));
    }
    let html = if has(METRICS_FILE) || has(adapter::CONFIG_FILE) {
        html::render("run.html", &name, &run::Run::read(folder)?)?
    } else if has(standings::FILE) {
        html::render("sweep.html", &name, &sweep::Sweep::read(folder)?)?
    } else {
        let files = format!("{METRICS_FILE}, {} or {}", standings::FILE, adapter::CONFIG_FILE);
        return Err(Error::input(
            format!("there is nothing to report in {}: it has no {files}", folder.display()),
            "give the folder of a run, a checkpoint, a PEFT adapter, or a sweep that has ended",
        ));
    };
    let mut owned = Owned::open(folder)?;
    if owned.is_recorded() {
        owned.write_file(HTML_FILE, html)?;
    } else {
        // A record with this page alone would disown the folder's other files.
        files::write(&path, html)?;
    }
    Ok(path)
}
