//! Downloads from the Hub into the cache, with the requests, layout and locks of `huggingface_hub`.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;
use std::{env, thread};

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use ureq::{AgentBuilder, RedirectAuthHeaders, Request, Response};

use super::hub::CONFIG;
use super::{create_folder, expand_home, write};
use crate::error::{Error, Result};

/// A transfer is given up after this many attempts in a row that brought nothing.
const ATTEMPTS: u32 = 4;

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn path_variable(name: &str) -> Option<PathBuf> {
    Some(expand_home(Path::new(&variable(name)?)))
}

fn hf_home() -> PathBuf {
    let caches = || {
        path_variable("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"))
    };
    path_variable("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

fn token() -> Option<String> {
    let stored =
        || fs::read_to_string(path_variable("HF_TOKEN_PATH").unwrap_or_else(|| hf_home().join("token"))).ok();
    // The HTTP client would quote a malformed header, token and all, in its error.
    let token: String =
        variable("HF_TOKEN").or_else(stored)?.chars().filter(char::is_ascii_graphic).collect();
    Some(token).filter(|token| !token.is_empty())
}

pub fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE").is_some_and(|on| ["1", "true", "yes", "on"].contains(&&*on.to_lowercase()))
}

fn is_hash(text: &str) -> bool {
    text.len() >= 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn request(method: &str, url: &str, redirects: u32) -> Request {
    let host = url.split(['/', ':']).nth(3).unwrap_or_default();
    let exempt = variable("NO_PROXY").or_else(|| variable("no_proxy")).unwrap_or_default();
    let is_direct =
        exempt.split(',').map(str::trim).any(|end| end == "*" || (!end.is_empty() && host.ends_with(end)));
    let patience = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok()).unwrap_or(30);
    let agent = AgentBuilder::new()
        .user_agent(concat!("peft-rs/", env!("CARGO_PKG_VERSION")))
        .try_proxy_from_env(!is_direct)
        .timeout_connect(Duration::from_secs(10))
        .timeout_read(Duration::from_secs(patience))
        .redirects(redirects)
        // The token must not follow a redirect to the storage host.
        .redirect_auth_headers(RedirectAuthHeaders::SameHost);
    let request = agent.build().request(method, url).set("Accept-Encoding", "identity");
    token()
        .into_iter()
        .fold(request, |request, token| request.set("Authorization", &format!("Bearer {token}")))
}

/// A file on the Hub.
struct Remote {
    url: String,
    commit: String,
    etag: String,
    size: u64,
}

pub struct Repository {
    pub id: String,
    cache: PathBuf,
    folder_name: String,
    /// Why the Hub cannot be asked, once that is known.
    unreachable: OnceLock<Error>,
}

impl Repository {
    pub fn new(id: &str) -> Self {
        let cache = path_variable("HF_HUB_CACHE").unwrap_or_else(|| hf_home().join("hub"));
        let folder_name = format!("models--{}", id.replace('/', "--"));
        Self { id: id.to_owned(), cache, folder_name, unreachable: OnceLock::new() }
    }

    fn part(&self, name: &str) -> PathBuf {
        self.cache.join(&self.folder_name).join(name)
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let noted = || Some(fs::read_to_string(self.part("refs").join(revision)).ok()?.trim().to_owned());
        if is_hash(revision) { Some(revision.to_owned()) } else { noted() }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.part("snapshots").join(commit)
    }

    pub fn is_unreachable(&self) -> bool {
        self.unreachable.get().is_some()
    }

