//! Files to rows, rows to tokens, tokens to batches.

mod batch;
mod chat;
mod columns;
mod encode;
mod jinja;
mod layout;
mod limits;
mod load;
mod order;
mod source;
#[cfg(test)]
mod tests;
pub mod tokenizer;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

pub use self::batch::{Batch, micro_batches, token_count};
pub use self::load::{Loader, Sample};
pub use self::order::{Cursor, Order, deal};
pub use self::source::Location;
pub use self::tokenizer::Tokenizer;

/// A row as the model sees it. It has at least one target.
#[derive(Debug, Clone)]
pub struct Example {
    pub location: Location,
    pub tokens: Vec<u32>,
    /// Not shifted: a token's label is predicted from the tokens before it.
    pub labels: Vec<u32>,
}

impl Example {
    pub const UNTRAINED: u32 = u32::MAX;

    /// Each position that is trained, and the token that it is to predict.
    pub fn targets(&self) -> impl DoubleEndedIterator<Item = (usize, u32)> {
        self.labels.iter().copied().skip(1).enumerate().filter(|(_, label)| *label != Self::UNTRAINED)
    }
}

/// How the rows put their questions, so that `generate` can put its own the same way.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prompting {
    pub chat: bool,
    /// The system message, where all rows have the same.
    pub system: Option<String>,
}

#[derive(Debug, Default)]
pub struct Dataset {
    pub examples: Vec<Example>,
    pub prompting: Prompting,
    /// The first row that has a prompt to answer.
    pub sample: Option<Sample>,
}

impl Dataset {
    /// A hash of the tokens and labels, in their order.
    pub fn fingerprint(&self) -> u64 {
        let mut hash = Xxh3::new();
        for example in &self.examples {
            for part in [&[example.tokens.len() as u32][..], &example.tokens, &example.labels] {
                hash.update(bytemuck::cast_slice(part));
            }
        }
        hash.digest()
    }
}
