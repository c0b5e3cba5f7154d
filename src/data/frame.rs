//! The fixed text that a template for plain prompts puts around a question, such as Alpaca's.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::layout::{RowReader, names};
use super::source::Columns;
use crate::config::Recipe;
use crate::error::Result;

const STAND_IN: &str = "zqZq";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frame {
    before: String,
    after: String,
}

impl Frame {
    /// The frame that all training sources of `recipe` have, if they have one.
    pub fn of(recipe: &Recipe) -> Result<Option<Self>> {
        let mut frames = Vec::new();
        for source in &recipe.data.train.0 {
            frames.push(Self::of_reader(&RowReader::new(&recipe.for_source("data.train", source), false)?));
        }
        frames.dedup();
        Ok(if frames.len() == 1 { frames.remove(0) } else { None })
    }

    /// The question goes into the column that is named as one, or into the only column. Any others are empty.
    fn of_reader(reader: &RowReader) -> Option<Self> {
        let template = reader.asked.as_ref().filter(|_| !reader.as_chat)?;
        let read = template.reads(&BTreeSet::new());
        let only = read.first().copied().filter(|_| read.len() == 1);
        let asked = names::questions().find(|name| read.contains(name)).or(only)?;
        let value = |name: &str| if name == asked { STAND_IN } else { "" };
        let columns: Columns = read.iter().map(|name| ((*name).to_owned(), value(name).into())).collect();
        let text = template.render(&columns).ok()?;
        let (before, after) = text.split_once(STAND_IN)?;
        let is_frame = text != STAND_IN && !after.contains(STAND_IN);
        is_frame.then(|| Self { before: before.to_owned(), after: after.to_owned() })
    }

    /// A question that has the frame's start or its end already stays as it is.
    pub fn around(&self, question: &str) -> String {
        let Self { before, after } = self;
        let has_start = !before.trim().is_empty() && question.starts_with(before.trim_end());
        let end = if after.trim().is_empty() { after } else { after.trim() };
        let has_end = !end.is_empty() && (question.ends_with(end) || question.trim_end().ends_with(end));
        if has_start || has_end { question.to_owned() } else { format!("{before}{question}{after}") }
    }
}
