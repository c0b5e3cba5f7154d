//! The newest commit of a model's repository. An adapter is pushed again and again, so the cache's may be old.

use std::path::PathBuf;

use super::repo_id::{RepoId, stays_inside};
use super::repository::{Presence, Repository};
use crate::error::{Error, Result};

pub struct Snapshot {
    repository: Repository,
    commit: String,
    /// The names of all its files.
    pub files: Vec<String>,
}

impl Snapshot {
    /// Offline, it is the commit that was opened last.
    pub fn newest(id: &str) -> Result<Self> {
        let repository = Repository::new(RepoId::model(id));
        let (commit, listing) = repository.newest_listing()?;
        let files =
            listing.files.into_iter().map(|file| file.name).filter(|name| stays_inside(name)).collect();
        Ok(Self { repository, commit, files })
    }

    /// The folder in the cache, which has the files that have been fetched.
    pub fn folder(&self) -> PathBuf {
        self.repository.cache.snapshot(&self.commit)
    }

    pub fn fetch(&self, name: &str) -> Result<PathBuf> {
        let path = self.folder().join(name);
        if !path.is_file() && self.repository.download(&self.commit, name)? != Presence::Stored {
            let cause = format!("{} has no {name}", self.repository.id);
            return Err(Error::input(cause, "give a repository that holds a whole model or adapter"));
        }
        Ok(path)
    }
}
