//! A model's files, from a folder or from the Hub through the cache that Python's `huggingface_hub` keeps.

use std::path::{Path, PathBuf};

use super::repository::{MODEL, Repository, is_hub_id, stays_inside};
use crate::error::{Error, Result};
use crate::files::MODEL_CONFIG as CONFIG;
use crate::http::is_offline;

pub struct ModelFiles {
    /// The folder itself, or the revision's snapshot in the cache.
    folder: PathBuf,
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
            let cause =
                format!("`{name_or_path}` at the revision `{revision}` is neither a folder nor a Hub model");
            return Err(Error::input(
                cause,
                "give a folder that holds config.json, or an id such as `owner/name`",
            ));
        }
        let repository = Repository::new(MODEL, name_or_path);
        let cached = || {
            repository.commit_of(revision).filter(|commit| repository.snapshot(commit).join(CONFIG).exists())
        };
        if cached().is_none() {
            repository.download(revision, CONFIG)?;
        }
        let commit = cached().ok_or_else(|| lacks(name_or_path, CONFIG))?;
        Ok(Self { folder: repository.snapshot(&commit), hub: Some((repository, commit)) })
    }

    /// The Hub id, or the folder's absolute path.
    pub fn name(&self) -> String {
        self.hub
            .as_ref()
            .map_or_else(|| self.folder.display().to_string(), |(repository, _)| repository.id.clone())
    }

    pub fn commit(&self) -> Option<&str> {
        self.hub.as_ref().map(|(_, commit)| commit.as_str())
    }

    /// A file if it is on this machine already.
    pub fn local(&self, name: &str) -> Option<PathBuf> {
        Some(self.folder.join(name)).filter(|path| stays_inside(name) && path.is_file())
    }

    pub fn required(&self, name: &str) -> Result<PathBuf> {
        self.fetch(name)?.ok_or_else(|| lacks(&self.name(), name))
    }

    /// The first of these files that the model has. One that is here already spares asking for the others.
    pub fn first_of<'n>(&self, names: &[&'n str]) -> Result<(&'n str, PathBuf)> {
        let cached = names.iter().filter_map(|name| Some(Ok((*name, self.local(name)?))));
        let fetched =
            names.iter().filter_map(|name| Some(self.fetch(name).transpose()?.map(|path| (*name, path))));
        cached.chain(fetched).next().unwrap_or_else(|| Err(lacks(&self.name(), names[0])))
    }

    /// A file that many models lack, and that Python may never have asked for. Without the network, one
    /// that is not cached counts as absent.
    pub fn optional(&self, name: &str) -> Result<Option<PathBuf>> {
        match self.fetch(name) {
            Err(error) if self.hub.as_ref().is_some_and(|(repository, _)| repository.is_unreachable()) => {
                if !is_offline() {
                    tracing::warn!("going on without {name}, which the model may have: {}", error.cause());
                }
                Ok(None)
            }
            found => found,
        }
    }

    /// `None` if the model has no such file.
    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        if !stays_inside(name) {
            let cause = format!("{} names the file `{name}`, which is outside its folder", self.name());
            return Err(Error::input(cause, "get the model from a source that you trust"));
        }
        let (None, Some((repository, commit))) = (self.local(name), &self.hub) else {
            return Ok(self.local(name));
        };
        repository.download(commit, name)?;
        Ok(self.local(name))
    }
}

fn lacks(model: &str, name: &str) -> Error {
    let hint = "a model needs config.json, tokenizer.json or vocab.txt, and weights in safetensors or pytorch_model.bin";
    Error::input(format!("the model {model} has no {name}"), hint)
}
