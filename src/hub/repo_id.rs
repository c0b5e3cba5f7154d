//! The names of repositories, commits and files on the Hub.

use std::fmt;
use std::path::{Component, Path};

use hf_hub::{RepoType, RepoTypeAny};

/// Whether a path that is joined to a folder stays inside it.
pub fn stays_inside(name: &str) -> bool {
    // On Windows, a colon names a drive or a file's hidden stream.
    if cfg!(windows) && name.contains(':') {
        return false;
    }
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

pub fn is_hub_id(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let valid = |part: &str| !part.is_empty() && !part.starts_with(['.', '-']) && part.chars().all(allowed);
    name.splitn(2, '/').all(valid)
}

/// The `name` of `owner/name`, unless `owner` is a folder here, which makes it a path.
pub fn name_in_bare_id(given: &str) -> Option<&str> {
    let (owner, name) = given.split_once('/')?;
    Some(name).filter(|_| is_hub_id(given) && !std::path::Path::new(owner).exists())
}

pub fn is_hash(text: &str) -> bool {
    text.len() >= 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A model or a data set, with the words that messages use for it.
pub struct RepoId {
    /// `owner/name`.
    pub name: String,
    pub kind: RepoTypeAny,
    pub noun: &'static str,
    /// What the name would be if it were on this machine.
    pub local_noun: &'static str,
    /// The recipe's key for its revision.
    pub revision_key: &'static str,
}

impl RepoId {
    pub fn model(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            kind: RepoTypeAny::Model,
            noun: "model",
            local_noun: "folder",
            revision_key: "model.revision",
        }
    }

    pub fn dataset(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            kind: RepoTypeAny::Dataset,
            noun: "data set",
            local_noun: "file",
            revision_key: "revision",
        }
    }

    /// The path of its page on the Hub.
    pub fn url_path(&self) -> String {
        format!("{}{}", self.kind.url_prefix(), self.name)
    }

    pub fn folder_name(&self) -> String {
        format!("{}--{}", self.kind.plural(), self.name.replace('/', "--"))
    }
}

impl fmt::Display for RepoId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} {}", self.noun, self.name)
    }
}
