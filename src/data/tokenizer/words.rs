//! A row's words to tokens, in as many windows as they need.

use std::ops::Range;

use tokenizers::{Encoding, Token};

use super::load::Tokenizer;
use super::split::untokenizable;
use crate::error::{Error, Result};

/// A window has up to this part of its tokens on each side as context, which other windows label.
const CONTEXT_DIVISOR: usize = 4;
/// No vocabulary has this id.
const MARKER: u32 = u32::MAX;

pub struct Window {
    pub tokens: Vec<u32>,
    /// Special tokens belong to no word.
    pub word_of_token: Vec<Option<u32>>,
    /// The words that it labels, and the position of each one's first token.
    pub labelled: Vec<(usize, usize)>,
}

impl Tokenizer {
    /// Each word is labelled in exactly one window of at most `limit` tokens. The number is that of all their tokens.
    /// Unless it `may_split`, there is only a first window, which labels all its words.
    pub fn encode_words(
        &self,
        words: &[&str],
        limit: usize,
        may_split: bool,
    ) -> Result<(Vec<Window>, usize)> {
        let [before, after] = self.frame()?;
        let specials = before.len() + after.len();
        if limit <= specials {
            let cause =
                format!("a limit of {limit} tokens leaves no room beside the {specials} special ones");
            return Err(Error::input(cause, "raise `data.max_length`"));
        }
        let room = limit - specials;
        let pieces: Vec<Vec<u32>> =
            words.iter().map(|word| self.word_tokens(word, room)).collect::<Result<_>>()?;
        let lengths = Vec::from_iter(pieces.iter().map(Vec::len));

        let window = |[seen, labelled]: [Range<usize>; 2]| {
            let mut window = Window {
                tokens: before.clone(),
                word_of_token: vec![None; before.len()],
                labelled: Vec::new(),
            };
            for word in seen {
                if labelled.contains(&word) {
                    window.labelled.push((word, window.tokens.len()));
                }
                window.tokens.extend(&pieces[word]);
                window.word_of_token.resize(window.tokens.len(), Some(word as u32));
            }
            window.tokens.extend(&after);
            window.word_of_token.resize(window.tokens.len(), None);
            window
        };
        let mut spans = windows(&lengths, room);
        if !may_split {
            spans = spans.into_iter().take(1).map(|[seen, _]| [seen.clone(), seen]).collect();
        }
        Ok((spans.into_iter().map(window).collect(), specials + lengths.iter().sum::<usize>()))
    }

    /// A word has at least one token, and at most `room`. Each follows a space, as under `add_prefix_space`.
    fn word_tokens(&self, word: &str, room: usize) -> Result<Vec<u32>> {
        let mut tokens = self.continuation(&format!(" {word}"))?;
        tokens.truncate(room);
        if tokens.is_empty() {
            let cause =
                || Error::input(format!("the word {word:.40?} has no tokens"), "remove it and its tag");
            tokens.push(self.special("unk_token").ok_or_else(cause)?);
        }
        Ok(tokens)
    }

    /// The special tokens before a text, and those after it.
    fn frame(&self) -> Result<[Vec<u32>; 2]> {
        let text = Encoding::from_tokens(vec![Token::new(MARKER, String::new(), (0, 0))], 0);
        let framed = self.inner.post_process(text, None, true).map_err(untokenizable)?;
        let mut parts = framed.get_ids().split(|id| *id == MARKER).map(<[u32]>::to_vec);
        Ok([parts.next().unwrap_or_default(), parts.next().unwrap_or_default()])
    }
}

/// The words that each window sees, and those that it labels. No word is longer than the `room`.
fn windows(lengths: &[usize], room: usize) -> Vec<[Range<usize>; 2]> {
    // How many of the first of some words fit in so many tokens.
    fn fitting<'a>(lengths: impl Iterator<Item = &'a usize>, mut room: usize) -> usize {
        let fits = |len: &&usize| room.checked_sub(**len).map(|left| room = left).is_some();
        lengths.take_while(fits).count()
    }

    let context = room / CONTEXT_DIVISOR;
    let mut windows = Vec::new();
    let mut next = 0;
    while next < lengths.len() {
        let start = next - fitting(lengths[..next].iter().rev(), context.min(room - lengths[next]));
        let end = start + fitting(lengths[start..].iter(), room);
        let mut labelled_end = end;
        if end < lengths.len() {
            labelled_end -= fitting(lengths[next + 1..end].iter().rev(), context);
        }
        windows.push([start..end, next..labelled_end]);
        next = labelled_end;
    }
    windows
}

#[cfg(test)]
mod tests {
    use peft_kernels::random::Key;

    use super::*;

    #[test]
    fn every_word_is_labelled_once_by_a_window_that_fits() {
        for seed in 0..500 {
            let below = |index: u64, bound: usize| Key::new(seed).with(index).bits() as usize % bound;
            let room = 1 + below(0, 24);
            let lengths =
                Vec::from_iter((0..below(1, 60)).map(|word| 1 + below(2 + word as u64, room.min(7))));
            let windows = windows(&lengths, room);
            let labelled = Vec::from_iter(windows.iter().flat_map(|[_, labelled]| labelled.clone()));
            assert_eq!(labelled, Vec::from_iter(0..lengths.len()));
            assert_eq!(windows.len() > 1, lengths.iter().sum::<usize>() > room);
            for [seen, labelled] in windows {
                assert!(seen.start <= labelled.start && labelled.end <= seen.end);
                assert!(lengths[seen].iter().sum::<usize>() <= room);
            }
        }
    }

    #[test]
    fn windows_overlap_by_their_context() {
        assert_eq!(windows(&[1; 14], 8), [[0..8, 0..6], [4..12, 6..10], [8..14, 10..14]]);
    }
}
