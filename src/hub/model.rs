//! A model's files, from a folder or from the Hub.

use std::path::{Path, PathBuf};

use super::repo_id::{RepoId, is_hub_id, stays_inside};
use super::repository::Repository;
use crate::error::{Error, Result};
use crate::files::MODEL_CONFIG;

pub struct ModelFiles {
    /// The folder itself, or the revision's snapshot in the cache.
    folder: PathBuf,
    /// The repository and the commit of a model on the Hub.
    hub: Option<(Repository, String)>,
}

impl ModelFiles {
    /// A cached revision is used as it is, with no request for a newer one.
    pub fn locate(name_or_path: &str, revision: &str) -> Result<Self> {
        let path = Path::new(name_or_path);
        if path.is_dir() {
            let folder = std::path::absolute(path).map_err(|cause| Error::unreadable(path, cause))?;
            return Ok(Self { folder, hub: None });
        }
        if !is_hub_id(name_or_path) || !stays_inside(revision) {
            return Err(Error::input(
                format!("`{name_or_path}` at the revision `{revision}` is neither a folder nor a Hub model"),
                "give a folder that holds config.json, or an id such as `owner/name`",
            ));
        }
        let repository = Repository::new(RepoId::model(name_or_path));
        let cache = &repository.cache;
        // Every model has a config, so downloading that resolves the revision.
        let cached_commit =
            || cache.commit_of(revision).filter(|commit| cache.snapshot(commit).join(MODEL_CONFIG).exists());
        if cached_commit().is_none() {
            repository.download(revision, MODEL_CONFIG)?;
        }
        let commit = cached_commit().ok_or_else(|| lacks(name_or_path, MODEL_CONFIG))?;
        Ok(Self { folder: cache.snapshot(&commit), hub: Some((repository, commit)) })
    }

    /// The Hub id, or the folder's absolute path.
    pub fn name(&self) -> String {
        match &self.hub {
            Some((repository, _)) => repository.id.name.clone(),
            None => self.folder.display().to_string(),
        }
    }

    pub fn commit(&self) -> Option<&str> {
        self.hub.as_ref().map(|(_, commit)| commit.as_str())
    }

    /// A file if it is on this machine already.
    pub fn local(&self, name: &str) -> Option<PathBuf> {
        Some(self.folder.join(name)).filter(|path| stays_inside(name) && path.is_file())
    }

    pub fn required(&self, name: &str) -> Result<PathBuf> {
        self.optional(name)?.ok_or_else(|| lacks(&self.name(), name))
    }

    /// The first of these files that the model has. One that is here already spares asking for the others.
    pub fn first_of<'n>(&self, names: &[&'n str]) -> Result<(&'n str, PathBuf)> {
        for name in names {
            if let Some(path) = self.local(name) {
                return Ok((name, path));
            }
        }
        for name in names {
            if let Some(path) = self.optional(name)? {
                return Ok((name, path));
            }
        }
        Err(lacks(&self.name(), names[0]))
    }

    /// Gives `None` only if the model is known to have no such file. One that cannot be asked for is an error,
    /// since going on without a chat template, say, would train other tokens.
    pub fn optional(&self, name: &str) -> Result<Option<PathBuf>> {
        if !stays_inside(name) {
            let cause = format!("{} names the file `{name}`, which is outside its folder", self.name());
            return Err(Error::input(cause, "get the model from a source that you trust"));
        }
        if let Some((repository, commit)) = &self.hub
            && self.local(name).is_none()
        {
            repository.download(commit, name)?;
        }
        Ok(self.local(name))
    }
}

fn lacks(model: &str, name: &str) -> Error {
    let hint = "a model needs config.json, tokenizer.json or vocab.txt, and weights in safetensors or pytorch_model.bin";
    Error::input(format!("the model {model} has no {name}"), hint)
}
