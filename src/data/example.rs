//! A row as the model sees it.

use xxhash_rust::xxh3::Xxh3;

use super::source::Location;

/// An example has at least one target, unless it is a classifier's.
#[derive(Debug, Clone)]
pub struct Example {
    pub location: Location,
    pub tokens: Vec<u32>,
    /// Labels are not shifted: a token's label is predicted from the tokens before it. A classifier has none.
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
        /// An index into the data set's classes. Only rows to predict have none.
        label: Option<u32>,
        /// Which text of a pair each token belongs to. This is empty if all are 0.
        token_types: Vec<u32>,
        page: Option<Box<Page>>,
    },
}

/// What LayoutLMv2 sees besides the words.
#[derive(Debug, Clone)]
pub struct Page {
    pub image: std::path::PathBuf,
    /// Each token's left, top, right and bottom, from 0 to 1000.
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

    /// For a pair, this counts both sides, each with its prompt.
    pub fn token_count(&self) -> usize {
        self.sides().map(|side| side.tokens.len()).sum()
    }

    /// Hashes all that it holds but its location.
    pub(super) fn hash(&self) -> u64 {
        let mut hash = Xxh3::new();
        self.hash_into(&mut hash);
        hash.digest()
    }

    fn hash_into(&self, hash: &mut Xxh3) {
        let mut put = |part: &[u32]| hash.update(bytemuck::cast_slice(part));
        put(&[self.tokens.len() as u32]);
        put(&self.tokens);
        put(&self.labels);
        match &self.extra {
            Extra::Nothing => {}
            Extra::Rejected(rejected) => rejected.hash_into(hash),
            Extra::Class { label, token_types, page } => {
                put(&[label.unwrap_or(u32::MAX), token_types.len() as u32]);
                put(token_types);
                if let Some(page) = page {
                    hash.update(bytemuck::cast_slice(&page.boxes));
                    // The folder is left out, because a run may be resumed with the data in another place.
                    hash.update(page.image.file_name().unwrap_or_default().as_encoded_bytes());
                }
            }
        }
    }

    pub fn class(&self) -> Option<u32> {
        if let Extra::Class { label, .. } = self.extra { label } else { None }
    }
}

/// Hashes of what a row asks, by which rows are held out together. The two differ only in a chat of several rounds.
#[derive(Debug, Clone, Copy, Default)]
pub struct PromptHashes {
    /// This covers all before the first answer that is trained.
    pub first: u64,
    /// This covers all before the last.
    pub last: u64,
}

impl PromptHashes {
    pub fn both(hash: u64) -> Self {
        Self { first: hash, last: hash }
    }
}
