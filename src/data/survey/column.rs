//! What a column's name and its first values show.

use std::collections::HashSet;

use serde_json::Value;

use crate::data::layout::{labels, names};
use crate::data::source::{Columns, Row};

/// A text has at least this many words on average, or else seldom repeats.
const TEXT_WORDS: usize = 4;
/// A longer name is a row's text, in a table that has no header.
const MOST_NAME_WORDS: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Text,
    /// A few short values that come again and again, or whole numbers.
    Class,
    Fraction,
    List,
    /// Most rows leave it empty, or all have the same word in it.
    Idle,
}

pub struct Column {
    pub name: String,
    /// The words of its name, without a final "text".
    pub words: Vec<String>,
    pub kind: Kind,
    pub is_numeric: bool,
    /// Whether its values have a few words at most.
    pub is_short: bool,
    /// Whether its name looks like one of its values.
    pub is_unnamed: bool,
}

impl Column {
    pub fn of(name: &str, sample: &[Row]) -> Self {
        let mut values = Vec::from_iter(sample.iter().map(|row| as_text(&row.columns, name)));
        values.retain(|value| !value.trim().is_empty());
        let distinct = HashSet::<&String>::from_iter(&values).len();
        let word_count: usize = values.iter().map(|value| value.split_whitespace().count()).sum();
        let is_short = word_count < TEXT_WORDS * values.len();
        let numbers: Option<Vec<f64>> = values.iter().map(|value| labels::number(value)).collect();
        let is_nested =
            |row: &Row| row.columns.get(name).is_some_and(|one| one.is_array() || one.is_object());
        let is_numeric = numbers.is_some();
        let kind = match numbers {
            _ if 2 * values.len() < sample.len() => Kind::Idle,
            _ if sample.iter().any(is_nested) => Kind::List,
            _ if distinct == 1 && values.len() > 1 && is_short => Kind::Idle,
            Some(numbers) if numbers.iter().any(|number| number.fract() != 0.0) => Kind::Fraction,
            Some(_) => Kind::Class,
            None if is_short && 3 * distinct <= values.len() => Kind::Class,
            None => Kind::Text,
        };
        let spaced = Vec::from_iter(name.split_whitespace());
        let is_unnamed = spaced.len() > MOST_NAME_WORDS
            || (spaced.len() > 2 && name.ends_with(|last: char| !last.is_alphabetic() && last != ')'))
            || values.iter().any(|value| value == name);
        Self { name: name.to_owned(), words: words_of(name), kind, is_numeric, is_short, is_unnamed }
    }

    /// Whether its name ends in `word` or its plural. A single letter must be the whole name.
    pub fn is_called(&self, word: &str) -> bool {
        match &self.words[..] {
            [only] if word.len() == 1 => only == word,
            [.., last] if word.len() > 1 => last == word || last.strip_suffix('s') == Some(word),
            _ => false,
        }
    }

    pub fn mentions(&self, words: &[&str]) -> bool {
        let is_listed = |word: &str| words.contains(&word);
        self.words.iter().any(|word| is_listed(word) || word.strip_suffix('s').is_some_and(is_listed))
    }
}

/// `reviewText`, `Review Text` and `review_text` have the same words.
fn words_of(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for character in name.chars() {
        if character.is_uppercase() && spaced.ends_with(char::is_lowercase) {
            spaced.push(' ');
        }
        spaced.push(character);
    }
    let mut words = Vec::from_iter(names::normalized(&spaced).split('_').map(str::to_owned));
    if words.len() > 1 {
        words.pop_if(|last| last == "text");
    }
    words
}

pub fn as_text(columns: &Columns, name: &str) -> String {
    match columns.get(name) {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => text.clone(),
        Some(other) => other.to_string(),
    }
}
