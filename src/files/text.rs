//! Bytes to text, in the encodings that editors and spreadsheets save.

use std::fs;
use std::io::{self, BufRead, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use crate::error::{Error, Result};

const WINDOW_BYTES: u64 = 1 << 16;
pub const READ_AS_WESTERN: &str = "this is not UTF-8, and is read as Windows-1252";

/// UTF-8, UTF-16 or Windows-1252. `None` for another script's code page, which cannot be told from the bytes.
pub fn encoding_of(mut bytes: impl BufRead) -> io::Result<Option<&'static Encoding>> {
    let mut window = Vec::new();
    bytes.by_ref().take(WINDOW_BYTES).read_to_end(&mut window)?;
    if let Some(encoding) = Encoding::for_bom(&window).map(|(marked, _)| marked).or(unmarked_utf16(&window)) {
        return Ok(Some(encoding));
    }
    let (mut valid, mut invalid, mut in_runs) = (0, 0, 0);
    while !window.is_empty() {
        // The window must not end inside a character.
        while window.last().is_some_and(|byte| !byte.is_ascii()) && window.len() < 2 * WINDOW_BYTES as usize {
            if bytes.by_ref().take(1).read_to_end(&mut window)? == 0 {
                break;
            }
        }
        if !window.is_ascii() {
            for chunk in window.utf8_chunks() {
                valid += chunk.valid().chars().filter(|c| !c.is_ascii()).count();
                invalid += chunk.invalid().len();
            }
            in_runs += window.windows(2).filter(|pair| !pair[0].is_ascii() && !pair[1].is_ascii()).count();
        }
        window.clear();
        bytes.by_ref().take(WINDOW_BYTES).read_to_end(&mut window)?;
    }
    // Western text is hardly ever valid UTF-8 by chance, and has its accents among plain letters.
    let is_western = in_runs < 8 || in_runs < invalid / 2;
    Ok(if valid * 10 >= invalid { Some(UTF_8) } else { is_western.then_some(WINDOWS_1252) })
}

/// Its ASCII characters have a zero byte each, always on the same side.
fn unmarked_utf16(start: &[u8]) -> Option<&'static Encoding> {
    let zeros = |side: usize| start.iter().skip(side).step_by(2).filter(|byte| **byte == 0).count();
    let has_zeros = |side: usize| zeros(side) > start.len() / 16 && zeros(side) > 8 * zeros(1 - side);
    [(1, UTF_16LE), (0, UTF_16BE)].into_iter().find(|(side, _)| has_zeros(*side)).map(|found| found.1)
}

pub fn read_text(path: &Path) -> Result<String> {
    let unreadable = |cause| Error::unreadable(path, cause);
    let bytes = fs::read(path).map_err(unreadable)?;
    let (text, encoding, damaged) =
        encoding_of(&bytes[..]).map_err(unreadable)?.unwrap_or(UTF_8).decode(&bytes);
    if damaged {
        let line = line_at(&text, text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0));
        let cause = format!("{}:{line}: this is not {} text", path.display(), encoding.name());
        return Err(Error::input(cause, "save the file as UTF-8"));
    }
    if encoding == WINDOWS_1252 {
        tracing::warn!("{}: {READ_AS_WESTERN}", path.display());
    }
    Ok(text.into_owned())
}

/// The number, from 1, of the line that holds the byte at `offset`.
pub fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}
