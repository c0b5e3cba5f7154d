//! Finds which of llama.cpp's tokenizers does what a `tokenizer.json` describes.

use serde::Deserialize;
use serde_json::Value;

use crate::data::Tokenizer;
use crate::data::tokenizer::SPACE;
use crate::error::{Error, Result};
use crate::model::gguf::patterns::PATTERNS;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Splitting {
    /// Byte-level BPE, with `tokenizer.ggml.pre`.
    Bytes(&'static str),
    /// SentencePiece's BPE.
    Pieces(Prefix),
}

/// Where a space is put before text.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Prefix {
    Never,
    AtStart,
    /// At the start, and after each special token.
    Always,
}

/// The parts of `tokenizer.json` that decide how text is split.
#[derive(Deserialize)]
pub struct Definition {
    normalizer: Value,
    pre_tokenizer: Value,
    pub model: Bpe,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Bpe {
    #[serde(rename = "type")]
    kind: String,
    pub unk_token: Option<String>,
    pub merges: Vec<(String, String)>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    byte_fallback: bool,
    ignore_merges: bool,
}

/// The steps of a stage, which may be absent, one, or a sequence under `key`.
fn steps<'a>(stage: &'a Value, key: &str) -> Vec<&'a Value> {
    match stage[key].as_array() {
        Some(inner) => inner.iter().flat_map(|step| steps(step, key)).collect(),
        None => Some(stage).filter(|stage| !stage.is_null()).into_iter().collect(),
    }
}

impl Definition {
    pub fn of(tokenizer: &Tokenizer) -> Result<Self> {
        if tokenizer.definition().get_encode_special_tokens() {
            let cause =
                "the tokenizer has `split_special_tokens`, and llama.cpp keeps such tokens whole in a prompt";
            return Err(Error::input(cause, "use `peft merge --format safetensors`"));
        }
        let failed = |cause| Error::failure(format!("cannot describe the tokenizer: {cause}"));
        serde_json::from_slice(&serde_json::to_vec(tokenizer.definition()).map_err(failed)?).map_err(failed)
    }

    pub fn splitting(&self) -> Result<Splitting> {
        let Bpe { kind, continuing_subword_prefix, end_of_word_suffix, .. } = &self.model;
        let marks_words = [continuing_subword_prefix, end_of_word_suffix]
            .into_iter()
            .flatten()
            .any(|mark| !mark.is_empty());
        let (normalizers, splitters) =
            (steps(&self.normalizer, "normalizers"), steps(&self.pre_tokenizer, "pretokenizers"));
        let found = (self.as_bytes(&normalizers, &splitters).map(Splitting::Bytes))
            .or_else(|| self.as_pieces(&normalizers, &splitters).map(Splitting::Pieces));
        found.filter(|_| kind == "BPE" && !marks_words).ok_or_else(|| {
            let cause = format!(
                "llama.cpp has no tokenizer that is known to split text as this one does: {kind}, with the normalizer {} and the pre-tokenizer {}",
                self.normalizer, self.pre_tokenizer
            );
            Error::input(cause, "use `peft merge --format safetensors`")
        })
    }

    fn as_bytes(&self, normalizers: &[&Value], splitters: &[&Value]) -> Option<&'static str> {
        let (last, before) = splitters.split_last()?;
        // llama.cpp skips NFC, which nearly all text is in already.
        let keeps_text = normalizers.iter().all(|step| step["type"] == "NFC");
        if !keeps_text || last["type"] != "ByteLevel" || last["add_prefix_space"] == true {
            return None;
        }
        let skips_merges = self.model.ignore_merges;
        match (before, last["use_regex"] == true) {
            ([], true) if !skips_merges => Some("gpt-2"),
            ([digits], true) if digits["individual_digits"] == true && !skips_merges => Some("smollm"),
            ([split], false) if keeps_matches(split) => PATTERNS
                .into_iter()
                .find(|known| split["pattern"]["Regex"] == known.regex && known.skips_merges == skips_merges)
                .map(|known| known.names[0]),
            _ => None,
        }
    }

    fn as_pieces(&self, normalizers: &[&Value], splitters: &[&Value]) -> Option<Prefix> {
        let is_of_spaces = |step: &Value| step["pattern"]["String"] == " ";
        let replaces = |step: &Value| is_of_spaces(step) && step["content"] == SPACE;
        let prefix = match (normalizers, splitters) {
            ([prepend, replace], []) if prepend["prepend"] == SPACE && replaces(replace) => Prefix::Always,
            ([replace], []) if replaces(replace) => Prefix::Never,
            // Gemma's splits at spaces, of which none is left.
            ([replace], [split]) if replaces(replace) && is_of_spaces(split) && split["invert"] == false => {
                Prefix::Never
            }
            ([], [meta]) if meta["replacement"] == SPACE && meta["split"] == false => {
                match meta["prepend_scheme"].as_str()? {
                    "first" => Prefix::AtStart,
                    "always" => Prefix::Always,
                    _ => Prefix::Never,
                }
            }
            _ => return None,
        };
        (self.model.byte_fallback && !self.model.ignore_merges).then_some(prefix)
    }
}

/// Whether a `Split` makes a word of each match. Our patterns leave nothing between their matches.
fn keeps_matches(split: &Value) -> bool {
    split["behavior"] == "Isolated" || (split["behavior"] == "Removed" && split["invert"] == true)
}
