//! An example as the bytes that the cache holds.

use crate::data::example::{Branch, Example, Extra, Page, Target, Word};
use crate::data::source::{Location, Position};

/// Marks a token that is its own label, as nearly all trained ones are. No vocabulary reaches it.
const TRAINED: u32 = 1 << 31;
const NONE: u32 = u32::MAX;
const SIDE: u32 = 0;
const PAIR: u32 = 1;
const CLASS: u32 = 2;
const MARGIN: u32 = 3;
const VERDICT: u32 = 4;
const MATCHES: u32 = 5;

// The kinds of a head's target.
const ONE_CLASS: u32 = 0;
const NUMBER: u32 = 1;
const TAGS: u32 = 2;
const WORDS: u32 = 3;

/// `file` is the number of the example's file.
pub fn encode(example: &Example, file: u32, bytes: &mut Vec<u8>) {
    let Position { line, item } = example.location.position;
    put(bytes, [file, line, item]);
    put_example(bytes, example);
}

/// The `file` that a record was encoded with.
pub fn file_number(record: &[u8]) -> u32 {
    record.first_chunk().map_or(0, |bytes| u32::from_le_bytes(*bytes))
}

fn put_example(bytes: &mut Vec<u8>, example: &Example) {
    put_side(bytes, example);
    match &example.extra {
        Extra::Nothing => put(bytes, [SIDE]),
        Extra::Rejected(rejected) => {
            put(bytes, [PAIR]);
            put_example(bytes, rejected);
        }
        Extra::Margin(margin) => put(bytes, [MARGIN, margin.to_bits()]),
        Extra::Verdict(is_good) => put(bytes, [VERDICT, u32::from(*is_good)]),
        Extra::Matches(texts) => {
            put(bytes, [MATCHES, texts.len() as u32]);
            for text in texts {
                put_list(bytes, text.iter().copied());
            }
        }
        Extra::Class { target, token_types, page } => {
            put(bytes, [CLASS]);
            put_target(bytes, target);
            put_list(bytes, token_types.iter().copied());
            let image = page.as_ref().map(|page| page.image.to_string_lossy()).unwrap_or_default();
            put_list(bytes, image.bytes().map(u32::from));
            let boxes = page.as_ref().map_or(&[][..], |page| page.boxes.as_flattened());
            put_list(bytes, boxes.iter().copied().map(u32::from));
        }
    }
}

fn put_target(bytes: &mut Vec<u8>, target: &Target) {
    match target {
        Target::Unknown => put(bytes, [NONE]),
        Target::Class(class) => put(bytes, [ONE_CLASS, *class]),
        Target::Number(number) => put(bytes, [NUMBER, number.to_bits()]),
        Target::Tags(tags) => {
            put(bytes, [TAGS]);
            put_list(bytes, tags.iter().copied());
        }
        Target::Words(words) => {
            put(bytes, [WORDS, words.len() as u32]);
            put(bytes, words.iter().flat_map(|word| [word.position, word.tag]));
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
    words.example(&location)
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

    fn example(&mut self, location: &Location) -> Example {
        let mut example = self.side(location);
        example.extra = match self.one() {
            PAIR => Extra::Rejected(Box::new(self.example(location))),
            MARGIN => Extra::Margin(f32::from_bits(self.one())),
            VERDICT => Extra::Verdict(self.one() != 0),
            MATCHES => Extra::Matches((0..self.one()).map(|_| self.list()).collect()),
            CLASS => {
                let target = self.target();
                let token_types = self.list();
                let image: Vec<u8> = self.list().into_iter().map(|byte| byte as u8).collect();
                let boxes =
                    self.list().as_chunks().0.iter().map(|edges| edges.map(|edge| edge as u16)).collect();
                let page = Page { image: String::from_utf8_lossy(&image).into_owned().into(), boxes };
                Extra::Class { target, token_types, page: (!image.is_empty()).then(|| Box::new(page)) }
            }
            _ => Extra::Nothing,
        };
        example
    }

    fn target(&mut self) -> Target {
        match self.one() {
            ONE_CLASS => Target::Class(self.one()),
            NUMBER => Target::Number(f32::from_bits(self.one())),
            TAGS => Target::Tags(self.list()),
            WORDS => Target::Words(
                (0..self.one()).map(|_| Word { position: self.one(), tag: self.one() }).collect(),
            ),
            _ => Target::Unknown,
        }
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
