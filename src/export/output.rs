//! The folder that `--output` names.

use std::path::Path;

use crate::error::{Error, Result};
use crate::files;

/// Refuses an `output` that is neither absent nor an empty folder. What a killed command has left is removed first.
pub fn require_free_folder(output: &Path) -> Result<()> {
    for folder in std::path::absolute(output).iter().flat_map(|output| output.ancestors().take(2)) {
        files::remove_abandoned(folder, false);
    }
    let refuse = |cause: &str, hint| Err(Error::input(format!("{} {cause}", output.display()), hint));
    let is_filled = output.is_dir() && output.read_dir().map_or(true, |mut entries| entries.next().is_some());
    match files::obstacle(output) {
        Some(file) if file != output => {
            refuse(&format!("is inside the file {}", file.display()), "give another --output")
        }
        file if file.is_some() || is_filled => {
            refuse("exists already", "remove it, or give another --output")
        }
        _ => Ok(()),
    }
}
