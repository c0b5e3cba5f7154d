//! Chooses the files that `peft push` sends, and cleans them. The local files are only read.

mod card;
mod clean;
pub mod fetch;
mod folder;
mod names;

use std::path::{Path, PathBuf};

pub use self::card::is_unedited;
pub use self::clean::PublicBase;
use self::folder::{
    adapter_config, first_present, modelfile_of, own_file, settings_and_tokenizer, shards, small_file,
    weights,
};
use super::names::{BASE_FILE, MODEL_CARD_FILE, PROMPTING_FILE};
use super::origin::Origin;
use crate::adapter;
use crate::error::{Error, Result};
use crate::files::gguf::{GgufFile, part_names};
use crate::files::{self, json_text, read_text};
use crate::hub::{self, Upload};
use crate::model::MODULES_FILE;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Adapter,
    Model,
    Gguf,
}

/// What is published of an adapter or a whole model.
pub struct Publication {
    pub kind: Kind,
    pub files: Vec<Upload>,
    pub card: Upload,
    /// An adapter's base model, if its config names one.
    pub base: Option<PublicBase>,
}

impl Publication {
    /// `id` is the repository's, which the card names.
    pub fn of(from: &Path, id: &str) -> Result<Self> {
        from.metadata().map_err(|cause| Error::unreadable(from, cause))?;
        if from.is_file() {
            return Self::of_gguf(from, id);
        }
        if from.join(adapter::CONFIG_FILE).is_file() {
            return Self::of_adapter(from, id);
        }
        if from.join(hub::CONFIG).is_file() {
            return Self::of_model(from, id);
        }
        if let Some(name) = files::names_in(from)?.iter().find(|name| name.ends_with(".gguf")) {
            let cause = format!("{} is a folder of GGUF files", from.display());
            return Err(Error::input(cause, format!("give one, such as {}", from.join(name).display())));
        }
        // This fails, and names the newest checkpoint of a run that is not finished.
        adapter::Settings::read(from)?;
        Self::of_adapter(from, id)
    }

    fn of_adapter(folder: &Path, id: &str) -> Result<Self> {
        let mut files = settings_and_tokenizer(folder, names::goes_with_adapter)?;
        files.push(weights(folder, first_present(folder, &names::ADAPTER_WEIGHTS)?)?);

        let (config, base) = adapter_config(folder)?;
        files.push(Upload::of_bytes(adapter::CONFIG_FILE, config));

        let mut own_card = None;
        if folder.join(BASE_FILE).is_file() && folder.join(MODEL_CARD_FILE).is_file() {
            own_card = card::of_run(&read_text(&own_file(folder, MODEL_CARD_FILE)?)?, id);
        }
        let card = own_card.unwrap_or_else(|| card::of_adapter(base.as_ref(), id));
        Ok(Self { base, ..Self::new(Kind::Adapter, files, &card) })
    }

    fn of_model(folder: &Path, id: &str) -> Result<Self> {
        let mut files = settings_and_tokenizer(folder, names::goes_with_model)?;
        let first = first_present(folder, &names::MODEL_WEIGHTS)?;
        if first.ends_with(".json") {
            files.push(small_file(folder, first)?);
            for shard in shards(&folder.join(first))? {
                files.push(weights(folder, &shard)?);
            }
        } else {
            files.push(weights(folder, first)?);
        }
        Ok(Self::new(Kind::Model, files, &card::of_model(folder.join(MODULES_FILE).is_file(), id)))
    }

    fn of_gguf(path: &Path, id: &str) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let Some(stem) = name.strip_suffix(".gguf") else {
            let cause = format!("{} is neither a folder nor a .gguf file", path.display());
            return Err(Error::input(cause, "give the folder of a run, an adapter or a merged model"));
        };
        let parts = part_names(&name);
        let paths: Vec<PathBuf> = parts.iter().map(|part| path.with_file_name(part)).collect();
        // Only the first part has the model's keys.
        let mut files = vec![clean::gguf(&parts[0], &paths[0], &GgufFile::open(&paths)?.keys)?];
        for (part, path) in parts.iter().zip(&paths).skip(1) {
            files.push(Upload::of_file(part, path)?);
        }
        if let Some(text) = modelfile_of(path, &name)? {
            // A repository often has several GGUF files, and each needs its own.
            files.push(Upload::of_bytes(&format!("{stem}.Modelfile"), text));
        }
        Ok(Self::new(Kind::Gguf, files, &card::of_gguf(&name, id)))
    }

    fn new(kind: Kind, mut files: Vec<Upload>, card: &str) -> Self {
        files.sort_by(|one, other| one.name.cmp(&other.name));
        Self { kind, files, card: Upload::of_bytes(MODEL_CARD_FILE, card::sealed(card)), base: None }
    }

    /// Adds a `base.json` to an adapter whose folder has none.
    pub fn add_origin(&mut self, origin: &Origin) -> Result<()> {
        let mut origin = serde_json::to_value(origin).map_err(Error::failure)?;
        clean::remove_paths(&mut origin["config"]);
        self.files.push(Upload::of_bytes(BASE_FILE, json_text(&origin)?));
        Ok(())
    }

    /// Those of a repository's files that an earlier model has left, and that would be loaded with this one.
    pub fn stale_among(&self, remote: &[String]) -> Vec<String> {
        if self.kind == Kind::Gguf {
            return Vec::new();
        }
        let is_sent = |name: &str| self.files.iter().any(|file| file.name == name);
        // Users of PEFT push the tokenizer apart from the adapter. One that `peft` wrote has its prompting beside it.
        let sends_tokenizer = self.files.iter().any(|file| names::is_of_tokenizer(&file.name));
        let keeps_tokenizer = !sends_tokenizer && !remote.iter().any(|name| name == PROMPTING_FILE);
        let is_stale = |name: &&String| {
            let is_kept = is_sent(name) || (keeps_tokenizer && names::is_of_tokenizer(name));
            names::is_loaded_with_model(name) && !is_kept
        };
        remote.iter().filter(is_stale).cloned().collect()
    }
}
