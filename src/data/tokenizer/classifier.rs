//! A classifier's input to tokens, with the special tokens that transformers adds.

use tokenizers::{Encoding, PostProcessor, Token, TruncationParams, truncate_encodings};

use super::load::Tokenizer;
use super::split::untokenizable;
use crate::data::example::Page;
use crate::data::layout::{ClassifierInput, Tokens};
use crate::error::{Error, Result};

impl Tokenizer {
    /// Cuts the input to `limit`. The special tokens stay, and of two texts the longer is cut first.
    pub fn encode_classifier_input(&self, input: &ClassifierInput, limit: usize) -> Result<Tokens> {
        let (encoding, whole_len) = match input {
            ClassifierInput::Tokens(given) => return Ok(self.cut(given, limit)),
            ClassifierInput::Texts(first, second) => self.encode_texts(first, second.as_deref(), limit)?,
            ClassifierInput::Page(page) => {
                self.enclose(self.inner.encode(&page.words[..], false).map_err(untokenizable)?, None, limit)?
            }
        };
        let page = if let ClassifierInput::Page(page) = input {
            Some(page.spread(encoding.get_word_ids()))
        } else {
            None
        };
        Ok(Tokens {
            ids: encoding.get_ids().to_vec(),
            types: encoding.get_type_ids().to_vec(),
            page,
            whole_len,
        })
    }

    fn encode_texts(&self, first: &str, second: Option<&str>, limit: usize) -> Result<(Encoding, usize)> {
        let first = self.split(first)?.tokens;
        let second = second.map(|text| self.split(text)).transpose()?.map(|split| split.tokens);
        let second_len = second.as_ref().map_or(0, Vec::len);
        // An `Encoding` is large, so it gets only what the cut needs: `limit` tokens, and which text is longer.
        let start_of = |ids: &[u32], other_len: usize| {
            let count = limit.saturating_add(usize::from(ids.len() > other_len));
            let tokens = ids.iter().take(count).map(|id| Token::new(*id, String::new(), (0, 0)));
            Encoding::from_tokens(tokens.collect(), 0)
        };
        let second_start = second.as_ref().map(|ids| start_of(ids, first.len()));
        let (encoding, _) = self.enclose(start_of(&first, second_len), second_start, limit)?;
        Ok((encoding, self.special_count(second.is_some()) + first.len() + second_len))
    }

    fn special_count(&self, of_pair: bool) -> usize {
        self.inner.get_post_processor().map_or(0, |processor| processor.added_tokens(of_pair))
    }

    /// The texts with their special tokens, and their length before the cut.
    fn enclose(&self, first: Encoding, second: Option<Encoding>, limit: usize) -> Result<(Encoding, usize)> {
        let specials = self.special_count(second.is_some());
        let whole_len = specials + first.len() + second.as_ref().map_or(0, Encoding::len);
        if limit <= specials + usize::from(second.is_some()) {
            let cause =
                format!("a limit of {limit} tokens leaves no room beside the {specials} special ones");
            return Err(Error::input(cause, "raise `data.max_length`"));
        }
        let room = TruncationParams { max_length: limit - specials, ..TruncationParams::default() };
        let (mut first, mut second) = truncate_encodings(first, second, &room).map_err(untokenizable)?;
        // The pieces that were cut off would be paired, each with each.
        for text in second.iter_mut().chain([&mut first]) {
            text.set_overflowing(Vec::new());
        }
        Ok((self.inner.post_process(first, second, true).map_err(untokenizable)?, whole_len))
    }

    /// Tokenized rows keep their first tokens and, if the tokenizer closes a text with a token, their last.
    fn cut(&self, given: &Tokens, limit: usize) -> Tokens {
        fn kept<T: Copy>(items: &[T], limit: usize, closing: usize) -> Vec<T> {
            let len = items.len();
            if len <= limit {
                items.to_vec()
            } else {
                [&items[..limit - closing], &items[len - closing..]].concat()
            }
        }
        let closing = usize::from(self.special_count(false) > self.leading.len());
        let page = |page: &Page| Page { image: page.image.clone(), boxes: kept(&page.boxes, limit, closing) };
        Tokens {
            ids: kept(&given.ids, limit, closing),
            types: kept(&given.types, limit, closing),
            page: given.page.as_ref().map(page),
            whole_len: given.whole_len,
        }
    }
}
