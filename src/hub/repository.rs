//! A model or a data set in the cache, with the requests, layout and locks of `huggingface_hub`.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;

use serde_json::{Value, json};
use ureq::Response;

use super::transfer::{Fault, Remote, is_hash};
use crate::error::{Error, Result};
use crate::files::{MODEL_CONFIG as CONFIG, create_folder, read_json, write};
use crate::http::{self, Refusal, escaped};

/// What messages call the answer of the Hub's API.
const LISTING: &str = "the list of files";

pub fn stays_inside(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

pub fn is_hub_id(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let valid = |part: &str| !part.is_empty() && !part.starts_with(['.', '-']) && part.chars().all(allowed);
    name.splitn(2, '/').all(valid)
}

/// The words in which models and data sets differ.
pub struct Kind {
    noun: &'static str,
    /// In the cache and in the API.
    plural: &'static str,
    /// Before the id in a URL.
    prefix: &'static str,
    /// What a name would be if it were on this machine.
    local: &'static str,
    revision_key: &'static str,
}

pub const MODEL: Kind =
    Kind { noun: "model", plural: "models", prefix: "", local: "folder", revision_key: "model.revision" };
pub const DATA_SET: Kind = Kind {
    noun: "data set",
    plural: "datasets",
    prefix: "datasets/",
    local: "file",
    revision_key: "revision",
};

pub struct Repository {
    pub id: String,
    kind: Kind,
    cache: PathBuf,
    folder_name: String,
    /// Why the Hub cannot be asked, once that is known.
    unreachable: OnceLock<Error>,
}

impl Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} {}", self.kind.noun, self.id)
    }
}

impl Repository {
    pub fn new(kind: Kind, id: &str) -> Self {
        let folder_name = format!("{}--{}", kind.plural, id.replace('/', "--"));
        Self { id: id.to_owned(), kind, cache: http::cache(), folder_name, unreachable: OnceLock::new() }
    }

    fn part(&self, name: &str) -> PathBuf {
        self.cache.join(&self.folder_name).join(name)
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let noted = || Some(fs::read_to_string(self.part("refs").join(revision)).ok()?.trim().to_owned());
        if is_hash(revision) { Some(revision.to_owned()) } else { noted() }
    }

