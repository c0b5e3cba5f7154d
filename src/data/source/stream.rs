//! A data file's format, and its contents as a stream: decompressed, and for text as UTF-8 with `\n`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;
use tempfile::NamedTempFile;

use super::row::{FORMATS, Note};
use crate::error::{Error, Result};
use crate::files::text::{READ_AS_WESTERN, encoding_of};

const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const PARQUET: &[u8] = b"PAR1";
/// How the files start that people take for data, and what to do with each.
const OTHER_FORMATS: [(&[u8], &str, &str); 7] = [
    (b"PK\x03\x04", "a ZIP archive or a spreadsheet", "unpack it, or save the sheet as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Office document", "save it as CSV or as text"),
    (b"ARROW1", "an Arrow file", "save the data set with `to_parquet`"),
    (b"\xff\xff\xff\xff", "an Arrow file", "save the data set with `to_parquet`"),
    (b"\xfd7zXZ", "compressed with xz", "unpack it; gzip and zstd are read as they are"),
    (b"\xff\xfe\0\0", "UTF-32", "save it as UTF-8"),
    (b"version https://git-lfs", "a Git LFS pointer", "fetch its data with `git lfs pull`"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Json,
    /// This holds the separator that the file's name promises.
    Table(u8),
    Plain,
    Parquet,
}

impl Format {
    /// Goes by the extension, or by the one before that of a compression.
    pub fn named_by(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let is_compression = |part: &&str| ["gz", "gzip", "zst", "zstd"].contains(part);
        match name.split_once('.')?.1.rsplit('.').find(|part| !is_compression(part))? {
            "json" | "jsonl" | "ndjson" => Some(Self::Json),
            "csv" => Some(Self::Table(b',')),
            "tsv" | "tab" => Some(Self::Table(b'\t')),
            "txt" | "text" | "md" => Some(Self::Plain),
            "parquet" | "pq" => Some(Self::Parquet),
            _ => None,
        }
    }
}

pub struct DataFile {
    pub path: Arc<Path>,
    pub format: Format,
    /// This keeps what came through a pipe, which can be read only once.
    spool: Option<NamedTempFile>,
}

impl DataFile {
    pub fn open(path: &Path) -> Result<Self> {
        let spool = if path.is_file() {
            None
        } else {
            Some(File::open(path).and_then(spooled).map_err(|cause| Error::unreadable(path, cause))?)
        };
        let format = Format::named_by(path).unwrap_or(Format::Json);
        let mut file = Self { path: path.into(), format, spool };
        let mut start = Vec::new();
        file.bytes()?.take(32).read_to_end(&mut start).map_err(|cause| file.damaged(cause))?;
        if let Some((_, what, hint)) = OTHER_FORMATS.iter().find(|(magic, ..)| start.starts_with(magic)) {
            return Err(Error::input(format!("{} is {what}", path.display()), format!("{hint}; {FORMATS}")));
        }
        if start.starts_with(PARQUET) {
            file.format = Format::Parquet;
        }
        Ok(file)
    }

    /// All that decides the rows, besides the bytes and the recipe. It is part of the cache's key.
    pub fn reading(&self) -> String {
        format!("{:?}", self.format)
    }

    /// Opens the file as it is on the disk, without decompressing it.
    pub fn raw(&self) -> Result<File> {
        File::open(self.spool.as_ref().map_or(&*self.path, NamedTempFile::path))
            .map_err(|cause| Error::unreadable(&self.path, cause))
    }

    fn bytes(&self) -> Result<Box<dyn BufRead>> {
        let mut raw = BufReader::with_capacity(1 << 16, self.raw()?);
        let start = raw.fill_buf().map_err(|cause| Error::unreadable(&self.path, cause))?;
        Ok(if start.starts_with(GZIP) {
            Box::new(BufReader::new(flate2::bufread::MultiGzDecoder::new(raw)))
        } else if start.starts_with(ZSTD) {
            Box::new(BufReader::new(zstd::Decoder::with_buffer(raw).map_err(|cause| self.damaged(cause))?))
        } else {
            Box::new(raw)
        })
    }

    /// The decompressed contents as a file, for a format that is not read from start to end.
    pub(super) fn seekable(&self) -> Result<File> {
        let mut start = [0; 4];
        if self.raw()?.read_exact(&mut start).is_err() || !(start.starts_with(GZIP) || start == ZSTD) {
            return self.raw();
        }
        Ok(spooled(self.bytes()?).map_err(|cause| self.damaged(cause))?.into_file())
    }

    pub(super) fn damaged(&self, cause: impl std::fmt::Display) -> Error {
        crate::files::damaged(&self.path, cause)
    }
}

fn spooled(mut contents: impl Read) -> io::Result<NamedTempFile> {
    let mut spool = NamedTempFile::new()?;
    io::copy(&mut contents, &mut spool).map(|_| spool)
}

/// A file whose encoding is known.
pub struct Text<'a> {
    pub file: &'a DataFile,
    encoding: &'static Encoding,
}

impl<'a> Text<'a> {
    /// `label` is the recipe's name of the encoding.
    pub fn new(file: &'a DataFile, label: Option<&str>, notes: &mut Vec<Note>) -> Result<Self> {
        if let Some(encoding) = label.and_then(|label| Encoding::for_label(label.as_bytes())) {
            return Ok(Self { file, encoding });
        }
        let encoding = encoding_of(file.bytes()?).map_err(|cause| file.damaged(cause))?.ok_or_else(|| {
            Error::input(
                format!("{} is not in UTF-8, UTF-16 or Windows-1252", file.path.display()),
                "save it as UTF-8, or name its encoding under [data], such as encoding = \"windows-1251\"",
            )
        })?;
        if encoding == WINDOWS_1252 {
            notes.push(Note::Warning(format!("{READ_AS_WESTERN}; `data.encoding` names another encoding")));
        }
        Ok(Self { file, encoding })
    }

    /// Reads from the beginning. Bytes that should be UTF-8 and are not stay, so that their row is refused.
    pub fn open(&self) -> Result<Box<dyn BufRead>> {
        let decoded = DecodeReaderBytesBuilder::new()
            .encoding(Some(self.encoding).filter(|encoding| *encoding != UTF_8))
            .utf8_passthru(true)
            .bom_override(true)
            .strip_bom(true)
            .build(self.file.bytes()?);
        Ok(Box::new(BufReader::with_capacity(1 << 16, Newlines { inner: decoded, after_return: false })))
    }

    /// The first line that is not blank. A very long one is cut.
    pub fn first_line(&self) -> Result<String> {
        for line in self.open()?.take(1 << 16).split(b'\n') {
            let line = line.map_err(|cause| self.file.damaged(cause))?;
            if !line.trim_ascii().is_empty() {
                return Ok(String::from_utf8_lossy(&line).into());
            }
        }
        Ok(String::new())
    }
}

/// Makes `\n` of `\r\n` and of `\r`.
struct Newlines<R> {
    inner: R,
    after_return: bool,
}

impl<R: Read> Read for Newlines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.inner.read(buffer)?;
            if !self.after_return && !buffer[..count].contains(&b'\r') {
                return Ok(count);
            }
            let mut kept = 0;
            for at in 0..count {
                let byte = buffer[at];
                let ends_crlf = self.after_return && byte == b'\n';
                self.after_return = byte == b'\r';
                if !ends_crlf {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
            }
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}
