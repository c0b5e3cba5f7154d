//! Text files that are read whole: recipes, templates and configs.

use std::fs;
use std::path::Path;

use encoding_rs::{DecoderResult, UTF_8};

use crate::error::{Error, Result};

/// Text has no NUL, but UTF-16 that is read as UTF-8 has one beside each ASCII character.
pub const HOLDS_NUL: &str =
    "this line has a NUL byte, as UTF-16 without a byte-order mark and damaged files do";

/// A byte-order mark decides the encoding. Without one it is UTF-8.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).map_err(|cause| Error::unreadable(path, cause))?;
    let mut decoder = UTF_8.new_decoder();
    let capacity = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
    let mut text = String::with_capacity(capacity.ok_or_else(|| Error::unreadable(path, "it is too large"))?);
    let (outcome, _) = decoder.decode_to_string_without_replacement(&bytes, &mut text, true);
    let (offset, cause) = match text.find('\0') {
        Some(offset) => (offset, HOLDS_NUL.to_owned()),
        None if outcome == DecoderResult::InputEmpty => return Ok(text),
        None => (text.len(), format!("this is not {} text", decoder.encoding().name())),
    };
    let place = format!("{}:{}", path.display(), line_at(&text, offset));
    Err(Error::input(cause, "save the file as UTF-8").at(place))
}

/// The number, from 1, of the line that holds the byte at `offset`.
pub fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}
