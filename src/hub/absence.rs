//! What a 404 for a file means. Going on without a file that exists would train other tokens.

use super::client::{Client, FileMetadata};
use super::repo_id::is_hash;
use super::retry::{Refusal, RequestError};

/// The Hub's reason for a 404 when the commit has no such file.
const NO_SUCH_FILE: &str = "EntryNotFound";
/// No repository has this file, so the answer shows how a server reports a file that is absent.
const IMPOSSIBLE_FILE: &str = "no-such-file.peft";

pub enum Lookup {
    Found(FileMetadata),
    /// The Hub says that there is no such file, perhaps with the commit in which it looked.
    Absent {
        commit: Option<String>,
    },
    /// A mirror answers with a bare 404, and its list of files lacks the file too.
    Unlisted,
    /// A mirror gives a bare 404 each time, as it does for absent files, and has no list to check that against.
    Unconfirmed,
    /// The 404 is a fault of the server, for this reason.
    Withheld(&'static str),
}

/// `Ok(None)` is a 404 that gives no reason.
fn ask(client: &Client, revision: &str, name: &str) -> Result<Option<Lookup>, RequestError> {
    match client.metadata(revision, name) {
        Ok(file) => Ok(Some(Lookup::Found(file))),
        Err(RequestError::Refused(Refusal { status: 404, code: None, .. })) if is_hash(revision) => Ok(None),
        Err(RequestError::Refused(Refusal { status: 404, code: Some(code), commit, .. }))
            if code == NO_SUCH_FILE =>
        {
            Ok(Some(Lookup::Absent { commit: commit.filter(|commit| is_hash(commit)) }))
        }
        Err(error) => Err(error),
    }
}

/// Asks for a file. A bare 404 may be a passing fault, so it is never believed by itself.
pub fn look_up(client: &Client, revision: &str, name: &str) -> Result<Lookup, RequestError> {
    if let Some(answer) = ask(client, revision, name)? {
        return Ok(answer);
    }
    let is_listed = match client.list_files(revision) {
        Ok(files) if !files.iter().any(|file| file.name == name) => return Ok(Lookup::Unlisted),
        Ok(_) => true,
        // Some mirrors serve files alone.
        Err(RequestError::Refused(Refusal { status: 403..=405, .. })) => false,
        Err(error) => return Err(error),
    };
    if let Some(answer) = ask(client, revision, name)? {
        return Ok(answer);
    }
    if is_listed {
        return Ok(Lookup::Withheld("the server lists it, but answers with status 404"));
    }
    Ok(match ask(client, revision, IMPOSSIBLE_FILE)? {
        None => Lookup::Unconfirmed,
        Some(_) => {
            Lookup::Withheld("the server answers with status 404, but not as it does for an absent file")
        }
    })
}
