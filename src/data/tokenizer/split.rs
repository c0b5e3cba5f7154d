//! A text to tokens. A long text is tokenized a window at a time, because the tokenizer needs some two hundred
//! bytes of memory for each byte that it is given.
//!
//! Only the tokens near a window's ends can differ from those of the whole text. So windows overlap, and two are
//! joined where they agree on every token of a long stretch, far from the end of either.

use std::ops::Range;

use super::load::Tokenizer;
use crate::data::layout::common_prefix;
use crate::error::{Error, Result};

const WINDOW_BYTES: usize = 64 << 10;
/// Two windows share three stretches of this size, and must agree on the middle one.
const MARGIN_BYTES: usize = 512;
/// The same for a text and one that starts like it. That start is nearly always the end of a message.
const SHORT_MARGIN_BYTES: usize = 32;
/// This is a private-use character, which no vocabulary joins to the text after it.
const SEPARATOR: &str = "\u{f8f0}";

/// A text's tokens, and the bytes that each covers.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Split {
    pub tokens: Vec<u32>,
    offsets: Vec<(u32, u32)>,
}

impl Split {
    /// The first token that reaches past `byte`. One that straddles a boundary thus joins the answer.
    pub fn token_at(&self, byte: usize) -> usize {
        self.offsets.partition_point(|(start, end)| *end as usize <= byte && (*start as usize) < byte)
    }

    /// The number of tokens that start before `byte`.
    pub fn tokens_before(&self, byte: usize) -> usize {
        self.offsets.partition_point(|(start, _)| (*start as usize) < byte)
    }

    /// If the two have the same tokens in `bytes`, returns how many tokens each has up to the last of those.
    fn agreement(&self, next: &Self, bytes: Range<usize>) -> Option<[usize; 2]> {
        let [own, theirs] =
            [self, next].map(|split| split.tokens_before(bytes.start)..split.tokens_before(bytes.end));
        let agree = !own.is_empty()
            && self.tokens[own.clone()] == next.tokens[theirs.clone()]
            && self.offsets[own.clone()] == next.offsets[theirs.clone()];
        agree.then_some([own.end, theirs.end])
    }

    /// Goes on with the tokens of `next`, if the two have the same ones in `bytes`. Returns whether they have.
    fn join(&mut self, next: &Self, bytes: Range<usize>) -> bool {
        let Some([own, theirs]) = self.agreement(next, bytes) else { return false };
        self.tokens.truncate(own);
        self.offsets.truncate(own);
        self.tokens.extend(&next.tokens[theirs..]);
        self.offsets.extend(&next.offsets[theirs..]);
        true
    }

    /// Where the last token that starts before `byte` does.
    fn token_start(&self, byte: usize) -> usize {
        self.tokens_before(byte).checked_sub(1).map_or(0, |token| self.offsets[token].0 as usize)
    }
}

pub fn untokenizable(cause: tokenizers::Error) -> Error {
    Error::input(format!("cannot tokenize this: {cause}"), "fix the text")
}

impl Tokenizer {
    /// No special tokens are added.
    pub(super) fn split(&self, text: &str) -> Result<Split> {
        if u32::try_from(text.len()).is_err() {
            return Err(Error::input("this text has more than 4 GiB", "shorten it"));
        }
        // Windows disagree only within a very long word, which a larger one may hold whole.
        let mut window = WINDOW_BYTES;
        loop {
            if let Some(split) = self.split_in_windows(text, window)? {
                return Ok(split);
            }
            window = window.saturating_mul(8);
        }
    }

    /// The tokens of `text`, as a number of those of the `known` text's `split`, and then its own.
    pub(super) fn split_like(&self, text: &str, known: &str, split: &Split) -> Result<(usize, Vec<u32>)> {
        let common = common_prefix(text, known);
        if common == text.len() && common == known.len() {
            return Ok((split.tokens.len(), Vec::new()));
        }
        let mut margin = SHORT_MARGIN_BYTES;
        while 3 * margin < common {
            let start = text.floor_char_boundary(split.token_start(common - 3 * margin));
            let mut next = self.split(&text[start..])?;
            for offsets in &mut next.offsets {
                *offsets = (offsets.0 + start as u32, offsets.1 + start as u32);
            }
            if let Some([own, theirs]) = split.agreement(&next, common - 2 * margin..common - margin) {
                return Ok((own, next.tokens.split_off(theirs)));
            }
            margin *= 8;
        }
        Ok((0, self.split(text)?.tokens))
    }

