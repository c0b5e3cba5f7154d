//! The limits on a file's rows. They also bound how much is read before a file is refused.

use crate::error::{Error, Result};

/// This is about a million tokens. Tokenizing takes a hundred times a row's size in memory.
pub const MAX_ROW_BYTES: usize = 4 << 20;
/// The end of a larger row is not looked for, since a few kilobytes of zstd can hold a row of gigabytes.
pub const MAX_SKIPPED_BYTES: usize = 32 << 20;
/// A spreadsheet may save every row of its sheet, which has this many.
const MAX_BLANK_LINES: usize = 1 << 20;

const TOO_LARGE_HINT: &str = "split it, or look for a quote or a bracket that is not closed";

pub fn too_large() -> Error {
    Error::input(format!("this row has more than {} MiB", MAX_ROW_BYTES >> 20), TOO_LARGE_HINT)
}

pub fn too_large_to_skip() -> Error {
    let cause = format!("{}, and is too large even to be skipped", too_large().cause());
    Error::input(cause, TOO_LARGE_HINT)
}

/// Counts what is blank between two rows.
#[derive(Default)]
pub struct Gap {
    lines: usize,
    bytes: usize,
}

impl Gap {
    pub fn add(&mut self, lines: usize, bytes: usize) -> Result<()> {
        self.lines += lines;
        self.bytes += bytes;
        if self.lines <= MAX_BLANK_LINES && self.bytes <= MAX_SKIPPED_BYTES {
            return Ok(());
        }
        let cause = format!(
            "more than {MAX_BLANK_LINES} lines or {} MiB up to here are blank",
            MAX_SKIPPED_BYTES >> 20
        );
        Err(Error::input(cause, "remove the blank lines"))
    }
}
