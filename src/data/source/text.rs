//! A data file's contents as a stream of UTF-8, with `\n` at the end of each line.

use std::io::{self, BufRead, Read};
use std::path::Path;
use std::sync::Arc;

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};

use super::row::Location;
use super::stream::DataFile;
use crate::error::{Error, Result};
use crate::files::damaged;
use crate::files::text::{STARTS_AS_UTF16, starts_as_utf16};

const BUFFER_BYTES: usize = 1 << 16;

pub struct Text<'a> {
    pub file: &'a DataFile,
    /// A byte-order mark overrules it.
    encoding: &'static Encoding,
}

impl<'a> Text<'a> {
    /// `label` is the recipe's name of the encoding. What the file's publisher says comes before it.
    pub fn new(file: &'a DataFile, label: Option<&str>) -> Self {
        let named = label.and_then(|label| Encoding::for_label(label.as_bytes()));
        Self { file, encoding: file.options.encoding.or(named).unwrap_or(UTF_8) }
    }

    /// Reads from the beginning. [`read_error`] explains the reader's errors.
    pub fn open(&self) -> Result<Box<dyn BufRead>> {
        Ok(Box::new(Decoded {
            path: self.file.path.clone(),
            input: self.file.bytes()?,
            decoder: self.encoding.new_decoder(),
            buffer: Vec::new(),
            start: 0,
            line: 1,
            after_return: false,
            end: None,
        }))
    }

    /// The start of the text, which may end inside a line.
    pub fn start(&self) -> Result<String> {
        let mut start = Vec::new();
        let read = self.open()?.take(BUFFER_BYTES as u64).read_to_end(&mut start);
        read.map_err(|cause| read_error(&self.file.path, cause))?;
        Ok(start.utf8_chunks().next().map_or("", |chunk| chunk.valid()).to_owned())
    }
}

/// The error for a failure of the reader that [`Text::open`] gave.
pub fn read_error(path: &Path, cause: io::Error) -> Error {
    cause.downcast().unwrap_or_else(|cause| damaged(path, cause))
}

struct Decoded {
    path: Arc<Path>,
    input: Box<dyn BufRead>,
    decoder: Decoder,
    buffer: Vec<u8>,
    start: usize,
    /// The line on which the buffer ends.
    line: u32,
    after_return: bool,
    /// What follows the buffer, once that is the end of the file or bytes that are not text.
    end: Option<Result<()>>,
}

impl Decoded {
    fn decode_more(&mut self) -> io::Result<()> {
        let bytes = self.input.fill_buf()?;
        let is_last = bytes.is_empty();
        self.buffer.resize(BUFFER_BYTES, 0);
        let (outcome, read, written) =
            self.decoder.decode_to_utf8_without_replacement(bytes, &mut self.buffer, is_last);
        self.input.consume(read);
        self.buffer.truncate(written);
        self.start = 0;

        if self.line == 1 && starts_as_utf16(&self.buffer) {
            self.buffer.clear();
            self.end = Some(Err(self.not_text(STARTS_AS_UTF16, "utf-16le")));
            return Ok(());
        }
        self.normalize_line_ends();
        if self.buffer.contains(&b'\n') {
            let lines = self.buffer.iter().filter(|byte| **byte == b'\n').count();
            self.line = self.line.saturating_add(lines as u32);
        }

        if let DecoderResult::Malformed(..) = outcome {
            let cause = format!("this is not {} text", self.decoder.encoding().name());
            self.end = Some(Err(self.not_text(&cause, "windows-1252")));
        } else if is_last {
            self.end = Some(Ok(()));
        }
        Ok(())
    }

    /// Makes `\n` of `\r\n` and of `\r`.
    fn normalize_line_ends(&mut self) {
        if !self.after_return && !self.buffer.contains(&b'\r') {
            return;
        }
        self.buffer.retain_mut(|byte| {
            let ends_crlf = self.after_return && *byte == b'\n';
            self.after_return = *byte == b'\r';
            if self.after_return {
                *byte = b'\n';
            }
            !ends_crlf
        });
    }

    fn not_text(&self, cause: &str, example: &str) -> Error {
        let hint = format!(
            "save the file as UTF-8, or name the encoding that it has in `data.encoding`, such as \"{example}\""
        );
        Error::input(cause, hint).at(Location::on_line(&self.path, self.line))
    }
}

impl BufRead for Decoded {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.start == self.buffer.len() {
            match &self.end {
                None => self.decode_more()?,
                Some(Ok(())) => break,
                Some(Err(error)) => return Err(io::Error::other(error.clone())),
            }
        }
        Ok(&self.buffer[self.start..])
    }

    fn consume(&mut self, count: usize) {
        self.start += count;
    }
}

impl Read for Decoded {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(output)?;
        self.consume(count);
        Ok(count)
    }
}
