//! One file's way from the Hub to the disk. It gets its name only when it is whole and has its checksum.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::thread;

use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::client::{Body, Client, FileMetadata};
use super::progress::Progress;
use super::retry::{ATTEMPTS, RequestError};
use crate::{files, http};

pub enum TransferError {
    Request(RequestError),
    /// What came is too little or wrong.
    Broken(String),
    Disk(io::Error),
}

impl From<io::Error> for TransferError {
    fn from(cause: io::Error) -> Self {
        Self::Disk(cause)
    }
}

type Result<T> = std::result::Result<T, TransferError>;

/// Downloads a file to `blob`, resuming what an earlier attempt left. `title` names the file in the log.
pub fn download(client: &Client, remote: &FileMetadata, title: &str, blob: &Path) -> Result<()> {
    let partial = blob.with_added_extension("incomplete");
    let file = File::options().create(true).truncate(false).read(true).write(true).open(&partial)?;
    let mut transfer =
        Transfer { client, remote, file, progress: Progress::new("downloading", title, remote.size) };
    // The second round starts from nothing, in case the fault lay in what was left here.
    for _ in 0..2 {
        transfer.complete()?;
        if transfer.matches_etag()? {
            files::sync(&transfer.file)?;
            files::rename_patiently(&partial, blob)?;
            return Ok(());
        }
        transfer.file.set_len(0)?;
    }
    Err(TransferError::Broken("what came does not have the checksum that the Hub gives".to_owned()))
}

fn other_file() -> TransferError {
    TransferError::Broken("the server sends something else than the file".to_owned())
}

struct Transfer<'a> {
    client: &'a Client<'a>,
    remote: &'a FileMetadata,
    file: File,
    progress: Progress,
}

impl Transfer<'_> {
    /// Resumes after each break, for as long as attempts bring more of the file.
    fn complete(&mut self) -> Result<()> {
        let mut failures = 0;
        let mut longest = 0;
        loop {
            let cause = match self.resume() {
                Err(TransferError::Broken(cause)) => cause,
                done => return done,
            };
            let len = self.file.metadata()?.len();
            if len > longest {
                longest = len;
                failures = 0;
            }
            failures += 1;
            if failures == ATTEMPTS {
                return Err(TransferError::Broken(cause));
            }
            thread::sleep(http::pause(failures));
        }
    }

    /// Requests the rest of the file once.
    fn resume(&mut self) -> Result<()> {
        let size = self.remote.size;
        let kept = self.file.metadata()?.len();
        let range = (0 < kept && kept < size).then_some(kept..size);
        let start = range.as_ref().map_or(0, |range| range.start);
        let body = self.client.open(self.remote, range).map_err(TransferError::Request)?;

        // `hf-hub` does not give the status, so only the length shows whether the server has followed the range.
        if start > 0 && body.len.is_none_or(|announced| announced == size) {
            drop(body);
            self.file.set_len(0)?;
            return self.resume();
        }
        // A page of another length is something like a proxy's login form.
        if body.len.is_some_and(|announced| announced != size - start) {
            return Err(other_file());
        }
        // A short answer of no stated length may be such a page too, and only a checksum would show that later.
        let can_keep_part = body.len.is_some() || self.remote.has_checksum;
        let written = self.write_from(start, body);
        if written.is_err() && !can_keep_part {
            self.file.set_len(0)?;
        }
        written
    }

    /// Writes what comes, from the byte `start` to the file's end.
    fn write_from(&mut self, start: u64, body: Body) -> Result<()> {
        let size = self.remote.size;
        let mut len = start;
        self.file.set_len(len)?;
        self.file.seek(SeekFrom::Start(len))?;
        for chunk in body {
            let chunk = chunk.map_err(|error| match error {
                RequestError::Network { cause, .. } => TransferError::Broken(cause),
                other => TransferError::Request(other),
            })?;
            let end = len + chunk.len() as u64;
            if end > size {
                self.file.set_len(0)?;
                return Err(other_file());
            }
            self.file.write_all(&chunk)?;
            self.progress.advance(len, end);
            len = end;
        }
        if len < size {
            return Err(TransferError::Broken("the server sent too little".to_owned()));
        }
        Ok(())
    }

    /// The Hub's tag is the SHA-256 of a file in its large storage, and Git's id of any other file.
    fn matches_etag(&mut self) -> io::Result<bool> {
        let FileMetadata { etag, size, has_checksum, .. } = self.remote;
        if !has_checksum {
            return Ok(true);
        }
        self.file.rewind()?;
        let checksum = match etag.len() {
            64 => hex_digest(Sha256::new(), &self.file)?,
            _ => hex_digest(Sha1::new_with_prefix(format!("blob {size}\0")), &self.file)?,
        };
        Ok(checksum.eq_ignore_ascii_case(etag))
    }
}

fn hex_digest(mut hash: impl Digest, mut contents: impl Read) -> io::Result<String> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        match contents.read(&mut buffer)? {
            0 => return Ok(hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect()),
            count => hash.update(&buffer[..count]),
        }
    }
}
