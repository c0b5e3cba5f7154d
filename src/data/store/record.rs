//! An example as the bytes that the cache holds.

use crate::data::example::{Branch, Example, Extra, Page};
use crate::data::source::{Location, Position};

/// Marks a token that is its own label, as nearly all trained ones are. No vocabulary reaches it.
const TRAINED: u32 = 1 << 31;
const NONE: u32 = u32::MAX;
const SIDE: u32 = 0;
const PAIR: u32 = 1;
const CLASS: u32 = 2;

/// `file` is the number of the example's file.
pub fn encode(example: &Example, file: u32, bytes: &mut Vec<u8>) {
    let Position { line, item } = example.location.position;
    put(bytes, [file, line, item]);
    put_side(bytes, example);
    match &example.extra {
        Extra::Nothing => put(bytes, [SIDE]),
        Extra::Rejected(rejected) => {
            put(bytes, [PAIR]);
            put_side(bytes, rejected);
        }
        Extra::Class { label, token_types, page } => {
            put(bytes, [CLASS, label.unwrap_or(NONE)]);
            put_list(bytes, token_types.iter().copied());
            let image = page.as_ref().map(|page| page.image.to_string_lossy()).unwrap_or_default();
            put_list(bytes, image.bytes().map(u32::from));
            let boxes = page.as_ref().map_or(&[][..], |page| page.boxes.as_flattened());
            put_list(bytes, boxes.iter().copied().map(u32::from));
        }
    }
}

fn put(bytes: &mut Vec<u8>, words: impl IntoIterator<Item = u32>) {
    bytes.extend(words.into_iter().flat_map(u32::to_le_bytes));
}

fn put_list(bytes: &mut Vec<u8>, words: impl ExactSizeIterator<Item = u32>) {
    put(bytes, [words.len() as u32].into_iter().chain(words));
}

fn put_side(bytes: &mut Vec<u8>, side: &Example) {
    put_sequence(bytes, &side.tokens, &side.labels);
    put(bytes, [side.branches.len() as u32]);
    for branch in &side.branches {
        put(bytes, [branch.shared as u32]);
        put_sequence(bytes, &branch.tokens, &branch.labels);
    }
}

fn put_sequence(bytes: &mut Vec<u8>, tokens: &[u32], labels: &[u32]) {
    let pairs = || tokens.iter().zip(labels);
    if !labels.is_empty() && pairs().all(|(token, label)| label == token || *label == Example::UNTRAINED) {
        put_list(bytes, pairs().map(|(token, label)| if label == token { token | TRAINED } else { *token }));
        put(bytes, [NONE]);
    } else {
        put_list(bytes, tokens.iter().copied());
        put_list(bytes, labels.iter().copied());
    }
}

/// The example that `bytes` start with. `locate` is given the number of its file.
pub fn decode(bytes: &[u8], locate: impl Fn(u32, Position) -> Location) -> Example {
    let mut words = Words(bytes.as_chunks().0.iter());
    let location = locate(words.one(), Position { line: words.one(), item: words.one() });
    let mut example = words.side(&location);
    example.extra = match words.one() {
        PAIR => Extra::Rejected(Box::new(words.side(&location))),
        CLASS => {
            let label = Some(words.one()).filter(|label| *label != NONE);
            let token_types = words.list();
            let image: Vec<u8> = words.list().into_iter().map(|byte| byte as u8).collect();
            let boxes =
                words.list().as_chunks().0.iter().map(|edges| edges.map(|edge| edge as u16)).collect();
            let page = Page { image: String::from_utf8_lossy(&image).into_owned().into(), boxes };
            Extra::Class { label, token_types, page: (!image.is_empty()).then(|| Box::new(page)) }
        }
        _ => Extra::Nothing,
    };
    example
}

struct Words<'a>(std::slice::Iter<'a, [u8; 4]>);

impl Words<'_> {
    fn one(&mut self) -> u32 {
        self.0.next().map_or(0, |word| u32::from_le_bytes(*word))
    }

    fn several(&mut self, count: u32) -> Vec<u32> {
        self.0.by_ref().take(count as usize).map(|word| u32::from_le_bytes(*word)).collect()
    }

    fn list(&mut self) -> Vec<u32> {
        let count = self.one();
        self.several(count)
    }

    fn side(&mut self, location: &Location) -> Example {
        let (tokens, labels) = self.sequence();
        let branches = (0..self.one()).map(|_| self.branch()).collect();
        Example { location: location.clone(), tokens, labels, branches, extra: Extra::Nothing }
    }

    fn branch(&mut self) -> Branch {
        let shared = self.one() as usize;
        let (tokens, labels) = self.sequence();
        Branch { shared, tokens, labels }
    }

    /// Tokens and their labels.
    fn sequence(&mut self) -> (Vec<u32>, Vec<u32>) {
        let mut tokens = self.list();
        let labels = match self.one() {
            NONE => {
                let label =
                    |token: &u32| if token & TRAINED == 0 { Example::UNTRAINED } else { token & !TRAINED };
                tokens.iter().map(label).collect()
            }
            count => self.several(count),
        };
        for token in &mut tokens {
            *token &= !TRAINED;
        }
        (tokens, labels)
    }
}
