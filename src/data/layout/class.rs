//! A classifier's rows: one text, two, a page or tokens.

use std::path::PathBuf;

use super::content::TokenColumns;
use super::fields::text;
use super::kind::Layout;
use super::page::{self, Words};
use super::reader::{RowReader, render};
use crate::data::example::Page;
use crate::data::source::{Columns, Row};
use crate::error::{Error, Result};

pub enum ClassifierInput {
    Texts(String, Option<String>),
    Page(Words),
    Tokens(Tokens),
}

#[derive(Clone)]
pub struct Tokens {
    pub ids: Vec<u32>,
    pub types: Vec<u32>,
    pub page: Option<Page>,
    /// The length before any cut.
    pub whole_len: usize,
}

impl RowReader {
    pub fn read_classifier_input(&self, layout: Layout, row: &Row) -> Result<ClassifierInput> {
        let columns = &row.columns;
        Ok(match layout {
            Layout::TokenizedClass if self.of_pages => {
                let (image, _) = page::image_of(row)?;
                ClassifierInput::Tokens(tokenized(columns, Some(image))?)
            }
            Layout::TokenizedClass => ClassifierInput::Tokens(tokenized(columns, None)?),
            Layout::Page => ClassifierInput::Page(Words::read(row, self.box_units)?),
            Layout::Texts(first, second) => ClassifierInput::Texts(
                text(columns, first)?,
                second.map(|name| text(columns, name)).transpose()?,
            ),
            _ => {
                let first = render(&self.answered, columns)?.unwrap_or_default();
                ClassifierInput::Texts(first, render(&self.second, columns)?)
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