    /// Brings a file into its snapshot, if the model has it.
    pub fn download(&self, revision: &str, name: &str) -> Result<()> {
        let absence = self.part(".no_exist").join(revision).join(name);
        if absence.exists() {
            return Ok(());
        }
        let Some(remote) = self.look_up(revision, name)? else {
            // Only a shortcut for next time, and only true of a commit.
            if is_hash(revision) {
                write_anywhere(&absence, "").ok();
            }
            return Ok(());
        };
        let (blob, link) = (self.part("blobs").join(&remote.etag), self.snapshot(&remote.commit).join(name));
        let locks = self.cache.join(".locks").join(&self.folder_name);
        [&locks, &self.part("blobs"), link.parent().unwrap_or(&link)]
            .into_iter()
            .try_for_each(create_folder)?;
        let lock = locks.join(format!("{}.lock", remote.etag));
        let lock = File::create(&lock).map_err(|cause| Error::unwritable(&lock, cause))?;
        // Some network file systems have no locks; the size is checked all the same.
        lock.lock().ok();
        if !link.exists() {
            if !blob.exists() {
                self.transfer(&remote, name, &blob)?;
            }
            link_blob(&blob, &link, name).map_err(|cause| Error::unwritable(&link, cause))?;
        }
        if is_hash(revision) {
            Ok(())
        } else {
            write_anywhere(&self.part("refs").join(revision), &remote.commit)
        }
    }

    fn look_up(&self, revision: &str, name: &str) -> Result<Option<Remote>> {
        if is_offline() {
            let cause = format!(
                "{name} of {} is not in {}, and HF_HUB_OFFLINE is set",
                self.id,
                self.cache.display()
            );
            let error =
                Error::input(cause, "unset HF_HUB_OFFLINE to download it, or give the model's folder");
            return Err(self.unreachable.get_or_init(|| error).clone());
        }
        if let Some(error) = self.unreachable.get() {
            return Err(error.clone());
        }
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let endpoint = endpoint.trim_end_matches('/');
        let url = format!("{endpoint}/{}/resolve/{}/{name}", self.id, revision.replace('/', "%2F"));
        let origin = endpoint.splitn(4, '/').take(3).collect::<Vec<_>>().join("/");
        let mut next = url.clone();
        // Redirects within the Hub are followed. One to the storage host has the headers that we need.
        for _ in 0..8 {
            let response = match request("HEAD", &next, 0).call() {
                Ok(response) => response,
                Err(error) => return self.explain(error, revision, name).map_or(Ok(None), Err),
            };
            match response.header("location").filter(|location| location.starts_with('/')) {
                Some(path) => next = format!("{origin}{path}"),
                None => match Remote::described_by(&response, url) {
                    Some(remote) => return Ok(Some(remote)),
                    None => break,
                },
            }
        }
        Err(self
            .failure(name, "the server does not answer as the Hub does")
            .with_hint("check HF_ENDPOINT and the proxy"))
    }

    /// Resumes what an earlier attempt left, and renames it to `blob` only when it is whole.
    fn transfer(&self, remote: &Remote, name: &str, blob: &Path) -> Result<()> {
        let partial = blob.with_added_extension("incomplete");
        let unwritable = |cause| Error::unwritable(&partial, cause);
        let mut file = File::options().create(true).append(true).open(&partial).map_err(unwritable)?;
        let mut bar = ProgressBar::hidden();
        if remote.size > 20_000_000 {
            tracing::info!("downloading {name} of {} ({})", self.id, HumanBytes(remote.size));
            let style = ProgressStyle::with_template("{wide_bar} {bytes}  {bytes_per_sec}  {eta} left");
            bar = ProgressBar::new(remote.size).with_style(style.map_err(Error::failure)?);
        }
        let (mut failures, mut most) = (0, 0);
        loop {
            let result = remote.append_to(&mut file, &bar);
            let len = file.metadata().map_err(unwritable)?.len();
            if len == remote.size {
                bar.finish_and_clear();
                return file.sync_all().and_then(|()| fs::rename(&partial, blob)).map_err(unwritable);
            }
            (failures, most) = (if len > most { 1 } else { failures + 1 }, most.max(len));
            if failures == ATTEMPTS {
                let cause =
                    result.err().map_or("the server sent too little".to_owned(), |error| error.to_string());
                let hint =
                    format!("check the network and the space in {}; what came is kept", self.cache.display());
                return Err(self.failure(name, cause).with_hint(hint));
            }
            thread::sleep(Duration::from_millis(100 << (2 * (failures - 1))));
        }
    }

