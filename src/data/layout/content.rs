//! What a row says, whatever its columns were.

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::chat::Chat;
use super::fields::{present, unwrapped, wrong_value};
use crate::config::TrainOn;
use crate::data::example::{Example, PromptHashes};
use crate::data::source::Columns;
use crate::error::{Error, Result};

pub enum Content {
    /// Plain text is a completion with an empty prompt.
    Plain {
        prompt: String,
        completion: String,
    },
    Chat(Chat),
    Tokens {
        tokens: Vec<u32>,
        labels: Vec<u32>,
    },
}

impl Content {
    /// What the row itself says. Plain text has no prompt, and a turn that calls tools needs no text.
    pub fn texts(&self) -> Vec<&str> {
        match self {
            Self::Plain { prompt, completion } if prompt.is_empty() => vec![completion],
            Self::Plain { prompt, completion } => vec![prompt, completion],
            Self::Chat(chat) => {
                let says = |message: &&Value| message["content"] != "" || message["tool_calls"].is_null();
                chat.messages.iter().filter(says).filter_map(|message| message["content"].as_str()).collect()
            }
            Self::Tokens { .. } => Vec::new(),
        }
    }

    /// Whether all of it is trained as one text, which can be split anywhere.
    pub fn is_plain_text(&self) -> bool {
        match self {
            Self::Plain { prompt, .. } => prompt.is_empty(),
            Self::Chat(_) => false,
            Self::Tokens { labels, .. } => !labels.iter().skip(1).any(|label| *label == Example::UNTRAINED),
        }
    }

    /// A row that has no prompt counts as its own. Texts are hashed, because one prompt's last token can differ
    /// with the answer.
    pub fn prompt_hashes(&self, train_on: TrainOn) -> PromptHashes {
        let hash = match self {
            Self::Chat(chat) => return chat.prompt_hashes(train_on),
            Self::Plain { prompt, completion } if prompt.trim().is_empty() => {
                xxh3_64(completion.trim().as_bytes())
            }
            Self::Plain { prompt, .. } => xxh3_64(prompt.trim().as_bytes()),
            Self::Tokens { tokens, labels } => {
                let untrained = labels.iter().take_while(|label| **label == Example::UNTRAINED).count();
                // No row can train its first token, so that alone is no prompt.
                let prompt = if untrained > 1 { &tokens[..untrained] } else { tokens };
                xxh3_64(bytemuck::cast_slice(prompt))
            }
        };
        PromptHashes::both(hash)
    }
}

/// The columns of a tokenized row, each of which has an entry for every token.
pub struct TokenColumns<'a> {
    columns: &'a Columns,
    pub tokens: Vec<u32>,
}

impl<'a> TokenColumns<'a> {
    pub fn new(columns: &'a Columns) -> Result<Self> {
        Ok(Self { columns, tokens: numbers(columns, "input_ids", "a list of token ids")? })
    }

    pub fn parallel(&self, name: &str, wanted: &str) -> Result<Option<Vec<u32>>> {
        if present(self.columns, name).is_none() {
            return Ok(None);
        }
        let list = numbers(self.columns, name, wanted)?;
        if list.len() != self.tokens.len() {
            let cause = format!("`{name}` has {} entries, and `input_ids` {}", list.len(), self.tokens.len());
            return Err(Error::input(cause, "give one entry for each token, not shifted"));
        }
        Ok(Some(list))
    }

    /// Padding is left out: no other token attends to it.
    pub fn unpadded<T: Copy>(&self, entries: &[T]) -> Result<Vec<T>> {
        let Some(real) = self.parallel("attention_mask", "a list of 0 and 1")? else {
            return Ok(entries.to_vec());
        };
        Ok(entries.iter().zip(real).filter(|(_, real)| *real != 0).map(|(entry, _)| *entry).collect())
    }
}

fn numbers(columns: &Columns, name: &str, wanted: &str) -> Result<Vec<u32>> {
    let number = |item: &Value| match item.as_i64()? {
        -100 if name == "labels" => Some(Example::UNTRAINED),
        other => u32::try_from(other).ok().filter(|id| *id != Example::UNTRAINED),
    };
    let given = columns.get(name).map(unwrapped);
    let list = given.as_deref().and_then(Value::as_array).and_then(|list| list.iter().map(number).collect());
    list.ok_or_else(|| wrong_value(name, columns.get(name), wanted))
}

pub fn tokenized(columns: &Columns) -> Result<Content> {
    let given = TokenColumns::new(columns)?;
    let mut labels =
        given.parallel("labels", "a list of token ids and -100")?.unwrap_or_else(|| given.tokens.clone());
    for name in ["completion_mask", "assistant_masks"] {
        let mask = given.parallel(name, "a list of 0 and 1")?.unwrap_or_default();
        for (label, is_trained) in labels.iter_mut().zip(mask) {
            if is_trained == 0 {
                *label = Example::UNTRAINED;
            }
        }
    }
    Ok(Content::Tokens { tokens: given.unpadded(&given.tokens)?, labels: given.unpadded(&labels)? })
}
