//! Text files that are read whole: recipes, templates and configs.

use std::fs;
use std::path::Path;

use encoding_rs::{DecoderResult, UTF_8};

use crate::error::{Error, Result};

pub const STARTS_AS_UTF16: &str = "this line has a NUL byte, as UTF-16 without a byte-order mark does";

/// UTF-16 can be valid UTF-8 too, and would then be misread. Each of its line breaks has a NUL on one side.
pub fn starts_as_utf16(text: &[u8]) -> bool {
    if !text.contains(&0) {
        return false;
    }
    let first_line_len = text.iter().take_while(|byte| **byte != b'\n').count();
    text.iter().take(first_line_len + 2).any(|byte| *byte == 0)
}

/// A byte-order mark decides the encoding. Without one it is UTF-8.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).map_err(|cause| Error::unreadable(path, cause))?;
    let mut decoder = UTF_8.new_decoder();
    let capacity = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
    let mut text = String::with_capacity(capacity.ok_or_else(|| Error::unreadable(path, "it is too large"))?);
    let (outcome, _) = decoder.decode_to_string_without_replacement(&bytes, &mut text, true);
    let (line, cause) = if starts_as_utf16(text.as_bytes()) {
        (1, STARTS_AS_UTF16.to_owned())
    } else if outcome != DecoderResult::InputEmpty {
        (line_at(&text, text.len()), format!("this is not {} text", decoder.encoding().name()))
    } else {
        return Ok(text);
    };
    let place = format!("{}:{line}", path.display());
    Err(Error::input(cause, "save the file as UTF-8").at(place))
}

/// The number, from 1, of the line that holds the byte at `offset`.
pub fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}
