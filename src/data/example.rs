//! A row as the model sees it.

use xxhash_rust::xxh3::Xxh3;

use super::source::Location;

/// An example has at least one target, unless it is a prompt to answer, or is for a head or for embeddings.
#[derive(Debug, Clone)]
pub struct Example {
    pub location: Location,
    pub tokens: Vec<u32>,
    /// Labels are not shifted: a token's label is predicted from the tokens before it. A classifier has none.
    pub labels: Vec<u32>,
    /// A chat's other sequences, where its template rewrites history. The example itself is the last.
    pub branches: Vec<Branch>,
    pub extra: Extra,
}

/// A sequence that starts with some of its example's tokens, which are computed once and not trained again.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Branch {
    /// How many tokens it starts with.
    pub shared: usize,
    pub tokens: Vec<u32>,
    pub labels: Vec<u32>,
}

impl Branch {
    /// The length of its whole sequence.
    pub fn end(&self) -> usize {
        self.shared + self.tokens.len()
    }

    /// The tokens and the labels of its whole sequence, given its example's tokens.
    pub fn after(&self, trunk: &[u32]) -> (Vec<u32>, Vec<u32>) {
        let untrained = vec![Example::UNTRAINED; self.shared];
        ([&trunk[..self.shared], &self.tokens].concat(), [&untrained[..], &self.labels].concat())
    }

    /// Each position of its whole sequence that is trained, and the token that it is to predict.
    pub fn targets(&self) -> impl Iterator<Item = (usize, u32)> {
        let labels = (self.shared..).zip(self.labels.iter().copied());
        labels
            .filter(|(at, label)| *at > 0 && *label != Example::UNTRAINED)
            .map(|(at, label)| (at - 1, label))
    }
}

/// The length of the prefix that two runs of tokens share.
pub fn common_tokens(a: &[u32], b: &[u32]) -> usize {
    const CHUNK: usize = 64;
    let equal = CHUNK * a.chunks_exact(CHUNK).zip(b.chunks_exact(CHUNK)).take_while(|(a, b)| a == b).count();
    equal + a[equal..].iter().zip(&b[equal..]).take_while(|(a, b)| a == b).count()
}

/// What a task needs besides tokens and labels.
#[derive(Debug, Clone, Default)]
pub enum Extra {
    #[default]
    Nothing,
    /// The row itself is a pair's chosen side.
    Rejected(Box<Example>),
    /// A rejected side may have this: by how much the chosen one is to score higher.
    Margin(f32),
    /// Whether the row's answer is a good one.
    Verdict(bool),
    /// The row itself is an anchor. The first of these texts matches it, and the others do not.
    Matches(Vec<Vec<u32>>),
    Class {
        target: Target,
        /// Which text of a pair each token belongs to. This is empty if all are 0.
        token_types: Vec<u32>,
        page: Option<Box<Page>>,
    },
}

/// What a head is to give. A class or a tag is an index into the data set's classes.
#[derive(Debug, Clone)]
pub enum Target {
    /// Only rows to predict have none.
    Unknown,
    Class(u32),
    Number(f32),
    Tags(Vec<u32>),
    /// The words that this window of its row labels.
    Words(Vec<Word>),
}

#[derive(Debug, Clone, Copy)]
pub struct Word {
    /// That of its first token.
    pub position: u32,
    pub tag: u32,
}

impl Target {
    pub(super) fn renumber(&mut self, new_index: impl Fn(u32) -> u32) {
        match self {
            Self::Unknown | Self::Number(_) => {}
            Self::Class(class) => *class = new_index(*class),
            Self::Tags(tags) => tags.iter_mut().for_each(|tag| *tag = new_index(*tag)),
            Self::Words(words) => words.iter_mut().for_each(|word| word.tag = new_index(word.tag)),
        }
    }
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

    /// Each of its own positions that is trained, and the token that it is to predict.
    pub fn targets(&self) -> impl DoubleEndedIterator<Item = (usize, u32)> {
        self.labels.iter().copied().skip(1).enumerate().filter(|(_, label)| *label != Self::UNTRAINED)
    }

    /// Tokens of which none is trained.
    pub fn unlabelled(location: &Location, tokens: Vec<u32>, extra: Extra) -> Self {
        Self { location: location.clone(), tokens, labels: Vec::new(), branches: Vec::new(), extra }
    }

