//! The tokenizer's part of the file: a text and a type for each row of the embedding, merges or scores, and
//! the special ids.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde_json::Map;

use super::container::Metadata;
use super::splitting::{Bpe, Splitting};
use crate::data::Tokenizer;
use crate::data::tokenizer::SPACE;
use crate::error::{Error, Result, quoted};
use crate::model::gguf::TokenKind;

/// llama.cpp ends an answer at the token of each of these keys. The last three are meant for filling in code.
const END_KEYS: [&str; 6] = ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"];

pub struct Vocabulary<'a> {
    tokenizer: &'a Tokenizer,
    bpe: &'a Bpe,
    splitting: Splitting,
    tokens: Vec<(String, TokenKind)>,
}

fn is_byte(text: &str) -> bool {
    let digits = text.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    digits.is_some_and(|digits| digits.len() == 2 && u8::from_str_radix(digits, 16).is_ok())
}

fn strips_as_phi3(tokenizer: &Tokenizer) -> bool {
    let inner = tokenizer.definition();
    TokenKind::PHI3_UNSTRIPPED.iter().chain(&["</s>"]).all(|text| inner.token_to_id(text).is_some())
        && inner.get_added_tokens_decoder().values().any(|token| token.rstrip)
}

/// Refuses added tokens that treat the chat template's white space otherwise than llama.cpp will.
fn check_stripping(tokenizer: &Tokenizer) -> Result<()> {
    let is_phi3 = strips_as_phi3(tokenizer);
    let turns = [("user", "a"), ("assistant", "b"), ("user", "c")];
    let prompt = tokenizer.render_prompt(&turns, &Map::new()).unwrap_or_default();
    let mut in_prompts = BTreeSet::new();
    let mut in_rare_texts = BTreeSet::new();
    for token in tokenizer.definition().get_added_tokens_decoder().into_values() {
        let differs_after =
            token.rstrip != (is_phi3 && !TokenKind::PHI3_UNSTRIPPED.contains(&token.content.as_str()));
        let meets_space = prompt.match_indices(&token.content).any(|(at, text)| {
            (token.lstrip && prompt[..at].ends_with(char::is_whitespace))
                || (differs_after && prompt[at + text.len()..].starts_with(char::is_whitespace))
        });
        if meets_space && tokenizer.has_chat_template {
            in_prompts.insert(token.content);
        } else if token.lstrip || differs_after {
            in_rare_texts.insert(token.content);
        }
    }
    if !in_prompts.is_empty() {
        let cause = format!(
            "llama.cpp would treat the white space next to {} otherwise than training did, in every chat",
            quoted(in_prompts)
        );
        return Err(Error::input(cause, "use `peft merge --format safetensors`"));
    }
    if !in_rare_texts.is_empty() {
        tracing::warn!(
            "if a text has white space next to {}, llama.cpp splits it otherwise than training did",
            quoted(in_rare_texts)
        );
    }
    Ok(())
}

impl<'a> Vocabulary<'a> {
    /// `rows` are those of the embedding, which may have more than there are tokens.
    pub fn new(tokenizer: &'a Tokenizer, bpe: &'a Bpe, splitting: Splitting, rows: usize) -> Result<Self> {
        let (inner, stops) = (tokenizer.definition(), tokenizer.stop_tokens());
        let (added, has_pieces) =
            (inner.get_added_tokens_decoder(), matches!(splitting, Splitting::Pieces(_)));
        let unknown = bpe.unk_token.as_ref().and_then(|text| inner.token_to_id(text));
        let unknown = unknown.or(tokenizer.special("unk_token").filter(|id| !stops.contains(id)));
        let token = |id: u32| {
            let given = added.get(&id).map(|token| token.content.clone()).or_else(|| inner.id_to_token(id));
            let Some(text) = given else { return (format!("[PAD{id}]"), TokenKind::Unused) };
            let kind = match added.get(&id) {
                _ if has_pieces && unknown == Some(id) => TokenKind::Unknown,
                _ if has_pieces && is_byte(&text) => TokenKind::Byte,
                Some(_) if stops.contains(&id) => TokenKind::Control,
                // The recipe added it for the model to write.
                Some(_) if tokenizer.recipes_tokens().contains(&id) => TokenKind::UserDefined,
                Some(token) if token.special => TokenKind::Control,
                // Gemma lists its runs of spaces so, and merges make them.
                Some(_) if has_pieces && text.contains(SPACE) => TokenKind::Normal,
                Some(_) => TokenKind::UserDefined,
                None => TokenKind::Normal,
            };
            (text, kind)
        };
        let tokens: Vec<_> = (0..rows as u32).map(token).collect();
        let mut seen = HashSet::new();
        if let Some((twice, _)) = tokens.iter().find(|(text, _)| !seen.insert(text)) {
            let cause = format!("the tokenizer has two ids for `{twice}`, which llama.cpp refuses");
            return Err(Error::input(cause, "use `peft merge --format safetensors`"));
        }
        let beyond: BTreeSet<_> =
            added.iter().filter(|(id, _)| **id as usize >= rows).map(|(_, token)| &token.content).collect();
        if !beyond.is_empty() {
            tracing::warn!("the model has no rows for {}, so the file leaves them out", quoted(beyond));
        }
        check_stripping(tokenizer)?;
        Ok(Self { tokenizer, bpe, splitting, tokens })
    }

