//! A classifier's rows: one text, two, a page or tokens, with the special tokens that transformers adds.

use std::path::PathBuf;

use tokenizers::{Encoding, PostProcessor, TruncationParams, truncate_encodings};

use super::columns::Columns;
use super::page::{self, Words};
use super::reader::{Layout, Reader, TokenColumns, text};
use crate::data::source::Row;
use crate::data::tokenizer::encode::untokenizable;
use crate::data::{Page, Tokenizer};
use crate::error::{Error, Result};

/// What is to be classified.
pub enum Subject {
    Texts(String, Option<String>),
    Page(Words),
    Tokens(Tokens),
}

pub struct Tokens {
    pub ids: Vec<u32>,
    pub types: Vec<u32>,
    pub page: Option<Page>,
    /// The length before any cut.
    pub whole_len: usize,
}

impl Reader {
    pub fn read_subject(&self, layout: Layout, row: &Row) -> Result<Subject> {
        let columns = &row.columns;
        Ok(match (layout, &self.answered) {
            (Layout::TokenizedClass, _) if self.of_pages => {
                Subject::Tokens(tokenized(columns, Some(page::image_of(row)?.0))?)
            }
            (Layout::TokenizedClass, _) => Subject::Tokens(tokenized(columns, None)?),
            (Layout::Page, _) => Subject::Page(Words::read(row, self.box_units)?),
            (Layout::Texts(first, second), _) => {
                Subject::Texts(text(columns, first)?, second.map(|name| text(columns, name)).transpose()?)
            }
            (_, first) => {
                let [first, second] =
                    [first, &self.second].map(|one| one.as_ref().map(|one| one.render(columns)).transpose());
                Subject::Texts(first?.unwrap_or_default(), second?)
            }
        })
    }
}

fn tokenized(columns: &Columns, image: Option<PathBuf>) -> Result<Tokens> {
    let given = TokenColumns::new(columns)?;
    let types = given.parallel("token_type_ids", "a list of 0 and 1")?.unwrap_or_default();
    if types.iter().any(|kind| *kind > 1) {
        return Err(Error::input("`token_type_ids` has a number above 1", "give 0 or 1 for each token"));
    }
    let page = |image| -> Result<Page> {
        Ok(Page { image, boxes: given.unpadded(&page::token_boxes(columns, given.tokens.len())?)? })
    };
    let ids = given.unpadded(&given.tokens)?;
    Ok(Tokens {
        whole_len: ids.len(),
        ids,
        types: given.unpadded(&types)?,
        page: image.map(page).transpose()?,
    })
}

impl Tokenizer {
    /// Cut to `limit`. The special tokens stay, and of two texts the longer is cut first.
    pub fn encode_subject(&self, subject: &Subject, limit: usize) -> Result<Tokens> {
        let split = |text: &str| self.inner.encode(text, false).map_err(untokenizable);
        let (encoding, whole_len) = match subject {
            Subject::Tokens(given) => return Ok(self.cut(given, limit)),
            Subject::Texts(first, second) => {
                self.enclose(split(first)?, second.as_deref().map(split).transpose()?, limit)?
            }
            Subject::Page(page) => {
                self.enclose(self.inner.encode(&page.words[..], false).map_err(untokenizable)?, None, limit)?
            }
        };
        let page =
            if let Subject::Page(page) = subject { Some(page.spread(encoding.get_word_ids())) } else { None };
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
        second.iter_mut().chain([&mut first]).for_each(|text| text.set_overflowing(Vec::new()));
        Ok((self.inner.post_process(first, second, true).map_err(untokenizable)?, whole_len))
    }

    /// Tokenized rows keep their start and, if the tokenizer closes a text with a token, their last.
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
