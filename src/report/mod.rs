//! One HTML page for a run, a sweep or an adapter, or for several runs side by side.

mod axis;
mod chart;
mod compared_run;
mod comparison;
mod confusion;
mod curves;
mod differences;
mod groups;
mod heat;
mod history;
mod html;
mod numbers;
mod overlays;
mod ranks;
mod run;
mod runs;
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
    let path = folder.join(HTML_FILE);
    if is_foreign(&path) {
        return Err(Error::input(
            format!("{} was not written by `peft`", path.display()),
            "move or delete it",
        ));
    }
    let html = page_of(folder, true)?;
    let mut owned = Owned::open(folder)?;
    if owned.is_recorded() {
        owned.write_file(HTML_FILE, html)?;
    } else {
        // A record with this page alone would disown the folder's other files.
        files::write(&path, html)?;
    }
    Ok(path)
}

/// Writes the page of one folder, or the page that compares several, to the file `output`.
pub fn write_to(folders: &[PathBuf], output: &Path) -> Result<()> {
    let name = output.display();
    if output.is_dir() || output.to_string_lossy().ends_with(std::path::is_separator) {
        return Err(Error::input(
            format!("{name} is a folder"),
            "give --output a file's name, such as runs.html",
        ));
    }
    if is_foreign(output) {
        return Err(Error::input(
            format!("{name} was not written by `peft`"),
            "give another file with --output",
        ));
    }
    let parent = output.parent().unwrap_or(Path::new(""));
    if let Some(file) = files::obstacle(parent) {
        return Err(Error::input(
            format!("{name} is inside the file {}", file.display()),
            "give another --output",
        ));
    }
    let html = match folders {
        [folder] => page_of(folder, false)?,
        _ => {
            let runs = runs::Runs::read(folders)?;
            html::render("runs.html", &runs.title(), &runs)?
        }
    };
    files::create_folder(parent)?;
    files::write(output, html)
}

fn is_foreign(page: &Path) -> bool {
    page.symlink_metadata().is_ok() && !unrecorded::is_report(page)
}

/// Only a page that `lies_inside` the folder can link to others there.
fn page_of(folder: &Path, lies_inside: bool) -> Result<String> {
    let whole = folder.canonicalize().map_err(|cause| Error::unreadable(folder, cause))?;
    let name = whole.file_name().unwrap_or_default().to_string_lossy();
    let has = |file| folder.join(file).exists();
    if has(METRICS_FILE) || has(adapter::CONFIG_FILE) {
        return html::render("run.html", &name, &run::Run::read(folder)?);
    }
    if has(standings::FILE) {
        let sweep = sweep::Sweep::read(folder)?;
        return html::render("sweep.html", &name, &if lies_inside { sweep } else { sweep.without_links() });
    }
    let files = format!("{METRICS_FILE}, {} or {}", standings::FILE, adapter::CONFIG_FILE);
    Err(Error::input(
        format!("there is nothing to report in {}: it has no {files}", folder.display()),
        "give the folder of a run, a checkpoint, a PEFT adapter, or a sweep that has ended",
    ))
}
