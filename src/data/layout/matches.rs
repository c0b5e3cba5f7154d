//! The rows of embeddings: an anchor, a text that matches it, and perhaps some that do not.

use serde_json::Value;

use super::columns::ColumnTemplate;
use super::fields::{as_text, present, text, unwrapped};
use super::kind::Layout;
use super::names::{self, NEGATIVE};
use super::reader::{RowReader, render};
use super::row_marks::check_row_marks;
use crate::data::source::Columns;
use crate::error::{Error, Result};

pub(super) fn is_negative(column: &str) -> bool {
    let name = names::normalized(column);
    let rest = name.strip_prefix(NEGATIVE);
    rest.is_some_and(|rest| {
        rest == "s" || rest.trim_start_matches('_').bytes().all(|byte| byte.is_ascii_digit())
    })
}

impl RowReader {
    pub(super) fn recognize_matches(&self, columns: &Columns) -> Option<Layout> {
        let has =
            |template: &Option<ColumnTemplate>, name: &str| template.is_some() || columns.contains_key(name);
        let fits =
            |(anchor, positive): &(&str, &str)| has(&self.answered, anchor) && has(&self.second, positive);
        names::MATCHES.into_iter().find(fits).map(|(anchor, positive)| Layout::Matches(anchor, positive))
    }

    /// The anchor comes first, then its match, and then the rest.
    pub fn read_matches(&self, layout: Layout, columns: &Columns) -> Result<Vec<String>> {
        let Layout::Matches(anchor, positive) = layout else {
            return Err(Error::failure("the row has no anchor"));
        };
        check_row_marks(&self.extras(columns), true)?;
        let mut texts = Vec::new();
        for (template, name) in [(&self.answered, anchor), (&self.second, positive)] {
            texts.push(render(template, columns)?.map_or_else(|| text(columns, name), Ok)?);
        }
        let mut negatives = Vec::from_iter(render(&self.negative, columns)?);
        for name in columns.keys().filter(|name| self.negative.is_none() && is_negative(name)) {
            let Some(given) = present(columns, name) else { continue };
            match &*unwrapped(given) {
                Value::Array(listed) => {
                    for one in listed {
                        negatives.push(as_text(name, Some(one))?);
                    }
                }
                _ => negatives.push(text(columns, name)?),
            }
        }
        // A table leaves a cell empty where a row has fewer.
        texts.extend(negatives.into_iter().filter(|negative| !negative.trim().is_empty()));
        Ok(texts)
    }
}
