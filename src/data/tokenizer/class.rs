//! A classifier's input to tokens, with the special tokens that transformers adds.

use tokenizers::{Encoding, PostProcessor, TruncationParams, truncate_encodings};

use super::encode::untokenizable;
use super::load::Tokenizer;
use crate::data::example::Page;
use crate::data::layout::{ClassifierInput, Tokens};
use crate::error::{Error, Result};

impl Tokenizer {
    /// Cuts the input to `limit`. The special tokens stay, and of two texts the longer is cut first.
    pub fn encode_classifier_input(&self, input: &ClassifierInput, limit: usize) -> Result<Tokens> {
        let split = |text: &str| self.inner.encode(text, false).map_err(untokenizable);
        let (encoding, whole_len) = match input {
            ClassifierInput::Tokens(given) => return Ok(self.cut(given, limit)),
            ClassifierInput::Texts(first, second) => {
                self.enclose(split(first)?, second.as_deref().map(split).transpose()?, limit)?
            }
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
