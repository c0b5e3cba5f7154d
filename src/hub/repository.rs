//! A model or a data set: brings its files into the cache, and explains why that fails.

use std::fmt::Display;
use std::{panic, thread};

use hf_hub::RepoTypeAny;
use serde_json::Value;

use super::cache::{Cache, Listing, create_parent};
use super::client::{Client, FileMetadata};
use super::environment;
use super::repo_id::{RepoId, is_hash};
use super::retry::{Refusal, RequestError};
use super::transfer::{self, TransferError};
use crate::error::{Error, Result};

/// What messages call the answer of the Hub's API.
const LISTING: &str = "the list of files";

pub struct Repository {
    pub id: RepoId,
    pub cache: Cache,
}

impl Repository {
    pub fn new(id: RepoId) -> Self {
        Self { cache: Cache::of(&id), id }
    }

    /// The commit of a data set's revision, with its files and its card. They are cached, for use offline.
    pub fn dataset_listing(&self, revision: &str) -> Result<(String, Listing)> {
        if let Some(commit) = self.cache.commit_of(revision)
            && let Some(listing) = self.cache.listing(&commit)
        {
            return Ok((commit, listing));
        }
        let (commit, listing) = self.with_client(revision, LISTING, |client| {
            client.dataset_listing(revision).map_err(|error| self.explain(error, revision, LISTING))
        })?;
        self.cache.write_listing(revision, &commit, &listing)?;
        Ok((commit, listing))
    }

    /// Brings a file into its snapshot. If this succeeds and the file is not there, the repository lacks it.
    pub fn download(&self, revision: &str, name: &str) -> Result<()> {
        if is_hash(revision) && self.cache.is_known_absent(revision, name) {
            return Ok(());
        }
        self.with_client(revision, name, |client| match client.metadata(revision, name) {
            Ok(remote) => self.store(client, revision, &remote),
            Err(RequestError::Refused(refusal)) if refusal.status == 404 => {
                self.confirm_absence(client, revision, name, refusal)
            }
            Err(error) => Err(self.explain(error, revision, name)),
        })
    }

    /// Runs `work` with a client that is dropped after it, so that training keeps none of its memory or threads.
    fn with_client<T: Send>(
        &self,
        revision: &str,
        name: &str,
        work: impl FnOnce(&Client) -> Result<T> + Send,
    ) -> Result<T> {
        if let Some(switch) = environment::offline_switch() {
            return Err(self.offline(switch, revision, name));
        }
        let read_timeout = environment::read_timeout()?;
        // The caller's thread may belong to another async runtime, in which ours could not run.
        thread::scope(|scope| {
            let worker = scope.spawn(|| {
                let client = Client::new(&self.id, read_timeout)
                    .map_err(|error| self.explain(error, revision, name))?;
                work(&client)
            });
            worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
        })
    }

    fn store(&self, client: &Client, revision: &str, remote: &FileMetadata) -> Result<()> {
        let FileMetadata { name, commit, etag, .. } = remote;
        let _lock = self.cache.lock(etag)?;
        if !self.cache.snapshot(commit).join(name).exists() {
            let blob = self.cache.blob(etag);
            if !blob.exists() {
                create_parent(&blob)?;
                let title = format!("{name} of {}", self.id.name);
                transfer::download(client, remote, &title, &blob).map_err(|error| match error {
                    TransferError::Request(error) => self.explain(error, commit, name),
                    TransferError::Broken(cause) => self
                        .failure(name, cause)
                        .with_hint("check the network and the proxy, and run the command again"),
                    TransferError::Disk(cause) => Error::unwritable(&blob, cause),
                })?;
            }
            self.cache.link(commit, name, etag)?;
        }
        self.cache.write_ref(revision, commit)
    }

    /// Succeeds if a 404 means that the repository has no file of this name.
    fn confirm_absence(&self, client: &Client, revision: &str, name: &str, refusal: Refusal) -> Result<()> {
        match refusal.code.as_deref() {
            Some("EntryNotFound") => {
                if let Some(commit) = refusal.commit.filter(|commit| is_hash(commit)) {
                    self.cache.mark_absent(&commit, name);
                }
                Ok(())
            }
            None if is_hash(revision) => self.confirm_absence_by_listing(client, revision, name),
            _ => Err(self.explain(RequestError::Refused(refusal), revision, name)),
        }
    }