    /// The tokens before its last answer, or all of them if it has none.
    pub fn prompt(&self) -> &[u32] {
        let Some(last) = self.labels.iter().rposition(|label| *label != Self::UNTRAINED) else {
            return &self.tokens;
        };
        let before = self.labels[..last].iter().rposition(|label| *label == Self::UNTRAINED);
        &self.tokens[..before.map_or(0, |at| at + 1)]
    }

    /// Its prompt with another `answer`, which alone is trained.
    pub fn with_answer(&self, answer: &[u32]) -> Self {
        let prompt = self.prompt();
        let labels = [&vec![Self::UNTRAINED; prompt.len()][..], answer].concat();
        Self { labels, ..Self::unlabelled(&self.location, [prompt, answer].concat(), Extra::Nothing) }
    }

    /// The texts that an anchor is compared with.
    pub fn candidates(&self) -> &[Vec<u32>] {
        if let Extra::Matches(texts) = &self.extra { texts } else { &[] }
    }

    /// The row itself and, of a pair, the rejected side.
    pub fn sides(&self) -> impl Iterator<Item = &Self> + Clone {
        let rejected = if let Extra::Rejected(rejected) = &self.extra { Some(&**rejected) } else { None };
        std::iter::once(self).chain(rejected)
    }

    /// The targets of all its sequences, but not those of a pair's rejected side.
    pub fn target_count(&self) -> usize {
        self.targets().count() + self.branches.iter().flat_map(Branch::targets).count()
    }

    /// Its sequences, each as an example of its own. The rejected side of a pair is not among them.
    pub fn sequences(&self) -> impl Iterator<Item = Self> {
        let branches = self.branches.iter().map(|branch| branch.after(&self.tokens));
        branches.chain([(self.tokens.clone(), self.labels.clone())]).map(|(tokens, labels)| Self {
            location: self.location.clone(),
            tokens,
            labels,
            branches: Vec::new(),
            extra: Extra::Nothing,
        })
    }

    /// For a pair, this counts both sides, each with its prompt. A chat's sequences count their common start once.
    pub fn token_count(&self) -> usize {
        let in_branches = self.sides().flat_map(|side| &side.branches).map(|branch| branch.tokens.len());
        self.sides()
            .map(|side| side.tokens.len())
            .chain(in_branches)
            .chain(self.candidates().iter().map(Vec::len))
            .sum()
    }

    /// The tokens of its longest sequence, on either side.
    pub fn longest(&self) -> usize {
        let in_branches = self.sides().flat_map(|side| &side.branches).map(Branch::end);
        self.sides()
            .map(|side| side.tokens.len())
            .chain(in_branches)
            .chain(self.candidates().iter().map(Vec::len))
            .max()
            .unwrap_or(0)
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
        for branch in &self.branches {
            put(&[branch.shared as u32, branch.tokens.len() as u32]);
            put(&branch.tokens);
            put(&branch.labels);
        }
        match &self.extra {
            Extra::Nothing => {}
            Extra::Rejected(rejected) => rejected.hash_into(hash),
            Extra::Margin(margin) => put(&[margin.to_bits()]),
            Extra::Verdict(is_good) => put(&[u32::from(*is_good)]),
            Extra::Matches(texts) => {
                for text in texts {
                    put(&[text.len() as u32]);
                    put(text);
                }
            }
            Extra::Class { target, token_types, page } => {
                // Stored checkpoints depend on this marker, and on the class being left out.
                put(&[u32::MAX, token_types.len() as u32]);
                put(token_types);
                match target {
                    Target::Unknown | Target::Class(_) => {}
                    Target::Number(number) => put(&[number.to_bits()]),
                    Target::Tags(tags) => put(tags),
                    Target::Words(words) => words.iter().for_each(|word| put(&[word.position, word.tag])),
                }
                if let Some(page) = page {
                    hash.update(bytemuck::cast_slice(&page.boxes));
                    // The folder is left out, because a run may be resumed with the data in another place.
                    hash.update(page.image.file_name().unwrap_or_default().as_encoded_bytes());
                }
            }
        }
    }

    pub fn target(&self) -> &Target {
        if let Extra::Class { target, .. } = &self.extra { target } else { &Target::Unknown }
    }

    pub fn class(&self) -> Option<u32> {
        if let Target::Class(class) = self.target() { Some(*class) } else { None }
    }

    pub fn words(&self) -> &[Word] {
        if let Target::Words(words) = self.target() { words } else { &[] }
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
