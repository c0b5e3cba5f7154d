//! The model repository that `peft push` writes to.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hf_hub::RepoTypeModel;
use hf_hub::progress::{ProgressEvent, ProgressHandler, UploadEvent};
use hf_hub::repository::CommitOperation;
use reqwest::Url;

use super::client::Client;
use super::environment;
use super::progress::Progress;
use super::repo_id::{RepoId, is_hash, is_hub_id};
use super::retry::{Refusal, RequestError};
use super::upload::Upload;
use super::upload_errors::{explain, final_error};
use crate::error::{Error, Result};

/// The Hub may be silent for minutes while it checks a large commit.
const READ_TIMEOUT: Duration = Duration::from_secs(600);
/// The Hub's limit for an owner's name and for a repository's.
const MAX_NAME_CHARS: usize = 96;
const MAX_TEXT_BYTES: u64 = 1 << 20;

/// Checks an id by the rules of `huggingface_hub`'s `validate_repo_id`, and also requires the owner.
pub fn check_destination_id(id: &str) -> Result<()> {
    let is_valid_part = |part: &str| part.len() <= MAX_NAME_CHARS && !part.ends_with(['.', '-']);
    let is_reserved = id.contains("--") || id.contains("..") || id.ends_with(".git");
    if id.contains('/') && is_hub_id(id) && id.split('/').all(is_valid_part) && !is_reserved {
        return Ok(());
    }
    let hint = format!(
        "give OWNER/NAME, each of up to {MAX_NAME_CHARS} letters, digits, `-`, `_` and `.`, with no `-` or `.` at \
         an end or doubled, and no `.git`"
    );
    Err(Error::input(format!("`{id}` is not the id of a repository on the Hub"), hint))
}

/// A repository that exists, and has the visibility that was asked for.
pub struct Destination {
    id: RepoId,
    /// The commit that the new one follows.
    pub parent: String,
    /// The files of that commit.
    pub files: Vec<String>,
}

/// What the Hub says of a repository.
struct State {
    commit: String,
    is_public: bool,
}

impl Destination {
    /// Creates the repository if there is none. The visibility of one that exists is never changed.
    pub fn open(name: &str, is_public: bool) -> Result<Self> {
        if let Some(switch) = environment::offline_switch() {
            let cause = format!("cannot push to {name} while {switch} is set");
            return Err(Error::input(cause, format!("unset {switch}")));
        }
        if environment::token().is_none() {
            let hint = "set HF_TOKEN to a token with write access, or run `hf auth login`";
            return Err(Error::input(format!("pushing to {name} needs a token, and there is none"), hint));
        }
        let id = RepoId::model(name);
        let explain = |error| explain(name, error);
        let client = Client::new(&id, READ_TIMEOUT).map_err(explain)?;
        let state = find_or_create(&client, name, is_public).map_err(explain)?;
        check_visibility(name, &state, is_public)?;
        let listed = client.list_files(&state.commit).map_err(explain)?;
        let files = listed.into_iter().map(|file| file.name).collect();
        Ok(Self { id, parent: state.commit, files })
    }

    /// The contents of one of its `files`, unless that is too large to be a text.
    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let read = || {
            let client = Client::new(&self.id, READ_TIMEOUT)?;
            let file = client.metadata(&self.parent, name)?;
            if file.size > MAX_TEXT_BYTES {
                return Ok(None);
            }
            let chunks = client.open(&file, None)?.collect::<Result<Vec<_>, _>>()?;
            Ok(Some(chunks.concat()))
        };
        read().map_err(|error| explain(&self.id.name, error))
    }

    /// Adds and removes files in one commit, which the Hub refuses if another has come since `parent`.
    pub fn commit(&self, message: &str, added: &[Upload], removed: &[String]) -> Result<()> {
        let name = &self.id.name;
        let explain = |error| explain(name, error);
        let client = Client::new(&self.id, READ_TIMEOUT).map_err(explain)?;
        let repository = client.library(RepoTypeModel).map_err(explain)?;
        let size = added.iter().map(Upload::size).sum();
        let attempt = async || {
            let additions = added.iter().map(Upload::operation);
            let operations = additions.chain(removed.iter().map(CommitOperation::delete)).collect();
            let progress = Sent { progress: Progress::new("uploading to", name, size), bytes: 0.into() };
            let commit = repository.create_commit().operations(operations).commit_message(message);
            match commit.parent_commit(&self.parent).progress(progress).send().await {
                Ok(_) => Ok(Ok(())),
                Err(error) => match final_error(name, &error) {
                    Some(explained) => Ok(Err(explained)),
                    None => Err(error),
                },
            }
        };
        client.call(attempt).map_err(explain)?
    }

    /// The repository's page, without any password that HF_ENDPOINT holds.
    pub fn address(&self) -> String {
        let Ok(url) = Url::parse(&environment::endpoint()) else { return self.id.name.clone() };
        let origin = url.origin().ascii_serialization();
        format!("{origin}{}/{}", url.path().trim_end_matches('/'), self.id.name)
    }
}

fn find_or_create(client: &Client, name: &str, is_public: bool) -> Result<State, RequestError> {
    match state_of(client) {
        // The Hub gives either status for a repository that does not exist, or that the token may not see.
        Err(RequestError::Refused(Refusal { status: 401 | 404, .. })) => {}
        found => return found,
    }
    let hub = client.library_client()?;
    client.call(async || {
        let request = hub.create_repository().repo_id(name).repo_type(RepoTypeModel);
        request.private(!is_public).exist_ok(true).send().await
    })?;
    // Someone else may have created it first, or an organization may have imposed its own visibility.
    state_of(client)
}

fn state_of(client: &Client) -> Result<State, RequestError> {
    let repository = client.library(RepoTypeModel)?;
    let info = client.call(async || repository.info().send().await)?;
    let commit = info.sha.filter(|commit| is_hash(commit)).ok_or(RequestError::Malformed)?;
    let is_private = info.private.ok_or(RequestError::Malformed)?;
    Ok(State { commit, is_public: !is_private })
}

fn check_visibility(name: &str, state: &State, wants_public: bool) -> Result<()> {
    if state.is_public && !wants_public {
        let cause = format!("{name} is public, so everyone could see what is pushed to it");
        return Err(Error::input(cause, "add --public to publish the model, or give another repository"));
    }
    if !state.is_public && wants_public {
        let cause = format!(
            "{name} is private, and making it public would also show its other files and its history"
        );
        let hint = format!("push without --public, or first run `hf repos settings {name} --public`");
        return Err(Error::input(cause, hint));
    }
    Ok(())
}

/// Shows how many bytes Xet has taken.
struct Sent {
    progress: Progress,
    bytes: AtomicU64,
}

impl ProgressHandler for Sent {
    fn on_progress(&self, event: &ProgressEvent) {
        if let ProgressEvent::Upload(UploadEvent::Progress { bytes_completed, .. }) = event {
            let before = self.bytes.swap(*bytes_completed, Ordering::Relaxed);
            self.progress.advance(before, *bytes_completed);
        }
    }
}
