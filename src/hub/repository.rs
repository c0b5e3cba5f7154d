//! A model or a data set: brings its files into the cache, and explains why that fails.

use std::fmt::Display;
use std::{panic, thread};

use hf_hub::RepoTypeAny;

use super::absence::{self, Lookup};
use super::cache::{Cache, Listing, create_parent};
use super::client::{Client, FileMetadata};
use super::environment;
use super::repo_id::{RepoId, is_hash};
use super::retry::{Refusal, RequestError};
use super::transfer::{self, TransferError};
use crate::error::{Error, Result};

/// What messages call the answer of the Hub's API.
const LISTING: &str = "the list of files";
/// The cache's name for the commit that `--from` opened last. Moving `main` would change the base that recipes get.
const OPENED_REF: &str = "peft-from";
const TRY_LATER: &str = "try again later; check HF_ENDPOINT";

/// What has come of asking for a file.
#[derive(PartialEq)]
pub enum Presence {
    Stored,
    Absent,
    /// A mirror did not send it, and cannot tell whether there is such a file.
    Unknown,
}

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

    /// A model's newest commit, with its files. The cache answers only offline.
    pub fn newest_listing(&self) -> Result<(String, Listing)> {
        if environment::offline_switch().is_some()
            && let Some(commit) = self.cache.commit_of(OPENED_REF)
            && let Some(listing) = self.cache.listing(&commit)
        {
            return Ok((commit, listing));
        }
        let (commit, listing) = self.with_client("main", LISTING, |client| {
            client.model_listing().map_err(|error| self.explain(error, "main", LISTING))
        })?;
        self.cache.write_listing(OPENED_REF, &commit, &listing)?;
        Ok((commit, listing))
    }

    /// Brings a file into its snapshot, if the repository has it.
    pub fn download(&self, revision: &str, name: &str) -> Result<Presence> {
        if is_hash(revision) && self.cache.is_known_absent(revision, name) {
            return Ok(Presence::Absent);
        }
        self.with_client(revision, name, |client| {
            let lookup = absence::look_up(client, revision, name);
            match lookup.map_err(|error| self.explain(error, revision, name))? {
                Lookup::Found(remote) => {
                    self.store(client, revision, &remote)?;
                    Ok(Presence::Stored)
                }
                Lookup::Absent { commit } => {
                    if let Some(commit) = commit {
                        self.cache.mark_absent(&commit, name);
                    }
                    Ok(Presence::Absent)
                }
                Lookup::Unlisted => {
                    self.cache.mark_unlisted(revision, name);
                    Ok(Presence::Absent)
                }
                Lookup::Unconfirmed => Ok(Presence::Unknown),
                Lookup::Withheld(cause) => Err(self.failure(name, cause).with_hint(TRY_LATER)),
            }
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
            let is_new = !blob.exists();
            if is_new {
                create_parent(&blob)?;
                let title = format!("{name} of {}", self.id.name);
                transfer::download(client, remote, &title, &blob).map_err(|error| match error {
                    TransferError::Request(RequestError::Refused(refusal)) if refusal.status == 404 => {
                        self.failure(name, refusal.cause()).with_hint(TRY_LATER)
                    }
                    TransferError::Request(error) => self.explain(error, commit, name),
                    TransferError::Broken(cause) => self
                        .failure(name, cause)
                        .with_hint("check the network and the proxy, and run the command again"),
                    TransferError::Disk(cause) => Error::unwritable(&blob, cause),
                })?;
            }
            self.cache.link(commit, name, etag, is_new)?;
        }
        self.cache.write_ref(revision, commit)
    }

    /// The error for a file whose presence is [`Presence::Unknown`], and which cannot be done without.
    pub fn unknown_presence(&self, commit: &str, name: &str) -> Error {
        let cause = "the server answers with status 404, and has no list of files to show that it is absent";
        let mark = self.cache.unlisted_mark(commit, name);
        let hint = format!("{TRY_LATER}; if there is no such file, create the empty file {}", mark.display());
        self.failure(name, cause).with_hint(hint)
    }

    /// A mirror's 404 does not say whether the repository or the revision is missing.
    pub fn unknown_revision(&self, revision: &str) -> Error {
        let repo @ RepoId { revision_key, .. } = &self.id;
        Error::input(
            format!("the server does not have {repo} at the revision `{revision}` (status 404)"),
            format!("check `{revision_key}`, and the spelling of the name; a mirror may serve only `main`"),
        )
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
            RequestError::Inconsistent => {
                self.failure(name, "the server's answers contradict each other").with_hint(TRY_LATER)
            }
            RequestError::Malformed => self
                .failure(name, "the server does not answer as the Hub does")
                .with_hint("check HF_ENDPOINT and the proxy"),
        }
    }

    fn explain_refusal(&self, refusal: &Refusal, revision: &str, name: &str) -> Error {
        let repo @ RepoId { name: id, noun, local_noun, revision_key, .. } = &self.id;
        match (refusal.status, refusal.code.as_deref()) {
            (401, code) if environment::token().is_some() && (code.is_none() || refusal.blames_token()) => {
                Error::input(
                    format!("the Hub refuses your token for {repo}: it has expired or is not valid"),
                    "set HF_TOKEN to a new token, or run `hf auth login`; a public repository needs none",
                )
            }
            (_, Some("GatedRepo")) => {
                let page = format!("https://huggingface.co/{}", repo.url_path());
                let hint = format!("accept its terms at {page}, and set HF_TOKEN to your token");
                Error::input(format!("{repo} is gated"), hint)
            }
            (_, Some("RevisionNotFound")) => Error::input(
                format!("{repo} has no revision `{revision}`"),
                format!("check `{revision_key}`"),
            ),
            (404, None) if revision != "main" => self.unknown_revision(revision),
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
