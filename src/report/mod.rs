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

use std::fs;
use std::path::{Path, PathBuf};

use crate::adapter;
use crate::error::{Error, Result};
use crate::files;
use crate::run::HTML_FILE;
use crate::run::METRICS_FILE;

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
    if fs::read(&path).is_ok_and(|present| !html::is_ours(&present)) {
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
    files::write(&path, html)?;
    Ok(path)
}
