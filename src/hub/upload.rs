//! A file to upload, which `hf-hub` reads as a stream.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use hf_hub::HFError;
use hf_hub::repository::{AddSource, CommitOperation, SourceByteStream, StreamFactory, StreamSource};
use indicatif::HumanBytes;

use super::environment;
use crate::error::{Error, Result};

const CHUNK_BYTES: u64 = 4 << 20;
/// A file that goes inside the commit's own request is held in memory several times over.
const MAX_INLINE_BYTES: u64 = 64 << 20;

/// Bytes from memory, and then a range of a file. So a large file gets another header without being copied.
#[derive(Clone)]
pub struct Upload {
    /// Its path in the repository.
    pub name: String,
    head: Bytes,
    /// The file stays open, so a run that replaces it meanwhile does not change what is sent.
    tail: Option<(Arc<Mutex<File>>, Range<u64>)>,
}

impl Upload {
    pub fn of_bytes(name: &str, contents: impl Into<Bytes>) -> Self {
        Self { name: name.to_owned(), head: contents.into(), tail: None }
    }

    pub fn of_file(name: &str, path: &Path) -> Result<Self> {
        Self::with_header(name, path, Vec::new(), 0)
    }

    /// The file at `path`, with `header` in place of its first `replaced` bytes.
    pub fn with_header(name: &str, path: &Path, header: Vec<u8>, replaced: u64) -> Result<Self> {
        let file = File::open(path).map_err(|cause| Error::unreadable(path, cause))?;
        let size = file.metadata().map_err(|cause| Error::unreadable(path, cause))?.len();
        let tail = (Arc::new(Mutex::new(file)), replaced.min(size)..size);
        Ok(Self { name: name.to_owned(), head: header.into(), tail: Some(tail) })
    }

    pub fn size(&self) -> u64 {
        let tail = self.tail.as_ref().map_or(0, |(_, range)| range.end - range.start);
        self.head.len() as u64 + tail
    }

    /// Each attempt at a commit needs a new one.
    pub(super) fn operation(&self) -> CommitOperation {
        let source = Source { upload: self.clone(), is_hashed: AtomicBool::new(false) };
        let stream = StreamSource::new(Arc::new(source), self.size());
        CommitOperation::Add { path_in_repo: self.name.clone(), source: AddSource::stream(stream) }
    }

    fn chunks(&self) -> SourceByteStream {
        let head = stream::iter([Ok(self.head.clone())]);
        let Some((file, range)) = self.tail.clone() else { return head.boxed() };
        let name = self.name.clone();
        let tail = range.clone().step_by(CHUNK_BYTES as usize).map(move |start| {
            let chunk = read_chunk(&file, start..range.end.min(start + CHUNK_BYTES));
            chunk.map_err(|cause| stop(Error::unreadable(Path::new(&name), cause)))
        });
        head.chain(stream::iter(tail)).boxed()
    }
}

fn read_chunk(file: &Mutex<File>, range: Range<u64>) -> io::Result<Bytes> {
    let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
    let mut chunk = vec![0; (range.end - range.start) as usize];
    file.seek(SeekFrom::Start(range.start))?;
    file.read_exact(&mut chunk)?;
    Ok(chunk.into())
}

/// Carries one of our errors through `hf-hub`.
fn stop(error: Error) -> HFError {
    HFError::Io(io::Error::other(error))
}

/// The error of ours that stopped an upload, if one did.
pub(super) fn stopped_by(error: &HFError) -> Option<Error> {
    let HFError::Io(cause) = error else { return None };
    cause.get_ref()?.downcast_ref().cloned()
}

/// `hf-hub` opens a file once to hash it, and once more to send it.
struct Source {
    upload: Upload,
    is_hashed: AtomicBool,
}

impl Source {
    /// `hf-hub` has no setting for either way of sending. They differ in that it feeds Xet from a task of its own.
    fn check_way(&self) -> Result<()> {
        let name = &self.upload.name;
        let goes_to_xet = tokio::task::try_id().is_some();
        if goes_to_xet && environment::is_xet_disabled() {
            let cause = format!("{name} must go to the Hub's Xet storage, but HF_HUB_DISABLE_XET is set");
            return Err(Error::input(cause, "unset HF_HUB_DISABLE_XET for this command"));
        }
        if !goes_to_xet && self.upload.size() > MAX_INLINE_BYTES {
            let limit = HumanBytes(MAX_INLINE_BYTES);
            let cause =
                format!("the server offers no Xet storage for {name}, and without it the limit is {limit}");
            return Err(
                Error::failure(cause).with_hint("check that HF_ENDPOINT is the Hub, and not a mirror")
            );
        }
        Ok(())
    }
}

impl StreamFactory for Source {
    fn open(&self) -> SourceByteStream {
        let is_for_sending = self.is_hashed.swap(true, Ordering::Relaxed);
        if is_for_sending && let Err(error) = self.check_way() {
            return stream::iter([Err(stop(error))]).boxed();
        }
        self.upload.chunks()
    }
}
