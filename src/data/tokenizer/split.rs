//! A text to tokens. A long text is tokenized a window at a time, because the tokenizer needs some two hundred
//! bytes of memory for each byte that it is given.
//!
//! Only the tokens near a window's ends can differ from those of the whole text. So windows overlap, and two are
//! joined where they agree on every token of a long stretch, far from the end of either.

use std::ops::Range;

use super::load::Tokenizer;
use crate::error::{Error, Result};

const WINDOW_BYTES: usize = 64 << 10;
/// Two windows share three stretches of this size, and must agree on the middle one.
const MARGIN_BYTES: usize = 512;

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

    /// Goes on with the tokens of `next`, if the two have the same ones in `bytes`. Returns whether they have.
    fn join(&mut self, next: &Self, bytes: Range<usize>) -> bool {
        let [own, theirs] =
            [&*self, next].map(|split| split.tokens_before(bytes.start)..split.tokens_before(bytes.end));
        let agree = !own.is_empty()
            && self.tokens[own.clone()] == next.tokens[theirs.clone()]
            && self.offsets[own.clone()] == next.offsets[theirs.clone()];
        if agree {
            self.tokens.truncate(own.end);
            self.offsets.truncate(own.end);
            self.tokens.extend(&next.tokens[theirs.end..]);
            self.offsets.extend(&next.offsets[theirs.end..]);
        }
        agree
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

    /// Returns `None` if two windows disagree.
    fn split_in_windows(&self, text: &str, window: usize) -> Result<Option<Split>> {
        let mut end = text.floor_char_boundary(window);
        let mut split = self.split_window(text, 0..end)?;
        while end < text.len() {
            let shared = end - 3 * MARGIN_BYTES;
            let stretch = end - 2 * MARGIN_BYTES..end - MARGIN_BYTES;
            end = text.floor_char_boundary(end.saturating_add(window));
            // In a run of one letter, the tokens depend on where it starts. So the window starts with a token.
            let before = split.tokens_before(shared).checked_sub(1);
            let start = before.map_or(0, |token| split.offsets[token].0 as usize);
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
