//! Builds the tokenizer that transformers' `AutoTokenizer` builds from the same files.

use tokenizers::Tokenizer;

use super::class::{self, Class, GENERIC_NAME};
use super::declared::SpecialTokens;
use super::rebuild::rebuild;
use super::sources::Sources;
use super::wordpiece;
use crate::error::Result;
use crate::files::damaged;

pub struct Built {
    pub tokenizer: Tokenizer,
    pub specials: SpecialTokens,
    /// The class that makes this tokenizer of its saved files, with or without a `config.json` beside them.
    pub class_name: String,
    /// Whether the model's `tokenizer.json` describes another tokenizer.
    pub is_changed: bool,
}

/// `tokenizer.json` as it is, or else the vocabulary of `vocab.txt`.
pub fn stored(sources: &Sources) -> Result<Tokenizer> {
    let Some(definition) = sources.definition() else { return wordpiece::read(sources) };
    let broken = |cause| damaged(&sources.path, cause);
    let mut tokenizer = Tokenizer::from_bytes(definition).map_err(broken)?;
    // Some files switch these on, which would cut and pad rows unseen.
    tokenizer.with_padding(None).with_truncation(None).map_err(broken)?;
    Ok(tokenizer)
}

pub fn build(sources: &Sources) -> Result<Built> {
    let mut tokenizer = stored(sources)?;
    let mut class_name = class::picked_name(sources);
    let class = match Class::named(class_name) {
        Some(class) if class.suits(&tokenizer) => class,
        // An encoder's class also says what inputs the model gets, so its name stays.
        None if sources.is_encoder => Class::Generic,
        _ => {
            class_name = GENERIC_NAME;
            Class::Generic
        }
    };
    let specials = SpecialTokens::read(class, &sources.config, &sources.special_map);
    let is_changed =
        rebuild(&mut tokenizer, class, &specials, sources).map_err(|cause| damaged(&sources.path, cause))?;
    Ok(Built { tokenizer, specials, class_name: class_name.to_owned(), is_changed })
}

/// `tokenizer.json` as it is, even where its class would change it. That of one of our adapters is what it was trained with.
pub fn build_as_trained(sources: &Sources) -> Result<Built> {
    let built = build(sources)?;
    if !built.is_changed {
        return Ok(built);
    }
    let Built { tokenizer, specials, class_name, .. } = built;
    drop(tokenizer);
    let class_name = if sources.is_encoder { class_name } else { GENERIC_NAME.to_owned() };
    Ok(Built { tokenizer: stored(sources)?, specials, class_name, is_changed: false })
}
