//! Rows whose words each get a tag.

use std::ops::Range;

use serde_json::Value;
use unicode_segmentation::UnicodeSegmentation;

use super::class::{ClassifierInput, Tokens};
use super::content::TokenColumns;
use super::fields::{as_text, text, unwrapped, wrong_value};
use super::kind::Layout;
use super::labels::{Label, missing_label};
use super::page::Words;
use super::reader::RowReader;
use crate::data::example::Example;
use crate::data::source::{Columns, Row};
use crate::error::{Error, Result};

pub enum TaggedInput {
    Words(WordSpans),
    Page(Words),
    /// The tokens, and the position of each that has a tag.
    Tokens(Tokens, Vec<usize>),
}

/// A text, and the bytes of each of its words.
pub struct WordSpans {
    pub text: String,
    pub spans: Vec<Range<usize>>,
}

impl WordSpans {
    /// Single spaces join the words.
    fn joined(words: &[String]) -> Self {
        let mut spans = Vec::new();
        let mut start = 0;
        for word in words {
            spans.push(start..start + word.len());
            start += word.len() + 1;
        }
        Self { text: words.join(" "), spans }
    }

    /// Splits at Unicode's word boundaries, so that each mark of punctuation is a word.
    fn split(text: String) -> Self {
        let words = text.split_word_bound_indices().filter(|(_, word)| !word.trim().is_empty());
        let spans = words.map(|(start, word)| start..start + word.len()).collect();
        Self { text, spans }
    }

    pub fn words(&self) -> Vec<&str> {
        self.spans.iter().map(|span| &self.text[span.clone()]).collect()
    }
}

impl TaggedInput {
    fn len(&self) -> usize {
        match self {
            Self::Words(words) => words.spans.len(),
            Self::Page(page) => page.words.len(),
            Self::Tokens(_, positions) => positions.len(),
        }
    }
}

fn texts(columns: &Columns, name: &str, wanted: &str) -> Result<Vec<String>> {
    let given = columns.get(name).map(unwrapped);
    let listed = given.as_deref().and_then(Value::as_array);
    let listed = listed.ok_or_else(|| wrong_value(name, columns.get(name), wanted))?;
    listed.iter().enumerate().map(|(index, one)| as_text(&format!("{name}[{index}]"), Some(one))).collect()
}

/// Each real token's label, or `Example::UNTRAINED`.
fn token_labels(columns: &Columns) -> Result<Vec<u32>> {
    let given = TokenColumns::new(columns)?;
    let labels = given.parallel("labels", "a list of the tags' indices and -100")?;
    given.unpadded(&labels.ok_or_else(|| missing_label(columns, "labels"))?)
}

impl RowReader {
    pub fn read_words(&self, layout: Layout, row: &Row) -> Result<TaggedInput> {
        let columns = &row.columns;
        Ok(match layout {
            Layout::Words(name) => {
                TaggedInput::Words(WordSpans::joined(&texts(columns, name, "a list of words")?))
            }
            Layout::Texts(name, _) => TaggedInput::Words(WordSpans::split(text(columns, name)?)),
            _ => match self.read_classifier_input(layout, row)? {
                ClassifierInput::Page(page) => TaggedInput::Page(page),
                ClassifierInput::Texts(text, _) => TaggedInput::Words(WordSpans::split(text)),
                ClassifierInput::Tokens(tokens) => {
                    let labels = token_labels(columns)?;
                    let positions = (0..labels.len()).filter(|at| labels[*at] != Example::UNTRAINED);
                    TaggedInput::Tokens(tokens, positions.collect())
                }
            },
        })
    }

    /// The words of a row to predict, as they were tagged.
    pub fn word_spans(&self, row: &Row) -> Result<WordSpans> {
        match self.read_words(self.recognize(row)?, row)? {
            TaggedInput::Words(words) => Ok(words),
            TaggedInput::Page(page) => Ok(WordSpans::joined(&page.words)),
            TaggedInput::Tokens(..) => {
                Err(Error::input("this row has tokens, but no words", "give its words"))
            }
        }
    }

    /// The tag of each of the `input`'s words.
    pub fn read_word_tags(
        &self,
        layout: Layout,
        columns: &Columns,
        input: &TaggedInput,
    ) -> Result<Vec<Label>> {
        if layout.is_tokenized() {
            let tagged = token_labels(columns)?.into_iter().filter(|label| *label != Example::UNTRAINED);
            return Ok(tagged.map(|label| Label::new(label.to_string(), true)).collect());
        }
        let name = self.label_column(layout, columns);
        if !columns.contains_key(name) {
            return Err(missing_label(columns, name));
        }
        let tags = texts(columns, name, "a list with each word's tag")?;
        if tags.len() != input.len() {
            let cause = format!("there are {} words, and {} tags in `{name}`", input.len(), tags.len());
            return Err(Error::input(cause, "give one tag for each word"));
        }
        if let Some(index) = tags.iter().position(|tag| tag.trim().is_empty()) {
            return Err(Error::input(
                format!("`{name}[{index}]` is empty"),
                "give `O` to a word outside all entities",
            ));
        }
        Ok(tags.iter().map(|tag| Label::new(tag.trim().to_owned(), false)).collect())
    }
}
