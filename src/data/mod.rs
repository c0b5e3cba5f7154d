//! Files to rows, rows to tokens, tokens to batches.

mod batch;
mod check;
mod jinja;
mod layout;
mod load;
mod prompts;
mod source;
mod store;
#[cfg(test)]
mod tests;
pub mod tokenizer;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

pub use self::batch::build::{Batch, JOIN_TOKENS, micro_batches};
pub use self::batch::order::{Cursor, Order, shard_rows};
use self::batch::packs::Packs;
pub use self::check::report::Check;
pub use self::load::loader::{Loader, Sample};
pub use self::prompts::{Prompt, Prompter};
pub use self::source::Location;
pub use self::store::examples::Examples;
pub use self::tokenizer::load::Tokenizer;

/// A row as the model sees it. Except for a classifier's, it has at least one target.
#[derive(Debug, Clone)]
pub struct Example {
    pub location: Location,
    pub tokens: Vec<u32>,
    /// Not shifted: a token's label is predicted from the tokens before it. Empty for a classifier.
    pub labels: Vec<u32>,
    pub extra: Extra,
}

/// What a task needs besides tokens and labels.
#[derive(Debug, Clone, Default)]
pub enum Extra {
    #[default]
    Nothing,
    /// The row itself is a pair's chosen side.
    Rejected(Box<Example>),
    Class {
        /// An index of [`Dataset::classes`]; `None` only for rows to predict.
        label: Option<u32>,
        /// For each token, which text of a pair it belongs to. Empty where all are 0.
        token_types: Vec<u32>,
        page: Option<Box<Page>>,
    },
}

/// What LayoutLMv2 sees besides the words.
#[derive(Debug, Clone)]
pub struct Page {
    pub image: std::path::PathBuf,
    /// For each token: left, top, right and bottom, from 0 to 1000.
    pub boxes: Vec<[u16; 4]>,
}

impl Example {
    pub const UNTRAINED: u32 = u32::MAX;

    /// Each position that is trained, and the token that it is to predict.
    pub fn targets(&self) -> impl DoubleEndedIterator<Item = (usize, u32)> {
        self.labels.iter().copied().skip(1).enumerate().filter(|(_, label)| *label != Self::UNTRAINED)
    }

    /// The row itself and, of a pair, the rejected side.
    pub fn sides(&self) -> impl Iterator<Item = &Self> + Clone {
        let rejected = if let Extra::Rejected(rejected) = &self.extra { Some(&**rejected) } else { None };
        std::iter::once(self).chain(rejected)
    }

    /// Of both sides of a pair, each with its prompt.
    pub fn token_count(&self) -> usize {
        self.sides().map(|side| side.tokens.len()).sum()
    }

    /// Of all that it holds but its location.
    fn hash(&self) -> u64 {
        let mut hash = Xxh3::new();
        self.hash_into(&mut hash);
        hash.digest()
    }

    fn hash_into(&self, hash: &mut Xxh3) {
        let mut put = |part: &[u32]| hash.update(bytemuck::cast_slice(part));
        [&[self.tokens.len() as u32][..], &self.tokens, &self.labels].into_iter().for_each(&mut put);
        match &self.extra {
            Extra::Nothing => {}
            Extra::Rejected(rejected) => rejected.hash_into(hash),
            Extra::Class { label, token_types, page } => {
                put(&[label.unwrap_or(u32::MAX), token_types.len() as u32]);
                put(token_types);
                if let Some(page) = page {
                    hash.update(bytemuck::cast_slice(&page.boxes));
                    // Not its folder: a run may be resumed with the data in another place.
                    hash.update(page.image.file_name().unwrap_or_default().as_encoded_bytes());
                }
            }
        }
    }

    pub fn class(&self) -> Option<u32> {
        if let Extra::Class { label, .. } = self.extra { label } else { None }
    }
}

/// How the rows put their questions, so that `generate` can put its own the same way.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prompting {
    pub chat: bool,
    /// The system message, where all rows have the same.
    pub system: Option<String>,
}

#[derive(Clone)]
pub struct Dataset {
    pub examples: Examples,
    /// Only of a training set, under `train.packing`.
    pub packs: Option<Packs>,
    pub prompting: Prompting,
    /// The names of a classifier's labels.
    pub classes: Vec<String>,
    /// The first row that has a prompt to answer.
    pub sample: Option<Sample>,
    /// A hash of all that the rows hold, in their order.
    pub fingerprint: u64,
    /// What the check of its rows has found.
    warnings: Vec<String>,
}

impl Dataset {
    /// What a batch size counts: its packs, or else its rows.
    pub fn units(&self) -> usize {
        self.packs.as_ref().map_or(self.examples.len(), Packs::count)
    }

    /// Its longest rows, as many as `units` of them can hold.
    pub fn longest_rows(&self, units: usize) -> Vec<usize> {
        let mut rows: Vec<usize> = (0..self.examples.len()).collect();
        rows.sort_unstable_by_key(|row| (std::cmp::Reverse(self.examples.tokens(*row)), *row));
        let Some(packs) = &self.packs else { return rows.into_iter().take(units).collect() };
        let mut room = packs.capacity.saturating_mul(units);
        rows.retain(|row| room.checked_sub(self.examples.tokens(*row)).map(|left| room = left).is_some());
        rows
    }
}