    fn failure(&self, name: &str, cause: impl std::fmt::Display) -> Error {
        Error::failure(format!("cannot download {name} of {}: {cause}", self.id))
    }

    /// `None` if the model merely lacks the file.
    fn explain(&self, error: ureq::Error, revision: &str, name: &str) -> Option<Error> {
        let (id, failure) = (&self.id, self.failure(name, &error));
        let ureq::Error::Status(status, response) = error else {
            let hint = "check the network, the proxy and HF_ENDPOINT; if a folder was meant, check its path";
            return Some(self.unreachable.get_or_init(|| failure.with_hint(hint)).clone());
        };
        Some(match (status, response.header("x-error-code")) {
            (_, Some("GatedRepo")) => Error::input(
                format!("the model {id} is gated"),
                format!("accept its terms at https://huggingface.co/{id}, and set HF_TOKEN to your token"),
            ),
            (_, Some("RevisionNotFound")) => {
                Error::input(format!("the model {id} has no revision `{revision}`"), "check `model.revision`")
            }
            (404, code) if name != CONFIG || code == Some("EntryNotFound") => return None,
            (401 | 403 | 404, _) => Error::input(
                format!("`{id}` is not a folder, and the Hub refuses its {name} (status {status})"),
                "check the spelling; for a private model, set HF_TOKEN",
            ),
            (429, _) => {
                failure.with_hint("the Hub limits the rate of requests: wait a few minutes, or set HF_TOKEN")
            }
            _ => failure.with_hint("try again later"),
        })
    }
}

impl Remote {
    fn described_by(response: &Response, url: String) -> Option<Self> {
        let either = |linked, plain| response.header(linked).or(response.header(plain));
        let etag = either("x-linked-etag", "etag")?.trim_start_matches("W/").trim_matches('"');
        // Both become names of files.
        let is_name =
            !etag.is_empty() && etag.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        let commit = response.header("x-repo-commit").filter(|commit| is_hash(commit) && is_name)?;
        let size = either("x-linked-size", "content-length")?.parse().ok()?;
        Some(Self { url, commit: commit.to_owned(), etag: etag.to_owned(), size })
    }

    fn append_to(&self, file: &mut File, bar: &ProgressBar) -> io::Result<()> {
        let mut start = Some(file.metadata()?.len()).filter(|len| *len < self.size).unwrap_or(0);
        let mut request = request("GET", &self.url, 8);
        if start > 0 {
            request = request.set("Range", &format!("bytes={start}-"));
        }
        let response = request.call().map_err(io::Error::other)?;
        if response.status() != 206 {
            start = 0;
        }
        file.set_len(start)?;
        bar.set_position(start);
        io::copy(&mut bar.wrap_read(response.into_reader().take(self.size - start)), file).map(drop)
    }
}

fn write_anywhere(path: &Path, contents: &str) -> Result<()> {
    path.parent().map_or(Ok(()), create_folder)?;
    write(path, contents)
}

/// The link is relative, so that the cache can be moved. Where there are no links, the blob itself moves.
fn link_blob(blob: &Path, link: &Path, name: &str) -> io::Result<()> {
    fs::remove_file(link).ok();
    let up = "../".repeat(1 + Path::new(name).components().count());
    let target = Path::new(&up).join("blobs").join(blob.file_name().unwrap_or_default());
    #[cfg(unix)]
    let linked = std::os::unix::fs::symlink(target, link);
    #[cfg(windows)]
    let linked = std::os::windows::fs::symlink_file(target, link);
    linked.or_else(|_| fs::rename(blob, link))
}
