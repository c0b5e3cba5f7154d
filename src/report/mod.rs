//! One HTML page for a run, a sweep or an adapter.

pub mod standings;

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

/// Writes the page of `folder` into it, and returns its path.
pub fn write(_folder: &Path) -> Result<PathBuf> {
    Err(Error::input("`peft report` is not built yet", "read metrics.jsonl"))
}