    /// A mirror gives no reason for a 404, so it may be a passing fault. The list of files settles that.
    fn confirm_absence_by_listing(&self, client: &Client, commit: &str, name: &str) -> Result<()> {
        let listing = match self.cache.listing(commit) {
            Some(listing) => listing,
            None => match client.list_files(commit) {
                Ok(files) => Listing { files, card: Value::Null },
                // Some mirrors serve files alone. Their 404 is believed, but not remembered.
                Err(RequestError::Refused(Refusal { status: 403..=405, .. })) => return Ok(()),
                Err(error) => return Err(self.explain(error, commit, LISTING)),
            },
        };
        if listing.contains(name) {
            let failure = self.failure(name, "the server lists it, but answers with status 404");
            return Err(failure.with_hint("try again later; check HF_ENDPOINT"));
        }
        // The listing only saves requests, and the cache may be read-only.
        self.cache.write_listing(commit, commit, &listing).ok();
        Ok(())
    }

    fn offline(&self, switch: &str, revision: &str, name: &str) -> Error {
        let RepoId { name: id, noun, local_noun, .. } = &self.id;
        let cache = environment::cache_folder();
        let cause = format!("{name} of {id} is not in {}, and {switch} is set", cache.display());
        let hint = match self.snapshot_hint(revision) {
            Some(other_way) => format!("unset {switch} to ask for it; {other_way}"),
            None => format!("unset {switch} to download it, or give the {noun}'s {local_noun}"),
        };
        Error::input(cause, hint)
    }

    /// An older `hf download` fetches all files, but leaves no word of those that a model lacks.
    fn snapshot_hint(&self, revision: &str) -> Option<String> {
        let snapshot = self.cache.snapshot(revision);
        if self.id.kind != RepoTypeAny::Model || !snapshot.is_dir() {
            return None;
        }
        Some(format!("if the model has no such file, give the folder {}", snapshot.display()))
    }

    fn failure(&self, name: &str, cause: impl Display) -> Error {
        Error::failure(format!("cannot download {name} of {}: {cause}", self.id.name))
    }

    fn explain(&self, error: RequestError, revision: &str, name: &str) -> Error {
        match error {
            RequestError::Refused(refusal) => self.explain_refusal(&refusal, revision, name),
            RequestError::Network { cause, .. } => {
                let if_local = || format!("if a {} was meant, check its path", self.id.local_noun);
                let other_way = self.snapshot_hint(revision).unwrap_or_else(if_local);
                let hint = format!("check the network, the proxy and HF_ENDPOINT; {other_way}");
                self.failure(name, cause).with_hint(hint)
            }
            RequestError::Malformed => self
                .failure(name, "the server does not answer as the Hub does")
                .with_hint("check HF_ENDPOINT and the proxy"),
        }
    }

    fn explain_refusal(&self, refusal: &Refusal, revision: &str, name: &str) -> Error {
        let repo @ RepoId { name: id, noun, local_noun, revision_key, .. } = &self.id;
        match (refusal.status, refusal.code.as_deref()) {
            (_, Some("GatedRepo")) => {
                let page = format!("https://huggingface.co/{}", repo.url_path());
                let hint = format!("accept its terms at {page}, and set HF_TOKEN to your token");
                Error::input(format!("{repo} is gated"), hint)
            }
            (_, Some("RevisionNotFound")) => Error::input(
                format!("{repo} has no revision `{revision}`"),
                format!("check `{revision_key}`"),
            ),
            (401, None) if environment::token().is_some() => Error::input(
                format!("the Hub refuses your token for {repo}: it has expired or is not valid"),
                "set HF_TOKEN to a new token, or run `hf auth login`; a public repository needs none",
            ),
            (status @ (401 | 403 | 404), _) => Error::input(
                format!(
                    "`{id}` is not a {local_noun}, and the Hub shows no such {noun} ({name}: status {status})"
                ),
                format!("check the spelling; for a private {noun}, set HF_TOKEN"),
            ),
            (status, _) => {
                let wait = match refusal.wait.map(|wait| wait.as_secs()) {
                    Some(seconds @ 1..) => Some(format!("{seconds} s")),
                    _ => None,
                };
                let hint = match (status, wait) {
                    (429, wait) => {
                        let wait = wait.as_deref().unwrap_or("a few minutes");
                        format!("the Hub limits the rate of requests: wait {wait}, or set HF_TOKEN")
                    }
                    (_, Some(wait)) => format!("try again in {wait}"),
                    (_, None) => "try again later".to_owned(),
                };
                self.failure(name, refusal.cause()).with_hint(hint)
            }
        }
    }
}