    pub fn describe(&self, metadata: &mut Metadata) {
        match self.splitting {
            Splitting::Bytes(pre) => {
                metadata.set("tokenizer.ggml.model", "gpt2");
                metadata.set("tokenizer.ggml.pre", pre);
                let merges: Vec<_> =
                    self.bpe.merges.iter().map(|(left, right)| format!("{left} {right}")).collect();
                metadata.set("tokenizer.ggml.merges", Vec::from_iter(merges.iter().map(String::as_str)));
            }
            Splitting::Pieces(_) => {
                metadata.set("tokenizer.ggml.model", "llama");
                metadata.set("tokenizer.ggml.pre", "default");
                metadata.set("tokenizer.ggml.scores", self.scores());
                self.warn_of_missing_merges();
            }
        }
        metadata
            .set("tokenizer.ggml.tokens", Vec::from_iter(self.tokens.iter().map(|(text, _)| text.as_str())));
        metadata.set(
            "tokenizer.ggml.token_type",
            Vec::from_iter(self.tokens.iter().map(|(_, kind)| *kind as i32)),
        );
        self.describe_ids(metadata);
    }

    /// llama.cpp joins first the neighbours whose join has the highest score.
    fn scores(&self) -> Vec<f32> {
        let merges = self.bpe.merges.iter().enumerate().rev();
        let ranks: HashMap<_, _> =
            merges.map(|(rank, (left, right))| (format!("{left}{right}"), rank)).collect();
        let rank = |text| ranks.get(text).copied().unwrap_or(self.bpe.merges.len());
        self.tokens.iter().map(|(text, _)| -(rank(text) as f32)).collect()
    }

    /// A tokenizer that came from SentencePiece has a merge for every way to make a token of two.
    fn warn_of_missing_merges(&self) {
        let normal = || {
            self.tokens.iter().filter(|(_, kind)| *kind == TokenKind::Normal).map(|(text, _)| text.as_str())
        };
        let known: HashSet<_> = normal().collect();
        let merges: HashSet<_> = self.bpe.merges.iter().map(|(left, right)| (&**left, &**right)).collect();
        let mut halves =
            normal().flat_map(|text| text.char_indices().skip(1).map(|(at, _)| text.split_at(at)));
        let is_missing =
            |pair: &(&str, &str)| known.contains(pair.0) && known.contains(pair.1) && !merges.contains(pair);
        if let Some((left, right)) = halves.find(is_missing) {
            tracing::warn!(
                "llama.cpp may split some words otherwise: it would join `{left}` and `{right}`, which the tokenizer does not"
            );
        }
    }

    fn describe_ids(&self, metadata: &mut Metadata) {
        let (tokenizer, has_row) = (self.tokenizer, |id: &u32| (*id as usize) < self.tokens.len());
        let mut ends = Vec::from_iter(tokenizer.stop_tokens().into_iter().filter(has_row));
        // The chat template writes the first of them as `eos_token`.
        ends.sort_by_key(|id| Some(*id) != tokenizer.special("eos_token"));
        // Ollama guesses an id for the end of a turn where there is none.
        let padded = ends.iter().chain(ends.first().filter(|_| ends.len() == 1));
        let bos = tokenizer.leading_tokens().first().copied().or(tokenizer.special("bos_token"));
        let others = [
            ("bos", bos.or(ends.first().copied())),
            ("unknown", tokenizer.special("unk_token")),
            ("padding", tokenizer.special("pad_token")),
        ];
        let others = others.into_iter().filter_map(|(key, id)| Some((key, id.filter(has_row)?)));
        for (key, id) in END_KEYS.into_iter().zip(padded.copied()).chain(others) {
            metadata.set(format!("tokenizer.ggml.{key}_token_id"), id);
        }
        metadata.set("tokenizer.ggml.eos_token_ids", Vec::from_iter(ends.iter().map(|id| *id as i32)));
        if let Some(rest) = ends.get(END_KEYS.len()..).filter(|rest| !rest.is_empty()) {
            let texts = quoted(rest.iter().map(|id| &self.tokens[*id as usize].0));
            tracing::warn!("the file has room for six stop tokens, so llama.cpp may not stop at {texts}");
        }
    }

    /// `general.name`, by which llama.cpp decides whether added tokens swallow the white space after them.
    pub fn model_name(&self, stem: &str) -> Option<String> {
        let says_phi3 = ["phi3", "phi-3"].iter().any(|name| stem.to_lowercase().contains(name));
        match (strips_as_phi3(self.tokenizer), says_phi3) {
            (true, false) => Some(format!("{stem} (Phi-3)")),
            (false, true) => None,
            _ => Some(stem.to_owned()),
        }
    }
}
