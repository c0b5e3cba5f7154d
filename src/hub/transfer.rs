//! One file's way from the Hub to the disk. It gets its name only when it is whole.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::thread;

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use ureq::Response;
use ureq::rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256;

use crate::http::{self, ATTEMPTS, Refusal};

/// Smaller files come too fast to need a word.
const ANNOUNCED_BYTES: u64 = 20_000_000;

pub fn is_hash(text: &str) -> bool {
    text.len() >= 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A file on the Hub.
pub struct Remote {
    pub commit: String,
    pub etag: String,
    size: u64,
    /// The tag of a file in the Hub's large storage is its SHA-256.
    has_checksum: bool,
}

pub enum Fault {
    Refused(Refusal),
    /// What came is too little or wrong.
    Broken(String),
    Disk(io::Error),
}

impl From<io::Error> for Fault {
    fn from(cause: io::Error) -> Self {
        Self::Disk(cause)
    }
}

impl Remote {
    pub fn described_by(response: &Response) -> Option<Self> {
        let either = |linked, plain| response.header(linked).or(response.header(plain));
        let etag = either("x-linked-etag", "etag")?.trim_start_matches("W/").trim_matches('"');
        // Both become names of files.
        let is_name =
            !etag.is_empty() && etag.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        let commit = response.header("x-repo-commit").filter(|commit| is_hash(commit) && is_name)?;
        let size = either("x-linked-size", "content-length")?.parse().ok()?;
        let has_checksum = response.has("x-linked-etag") && etag.len() == 64 && is_hash(etag);
        Some(Self { commit: commit.to_owned(), etag: etag.to_owned(), size, has_checksum })
    }

    /// Resumes what an earlier attempt left. `title` names the file in the log.
    pub fn fetch(&self, url: &str, title: &str, blob: &Path) -> Result<(), Fault> {
        let partial = blob.with_added_extension("incomplete");
        let mut file = File::options().create(true).append(true).open(&partial)?;
        let progress = Progress::new(title, self.size);
        // The second time is from the start, in case the fault lay in what was left here.
        for _ in 0..2 {
            self.fill(url, &mut file, &progress)?;
            if !self.has_checksum || sha256(&partial)?.eq_ignore_ascii_case(&self.etag) {
                return Ok(file.sync_all().and_then(|()| fs::rename(&partial, blob))?);
            }
            file.set_len(0)?;
        }
        Err(Fault::Broken("what came does not have the checksum that the Hub gives".to_owned()))
    }

    fn fill(&self, url: &str, file: &mut File, progress: &Progress) -> Result<(), Fault> {
        let (mut failures, mut most) = (0, 0);
        loop {
            let cause = match self.append(url, file, progress) {
                Err(Fault::Broken(cause)) => cause,
                done => return done,
            };
            let len = file.metadata()?.len();
            (failures, most) = (if len > most { 1 } else { failures + 1 }, most.max(len));
            if failures == ATTEMPTS {
                return Err(Fault::Broken(cause));
            }
            thread::sleep(http::pause(failures));
        }
    }

    fn append(&self, url: &str, file: &mut File, progress: &Progress) -> Result<(), Fault> {
        let kept = Some(file.metadata()?.len()).filter(|len| *len < self.size).unwrap_or(0);
        let mut request = http::request("GET", url, 8);
        if kept > 0 {
            request = request.set("Range", &format!("bytes={kept}-"));
        }
        let response = http::send(&request).map_err(Fault::Refused)?;
        let mut len = if response.status() == 206 { kept } else { 0 };
        let other_file = || Fault::Broken("the server sends something else than the file".to_owned());
        if !self.is_sent_by(&response, len) {
            return Err(other_file());
        }
        file.set_len(len)?;
        let (mut body, mut buffer) = (response.into_reader(), vec![0; 1 << 16]);
        loop {
            match body.read(&mut buffer).map_err(|cause| Fault::Broken(cause.to_string()))? as u64 {
                0 if len == self.size => return Ok(()),
                0 => return Err(Fault::Broken("the server sent too little".to_owned())),
                count if len + count > self.size => {
                    return file.set_len(0).map_err(Fault::Disk).and(Err(other_file()));
                }
                count => {
                    file.write_all(&buffer[..count as usize])?;
                    progress.advance(len, len + count);
                    len += count;
                }
            }
        }
    }

    /// Whether the headers fit the file from `start` on, as those of a proxy's own page do not.
    fn is_sent_by(&self, response: &Response, start: u64) -> bool {
        response.header("content-length").is_none_or(|len| len.parse() == Ok(self.size - start))
            && response
                .header("content-range")
                .is_none_or(|range| range.starts_with(&format!("bytes {start}-")))
    }
}

/// By the hash function that TLS brings along.
fn sha256(path: &Path) -> io::Result<String> {
    let suite = TLS13_AES_128_GCM_SHA256.tls13().ok_or(io::ErrorKind::Unsupported)?;
    let (mut hash, mut file) =
        (suite.common.hash_provider.start(), BufReader::with_capacity(1 << 20, File::open(path)?));
    while let bytes @ [_, ..] = file.fill_buf()? {
        let len = bytes.len();
        hash.update(bytes);
        file.consume(len);
    }
    Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// A bar on a terminal, and a line for each quarter in a log.
struct Progress<'a> {
    title: &'a str,
    size: u64,
    bar: Option<ProgressBar>,
}

impl<'a> Progress<'a> {
    fn new(title: &'a str, size: u64) -> Self {
        let bar = (size > ANNOUNCED_BYTES).then(|| {
            tracing::info!("downloading {title} ({})", HumanBytes(size));
            let style = ProgressStyle::with_template("{wide_bar} {bytes}  {bytes_per_sec}  {eta} left");
            ProgressBar::new(size).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        });
        Self { title, size, bar }
    }

    fn advance(&self, from: u64, to: u64) {
        let Some(bar) = &self.bar else { return };
        bar.set_position(to);
        let [before, now] = [from, to].map(|len| 4 * len / self.size);
        if bar.is_hidden() && now > before {
            tracing::info!("{}: {}%", self.title, 25 * now);
        }
    }
}