    /// The tokens of a text that goes on from another, and so gets no space put before it.
    pub(super) fn continuation(&self, text: &str) -> Result<Vec<u32>> {
        let split = self.split(&format!("{SEPARATOR}{text}"))?;
        Ok(split.tokens[split.token_at(SEPARATOR.len())..].to_vec())
    }

    /// Returns `None` if two windows disagree.
    fn split_in_windows(&self, text: &str, window: usize) -> Result<Option<Split>> {
        let mut end = text.floor_char_boundary(window);
        let mut split = self.split_window(text, 0..end)?;
        while end < text.len() {
            let shared = end - 3 * MARGIN_BYTES;
            let stretch = end - 2 * MARGIN_BYTES..end - MARGIN_BYTES;
            end = text.floor_char_boundary(end.saturating_add(window));
            // In a run of one letter, the tokens depend on where it starts. So the window starts with a token.
            let start = split.token_start(shared);
            if start + MARGIN_BYTES < shared {
                return Ok(None);
            }
            let next = self.split_window(text, text.floor_char_boundary(start)..end)?;
            if !split.join(&next, stretch) {
                return Ok(None);
            }
        }
        Ok(Some(split))
    }

    fn split_window(&self, text: &str, bytes: Range<usize>) -> Result<Split> {
        let in_text = |offset: usize| (bytes.start + offset) as u32;
        let encoding = self.inner.encode(&text[bytes.clone()], false).map_err(untokenizable)?;
        let offsets = encoding.get_offsets().iter().map(|(start, end)| (in_text(*start), in_text(*end)));
        Ok(Split { tokens: encoding.get_ids().to_vec(), offsets: offsets.collect() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hub::ModelFiles;
    use crate::testing::fixture;
    use peft_kernels::random::Key;

    fn tokenizers() -> [Tokenizer; 2] {
        ["llama", "wordpiece"].map(|name| {
            let files = ModelFiles::locate(fixture(name).to_str().unwrap(), "main").unwrap();
            Tokenizer::load(&files, &Default::default()).unwrap()
        })
    }

    #[test]
    fn windows_give_the_tokens_of_the_whole_text() {
        let pieces =
            ["the", " tea", " ", "   ", "\n\n", "é", "e\u{301}", "茶", "🍵", "12345", "'s", "</s>", "?!"];
        let piece = |at: u64| pieces[Key::new(3).with(at).bits() as usize % pieces.len()];
        let text: String = (0..6000).map(piece).collect();
        for tokenizer in tokenizers() {
            let whole = tokenizer.split_window(&text, 0..text.len()).unwrap();
            for window in [2000, 2001, 3333] {
                assert!(tokenizer.split_in_windows(&text, window).unwrap().as_ref() == Some(&whole));
            }
        }
    }

    #[test]
    fn a_text_that_starts_like_a_known_one_gets_its_own_tokens() {
        let pieces = ["the", " tea", " ", "   ", "\n", "é", "🍵", "12345", "'s", "</s>", &"e".repeat(150)];
        let piece = |at: u64| pieces[Key::new(5).with(at).bits() as usize % pieces.len()];
        let known: String = (0..120).map(piece).collect();
        for tokenizer in tokenizers() {
            let split = tokenizer.split(&known).unwrap();
            for (count, more) in (0..120).flat_map(|count| [(count, ""), (count, "e a")]) {
                let text = (0..count).map(piece).collect::<String>() + more;
                let whole = tokenizer.inner.encode(text.as_str(), false).unwrap();
                let (shared, own) = tokenizer.split_like(&text, &known, &split).unwrap();
                assert_eq!([&split.tokens[..shared], &own].concat(), whole.get_ids(), "{text:?}");
            }
        }
    }

    #[test]
    fn a_word_that_spans_windows_gets_the_tokens_of_the_whole_text_too() {
        for tokenizer in tokenizers() {
            for filler in ["e", " ", "te"] {
                let text = format!("the {} tea", filler.repeat((WINDOW_BYTES + 999) / filler.len()));
                let whole = tokenizer.inner.encode(text.as_str(), false).unwrap();
                assert!(tokenizer.split(&text).unwrap().tokens == whole.get_ids(), "{filler:?}");
            }
        }
    }
}
