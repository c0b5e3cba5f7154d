//! A data file's format, and its contents as a decompressed stream.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use tempfile::NamedTempFile;

use super::limits::MAX_SKIPPED_BYTES;
use super::row::FORMATS;
use crate::error::{Error, Result};
use crate::hub::ReadOptions;

const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const PARQUET: &[u8] = b"PAR1";
/// Real data does not shrink to less than one part in so many.
const MAX_COMPRESSION_RATIO: u64 = 100;
/// How the files start that people take for data, and what to do with each.
const OTHER_FORMATS: [(&[u8], &str, &str); 11] = [
    (b"PK\x03\x04", "a ZIP archive or a spreadsheet", "unpack it, or save the sheet as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Office document", "save it as CSV or as text"),
    (b"ARROW1", "an Arrow file", "save the data set with `to_parquet`"),
    (b"\xff\xff\xff\xff", "an Arrow file", "save the data set with `to_parquet`"),
    (b"\xfd7zXZ", "compressed with xz", "unpack it; gzip and zstd are read as they are"),
    (b"BZh91AY&SY", "compressed with bzip2", "unpack it; gzip and zstd are read as they are"),
    (b"%PDF-", "a PDF document", "save its text as a .txt file"),
    (b"{\\rtf", "an RTF document", "save it as plain text"),
    (b"\0\0\xfe\xff", "UTF-32", "save it as UTF-8"),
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
    Conll,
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
            "conll" | "bio" | "iob" | "iob2" => Some(Self::Conll),
            "parquet" | "pq" => Some(Self::Parquet),
            _ => None,
        }
    }
}

pub struct DataFile {
    pub path: Arc<Path>,
    pub format: Format,
    pub(super) options: ReadOptions,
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
        let mut file = Self { path: path.into(), format, options: ReadOptions::default(), spool };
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
        format!("{:?} {:?}", self.format, self.options)
    }

    /// Opens the file as it is on the disk, without decompressing it.
    pub fn raw(&self) -> Result<File> {
        File::open(self.spool.as_ref().map_or(&*self.path, NamedTempFile::path))
            .map_err(|cause| Error::unreadable(&self.path, cause))
    }

    pub(super) fn bytes(&self) -> Result<Box<dyn BufRead>> {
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
        let len_of =
            |file: &File| file.metadata().map(|about| about.len()).map_err(|cause| self.damaged(cause));
        let limit = (len_of(&self.raw()?)? * MAX_COMPRESSION_RATIO).max(MAX_SKIPPED_BYTES as u64);
        let unpacked =
            spooled(self.bytes()?.take(limit + 1)).map_err(|cause| self.damaged(cause))?.into_file();
        if len_of(&unpacked)? > limit {
            let cause = format!(
                "{} unpacks to more than {MAX_COMPRESSION_RATIO} times its size",
                self.path.display()
            );
            return Err(Error::input(cause, "unpack it yourself; Parquet has its own compression"));
        }
        Ok(unpacked)
    }

    fn damaged(&self, cause: impl std::fmt::Display) -> Error {
        crate::files::damaged(&self.path, cause)
    }
}

fn spooled(mut contents: impl Read) -> io::Result<NamedTempFile> {
    let mut spool = NamedTempFile::new()?;
    io::copy(&mut contents, &mut spool).map(|_| spool)
}
