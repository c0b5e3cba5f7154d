//! `base.json`: what an adapter was trained on, so that whatever loads it can check that it has the same.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::checkpoint::{self, State, hex};
use super::names::{BASE_FILE, STATE_FILE};
use crate::config::{self, Layers, Quant, Recipe};
use crate::data::Tokenizer;
use crate::data::tokenizer::TOKENIZER_FILE;
use crate::error::{Error, Result};
use crate::files::{self, read_json};
use crate::hub::ModelFiles;
use crate::model::{Base, BaseIdentity, Expected, OTHER_BASE_KEY};

const FORMAT_VERSION: u64 = 1;

/// It holds no path and no row, so it can be published with the adapter.
#[derive(Serialize, Deserialize)]
pub struct Origin {
    format_version: u64,
    pub quant: Quant,
    double_quant: bool,
    /// The base's file on the Hub, which PEFT's config has no key for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    gguf_file: Option<String>,
    /// The hash covers this many tokens, so that a later run may add more.
    tokens: usize,
    tokenizer: String,
    #[serde(flatten)]
    base: BaseIdentity,
}

/// The base's Hub id, or else the name of its folder or file. The rest of the path is private.
pub fn public_name(base: &Base) -> String {
    let name = base.files.name();
    if base.files.commit().is_some() {
        return name;
    }
    Path::new(&name).file_name().map_or("base".into(), |last| last.to_string_lossy().into_owned())
}

impl Origin {
    pub fn of(recipe: &Recipe, base: &Base, tokenizer: &Tokenizer) -> Result<Self> {
        let tokens = tokenizer.token_count();
        Ok(Self {
            format_version: FORMAT_VERSION,
            quant: recipe.model.quant,
            double_quant: recipe.model.double_quant,
            gguf_file: recipe.model.gguf_file.clone(),
            tokens,
            tokenizer: hex(tokenizer.fingerprint(tokens)?),
            base: base.identity()?,
        })
    }

    /// Adapters of other trainers, and of release 0.1.0, have none.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(BASE_FILE);
        if !path.exists() {
            return Ok(None);
        }
        let stored: Value = read_json(&path)?;
        files::check_format(&path, &stored, FORMAT_VERSION)?;
        serde_json::from_value(stored).map(Some).map_err(|cause| files::damaged(&path, cause))
    }

    /// This reads the weights of `base` that have not been read yet.
    pub fn has_base(&self, base: &Base) -> Result<bool> {
        Ok(base.difference_from(&self.base)?.is_none())
    }

    /// The same base and tokenizer, held as `settings` say.
    pub(super) fn held_as(self, settings: &config::Model) -> Self {
        Self { quant: settings.quant, double_quant: settings.double_quant, ..self }
    }

    /// Adds the quantization of training, for an adapter that has come without its recipe.
    pub fn imply_settings(&self, layers: &mut Layers, folder: &Path) {
        let place = folder.join(BASE_FILE).display().to_string();
        layers.push_text("model.quant".to_owned(), place.clone(), &json!(self.quant).to_string());
        if let Some(name) = self.gguf_file.as_ref().filter(|_| layers.has("model.name_or_path")) {
            layers.push_text("model.gguf_file".to_owned(), place.clone(), &json!(name).to_string());
        }
        layers.push_text("model.double_quant".to_owned(), place, &self.double_quant.to_string());
    }
}

/// Checks the tokenizer against that of the adapter in `folder`, and has the base's weights checked once they are
/// read.
pub fn require_same(folder: &Path, recipe: &Recipe, base: &mut Base, tokenizer: &Tokenizer) -> Result<()> {
    if recipe.model.allow_other_base {
        return Ok(());
    }
    let witness = witness_of(folder);
    let is_same = match Origin::read(&witness)? {
        Some(origin) => tokenizer.has_fingerprint(origin.tokens, |found| hex(found) == origin.tokenizer)?,
        None if witness != folder && witness.join(TOKENIZER_FILE).is_file() => {
            let files = ModelFiles::locate(&witness.to_string_lossy(), "main")?;
            let trained_with = Tokenizer::load_for(&base.files, &files, &recipe.data)?;
            let tokens = trained_with.token_count();
            let wanted = trained_with.fingerprint(tokens)?;
            tokenizer.has_fingerprint(tokens, |found| found == wanted)?
        }
        None => true,
    };
    if !is_same {
        let cause = format!("the adapter in {} was trained with another tokenizer", folder.display());
        let hint = format!(
            "put the tokenizer's files that the run wrote back into that folder, or set `{OTHER_BASE_KEY} = true`"
        );
        return Err(Error::input(cause, hint));
    }
    expect_base(folder, base)
}

/// Has `base` checked against that of the run or the adapter in `folder`, if that has recorded one.
pub fn expect_base(folder: &Path, base: &mut Base) -> Result<()> {
    let witness = witness_of(folder);
    let expected = match (Origin::read(&witness)?, read_json::<State>(&witness.join(STATE_FILE))) {
        (Some(origin), _) => Expected::Identity(origin.base),
        (None, Ok(state)) => Expected::Fingerprints([state.base_fingerprint, state.table_fingerprint]),
        (None, Err(_)) => return Ok(()),
    };
    base.expect(folder, expected);
    Ok(())
}

/// What two adapters' own records say of their bases.
pub enum Bases {
    Same,
    /// With the difference.
    Different(String),
    Unrecorded,
}

/// This reads neither base.
pub fn compare_bases(first: &Path, second: &Path) -> Result<Bases> {
    if let (Some(first), Some(second)) = (Origin::read(first)?, Origin::read(second)?) {
        return Ok(first.base.difference_from(&second.base).map_or(Bases::Same, Bases::Different));
    }
    // Release 0.1.0 recorded its base only in checkpoints.
    let fingerprints =
        |folder| checkpoint::state_of(folder).map(|state| [state.base_fingerprint, state.table_fingerprint]);
    Ok(match (fingerprints(first), fingerprints(second)) {
        (Some(first), Some(second)) if first == second => Bases::Same,
        (Some(_), Some(_)) => Bases::Different("their weights or their configs differ".to_owned()),
        _ => Bases::Unrecorded,
    })
}

/// The folder that says what `folder` was trained on. Only the checkpoints of an unfinished run do, or those of
/// release 0.1.0.
fn witness_of(folder: &Path) -> PathBuf {
    match checkpoint::list(folder).pop() {
        Some((_, newest)) if !folder.join(BASE_FILE).exists() => newest,
        _ => folder.to_owned(),
    }
}
