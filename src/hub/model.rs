//! A model's files, from a folder or from the Hub.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::environment;
use super::repo_id::{RepoId, is_hub_id, stays_inside};
use super::repository::{Presence, Repository};
use crate::error::{Error, Result};
use crate::files::{MODEL_CONFIG, damaged, names_in, read_json};

const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

pub struct ModelFiles {
    /// The folder itself, or the revision's snapshot in the cache.
    folder: PathBuf,
    /// The repository and the commit of a model on the Hub.
    hub: Option<(Repository, String)>,
    /// The name in `folder` of the GGUF file that is the model.
    gguf_file: Option<String>,
    /// The folder that has a GGUF file's config and tokenizer. No other files beside the GGUF file count then.
    unpacked: Option<PathBuf>,
}

impl Clone for ModelFiles {
    fn clone(&self) -> Self {
        let hub =
            self.commit().map(|commit| (Repository::new(RepoId::model(&self.name())), commit.to_owned()));
        Self {
            folder: self.folder.clone(),
            hub,
            gguf_file: self.gguf_file.clone(),
            unpacked: self.unpacked.clone(),
        }
    }
}

impl ModelFiles {
    /// A cached revision is used as it is, with no request for a newer one. A path to a file is one to a GGUF file.
    pub fn locate(name_or_path: &str, revision: &str) -> Result<Self> {
        let path = Path::new(name_or_path);
        if path.is_file() {
            return Self::of_file(path);
        }
        if !path.is_dir() && path.extension().is_some_and(|extension| extension == "gguf") {
            let hint = "give the file's path; for one on the Hub, give the model's id here, and the file's name in `model.gguf_file`";
            return Err(Error::input(format!("there is no file {name_or_path}"), hint));
        }
        Self::locate_by(name_or_path, revision, MODEL_CONFIG)
    }

    /// The GGUF file `name` in a folder or on the Hub.
    pub fn locate_gguf(name_or_path: &str, revision: &str, name: &str) -> Result<Self> {
        let path = Path::new(name_or_path);
        if path.is_file() {
            let cause = format!("`model.name_or_path` is the file {name_or_path} already");
            return Err(Error::input(cause, "remove `model.gguf_file`"));
        }
        if !stays_inside(name) {
            let hint = "give a file's name in the model, or give the whole path as `model.name_or_path`";
            return Err(Error::input(format!("`{name}` is outside the model's folder"), hint));
        }
        if path.is_dir() {
            return Self::of_file(&path.join(name));
        }
        Ok(Self { gguf_file: Some(name.to_owned()), ..Self::locate_by(name_or_path, revision, name)? })
    }