    fn note(&self, revision: &str, commit: &str) -> Result<()> {
        if is_hash(revision) { Ok(()) } else { write_anywhere(&self.part("refs").join(revision), commit) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.part("snapshots").join(commit)
    }

    pub fn is_unreachable(&self) -> bool {
        self.unreachable.get().is_some()
    }

    /// A revision's commit, and what the API says of its files and its card. That is kept, for use offline.
    pub fn listing(&self, revision: &str) -> Result<(String, Value)> {
        let path = |commit: &str| self.part(".listings").join(commit).with_extension("json");
        let cached = |commit: String| Some((read_json(&path(&commit)).ok()?, commit));
        if let Some((listing, commit)) = self.commit_of(revision).and_then(cached) {
            return Ok((commit, listing));
        }
        let url = format!(
            "{}/api/{}/{}/revision/{}",
            http::endpoint(),
            self.kind.plural,
            self.id,
            escaped(revision)
        );
        let response = self.ask("GET", url, revision, LISTING)?.ok_or_else(|| self.stranger(LISTING))?;
        let answer: Value =
            serde_json::from_reader(io::BufReader::new(response.into_reader())).map_err(|cause| {
                self.failure(LISTING, cause).with_hint("try again; check HF_ENDPOINT and the proxy")
            })?;
        let commit = answer["sha"].as_str().filter(|sha| is_hash(sha) && answer["siblings"].is_array());
        let commit = commit.ok_or_else(|| self.stranger(LISTING))?;
        let listing = json!({ "siblings": answer["siblings"], "cardData": answer["cardData"] });
        create_folder(&self.part("snapshots"))?;
        // The ranks of one run ask at the same time.
        let _lock = self.lock(commit)?;
        write_anywhere(&path(commit), &listing.to_string())?;
        self.note(revision, commit)?;
        Ok((commit.to_owned(), listing))
    }

    /// Brings a file into its snapshot, if the Hub has it.
    pub fn download(&self, revision: &str, name: &str) -> Result<()> {
        let absence = self.part(".no_exist").join(revision).join(name);
        if absence.exists() {
            return Ok(());
        }
        let Some(response) = self.ask("HEAD", self.url(revision, name), revision, name)? else {
            // Only a shortcut for next time, and only true of a commit.
            if is_hash(revision) {
                write_anywhere(&absence, "").ok();
            }
            return Ok(());
        };
        let remote = Remote::described_by(&response).ok_or_else(|| self.stranger(name))?;
        let (blob, link) = (self.part("blobs").join(&remote.etag), self.snapshot(&remote.commit).join(name));
        [&self.part("blobs"), link.parent().unwrap_or(&link)].into_iter().try_for_each(create_folder)?;
        let _lock = self.lock(&remote.etag)?;
        if !link.exists() {
            if !blob.exists() {
                self.transfer(&remote, name, &blob)?;
            }
            link_blob(&blob, &link, name).map_err(|cause| Error::unwritable(&link, cause))?;
        }
        self.note(revision, &remote.commit)
    }

    fn lock(&self, name: &str) -> Result<File> {
        let locks = self.cache.join(".locks").join(&self.folder_name);
        create_folder(&locks)?;
        let path = locks.join(format!("{name}.lock"));
        let lock = File::create(&path).map_err(|cause| Error::unwritable(&path, cause))?;
        // Some network file systems have no locks; what comes is checked all the same.
        lock.lock().ok();
        Ok(lock)
    }

    fn url(&self, revision: &str, name: &str) -> String {
        let name = name.split('/').map(escaped).collect::<Vec<_>>().join("/");
        format!("{}/{}{}/resolve/{}/{name}", http::endpoint(), self.kind.prefix, self.id, escaped(revision))
    }

    /// `None` if the file `name` is all that is missing.
    fn ask(&self, method: &str, mut url: String, revision: &str, name: &str) -> Result<Option<Response>> {
        if http::is_offline() {
            let Kind { noun, local, .. } = self.kind;
            let cause = format!(
                "{name} of {} is not in {}, and HF_HUB_OFFLINE is set",
                self.id,
                self.cache.display()
            );
            let hint = format!("unset HF_HUB_OFFLINE to download it, or give the {noun}'s {local}");
            self.unreachable.get_or_init(|| Error::input(cause, hint));
        }
        if let Some(error) = self.unreachable.get() {
            return Err(error.clone());
        }
        let origin = url.splitn(4, '/').take(3).collect::<Vec<_>>().join("/");
        // Redirects within the Hub are followed. One to the storage host has the headers that we need.
        for _ in 0..8 {
            let response = match http::send(&http::request(method, &url, 0)) {
                Ok(response) => response,
                Err(refusal) if is_absence(&refusal, name) => return Ok(None),
                Err(refusal) => return Err(self.explain(&refusal, revision, name)),
            };
            match response.header("location").filter(|location| location.starts_with('/')) {
                Some(path) => url = format!("{origin}{path}"),
                None => return Ok(Some(response)),
            }
        }
        Err(self.stranger(name))
    }

    fn transfer(&self, remote: &Remote, name: &str, blob: &Path) -> Result<()> {
        // By its commit, since a branch may move on meanwhile.
        let (url, title) = (self.url(&remote.commit, name), format!("{name} of {}", self.id));
        remote.fetch(&url, &title, blob).map_err(|fault| match fault {
            Fault::Refused(refusal) => self.explain(&refusal, &remote.commit, name),
            Fault::Broken(cause) => self
                .failure(name, cause)
                .with_hint("check the network and the proxy, and run the command again"),
            Fault::Disk(cause) => Error::unwritable(blob, cause),
        })
    }

    fn failure(&self, name: &str, cause: impl Display) -> Error {
        Error::failure(format!("cannot download {name} of {}: {cause}", self.id))
    }

    fn stranger(&self, name: &str) -> Error {
        self.failure(name, "the server does not answer as the Hub does")
            .with_hint("check HF_ENDPOINT and the proxy")
    }

    fn explain(&self, refusal: &Refusal, revision: &str, name: &str) -> Error {
        let (id, failure) = (&self.id, self.failure(name, &refusal.cause));
        let Kind { noun, prefix, local, revision_key, .. } = self.kind;
        match (refusal.status, refusal.code.as_deref()) {
            (None, _) => {
                let hint = format!(
                    "check the network, the proxy and HF_ENDPOINT; if a {local} was meant, check its path"
                );
                self.unreachable.get_or_init(|| failure.with_hint(hint)).clone()
            }
            (_, Some("GatedRepo")) => Error::input(
                format!("{self} is gated"),
                format!(
                    "accept its terms at https://huggingface.co/{prefix}{id}, and set HF_TOKEN to your token"
                ),
            ),
            (_, Some("RevisionNotFound")) => Error::input(
                format!("{self} has no revision `{revision}`"),
                format!("check `{revision_key}`"),
            ),
            (Some(status @ (401 | 403 | 404)), _) => Error::input(
                format!(
                    "`{id}` is not a {local}, and the Hub shows no such {noun} ({name}: status {status})"
                ),
                format!("check the spelling; for a private {noun}, set HF_TOKEN"),
            ),
            (Some(429), _) => {
                let wait = refusal
                    .wait
                    .filter(|seconds| *seconds > 0)
                    .map_or("a few minutes".to_owned(), |seconds| format!("{seconds} s"));
                failure
                    .with_hint(format!("the Hub limits the rate of requests: wait {wait}, or set HF_TOKEN"))
            }
            _ => failure.with_hint("try again later"),
        }
    }
}

/// Mirrors give no code, so a bare 404 is of the file, unless it is one that every repository has.
fn is_absence(refusal: &Refusal, name: &str) -> bool {
    refusal.status == Some(404)
        && match refusal.code.as_deref() {
            Some("EntryNotFound") => true,
            Some("GatedRepo" | "RevisionNotFound") => false,
            _ => ![CONFIG, LISTING].contains(&name),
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