    fn of_file(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path).map_err(|cause| Error::unreadable(path, cause))?;
        let name = path.file_name().map(|name| name.to_string_lossy().into_owned());
        Ok(Self { folder: path.with_file_name(""), hub: None, gguf_file: name, unpacked: None })
    }

    /// The model must have the file `witness`, so downloading that resolves the revision.
    fn locate_by(name_or_path: &str, revision: &str, witness: &str) -> Result<Self> {
        let path = Path::new(name_or_path);
        if path.is_dir() {
            let folder = std::path::absolute(path).map_err(|cause| Error::unreadable(path, cause))?;
            return Ok(Self { folder, hub: None, gguf_file: None, unpacked: None });
        }
        if !is_hub_id(name_or_path) || !stays_inside(revision) {
            return Err(Error::input(
                format!("`{name_or_path}` at the revision `{revision}` is neither a folder nor a Hub model"),
                "give a folder that holds config.json, a GGUF file, or an id such as `owner/name`",
            ));
        }
        let repository = Repository::new(RepoId::model(name_or_path));
        let cache = &repository.cache;
        let cached_commit =
            || cache.commit_of(revision).filter(|commit| cache.snapshot(commit).join(witness).exists());
        if cached_commit().is_none() && repository.download(revision, witness)? == Presence::Unknown {
            return Err(repository.unknown_revision(revision));
        }
        let commit = cached_commit().ok_or_else(|| lacks(name_or_path, witness))?;
        Ok(Self {
            folder: cache.snapshot(&commit),
            hub: Some((repository, commit)),
            gguf_file: None,
            unpacked: None,
        })
    }

    /// The Hub id, or the absolute path of the folder or of the GGUF file.
    pub fn name(&self) -> String {
        match (&self.hub, &self.gguf_file) {
            (Some((repository, _)), _) => repository.id.name.clone(),
            (None, Some(name)) => self.folder.join(name).display().to_string(),
            (None, None) => self.folder.display().to_string(),
        }
    }

    pub fn gguf_file(&self) -> Option<&str> {
        self.gguf_file.as_deref()
    }

    /// The GGUF file, or another part of it. It is downloaded if need be.
    pub fn gguf_part(&self, name: &str) -> Result<PathBuf> {
        self.optional(name)?.ok_or_else(|| {
            let place = if self.hub.is_some() { self.name() } else { self.folder.display().to_string() };
            Error::input(format!("{place} has no {name}"), "check the name; a split file needs all its parts")
        })
    }

    /// From now on its files are those in `folder`.
    pub fn with_unpacked(self, folder: PathBuf) -> Self {
        Self { unpacked: Some(folder), ..self }
    }

    fn files_folder(&self) -> &Path {
        self.unpacked.as_ref().unwrap_or(&self.folder)
    }

    /// The repository and the commit from which files that are not here can be fetched.
    fn remote(&self) -> Option<&(Repository, String)> {
        self.hub.as_ref().filter(|_| self.unpacked.is_none())
    }

    pub fn commit(&self) -> Option<&str> {
        self.hub.as_ref().map(|(_, commit)| commit.as_str())
    }

    /// A file if it is on this machine already.
    pub fn local(&self, name: &str) -> Option<PathBuf> {
        Some(self.files_folder().join(name)).filter(|path| stays_inside(name) && path.is_file())
    }

    /// The names of the files in `folder` that are on this machine already.
    pub fn local_names_in(&self, folder: &str) -> Result<Vec<String>> {
        let path = self.files_folder().join(folder);
        if path.is_dir() { names_in(&path) } else { Ok(Vec::new()) }
    }

    pub fn required(&self, name: &str) -> Result<PathBuf> {
        self.optional(name)?.ok_or_else(|| lacks(&self.name(), name))
    }

    /// The first of these files that the model has. They are forms of one thing, so any that is found will do,
    /// and one that is here already spares asking for the others.
    pub fn first_of<'n>(&self, names: &[&'n str]) -> Result<(&'n str, PathBuf)> {
        for name in names {
            if let Some(path) = self.local(name) {
                return Ok((name, within_limit(path)?));
            }
        }
        for name in names {
            self.fetch(name)?;
            if let Some(path) = self.local(name) {
                return Ok((name, within_limit(path)?));
            }
        }
        Err(lacks(&self.name(), names[0]))
    }

    /// Gives `None` only if the model is known to have no such file. One that cannot be asked for is an error,
    /// since going on without a chat template, say, would train other tokens.
    pub fn optional(&self, name: &str) -> Result<Option<PathBuf>> {
        if self.fetch(name)? == Presence::Unknown
            && let Some((repository, commit)) = self.remote()
            && !self.is_in_tokenizer_config(name)?
        {
            return Err(repository.unknown_presence(commit, name));
        }
        self.local(name).map(within_limit).transpose()
    }

    /// Downloads `rare`, if the model has it, before `usual` is first asked for. So a cache that knows of `usual`
    /// needs no mark for `rare`, and serves offline whichever program filled it.
    pub fn fetch_before(&self, rare: &str, usual: &str) -> Result<()> {
        if let Some((repository, commit)) = self.remote()
            && environment::offline_switch().is_none()
            && self.local(usual).is_none()
            && !repository.cache.is_known_absent(commit, usual)
        {
            self.fetch(rare)?;
        }
        Ok(())
    }

    fn fetch(&self, name: &str) -> Result<Presence> {
        if !stays_inside(name) {
            let cause = format!("{} names the file `{name}`, which is outside its folder", self.name());
            return Err(Error::input(cause, "get the model from a source that you trust"));
        }
        match self.remote() {
            _ if self.local(name).is_some() => Ok(Presence::Stored),
            Some((repository, commit)) => repository.download(commit, name),
            None => Ok(Presence::Absent),
        }
    }

    /// Whether `tokenizer_config.json` holds what transformers would otherwise have saved in the file `name`.
    fn is_in_tokenizer_config(&self, name: &str) -> Result<bool> {
        let keys: &[&str] = match name {
            "chat_template.jinja" => &["chat_template"],
            "special_tokens_map.json" => &["eos_token", "sep_token"],
            _ => return Ok(false),
        };
        let Some(path) = self.local(TOKENIZER_CONFIG) else { return Ok(false) };
        let config: Value = read_json(&path)?;
        Ok(keys.iter().any(|key| !config[key].is_null()))
    }
}

/// Refuses a file that is read whole, and is far larger than any model's.
fn within_limit(path: PathBuf) -> Result<PathBuf> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mebibytes = match &*name {
        "tokenizer.json" => 256,
        name if name.ends_with(".index.json") => 64,
        name if [".json", ".jinja", ".txt"].iter().any(|ending| name.ends_with(ending)) => 16,
        _ => return Ok(path),
    };
    let size = path.metadata().map_err(|cause| Error::unreadable(&path, cause))?.len();
    if size > mebibytes << 20 {
        return Err(damaged(&path, format!("it has {size} bytes, and the limit is {mebibytes} MiB")));
    }
    Ok(path)
}

fn lacks(model: &str, name: &str) -> Error {
    let hint = match name {
        _ if name.ends_with(".gguf") => "give `model.gguf_file` as the model's list of files has it",
        MODEL_CONFIG => {
            "a model needs config.json, a tokenizer and weights; or name one of its GGUF files in `model.gguf_file`"
        }
        _ => {
            "a model needs config.json, tokenizer.json or vocab.txt, and weights in safetensors or pytorch_model.bin"
        }
    };
    Error::input(format!("the model {model} has no {name}"), hint)
}
