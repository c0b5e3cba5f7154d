//! A classifier's list of classes: which the training rows show, and where a label is in it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde_json::Value;
use tokenizers::NormalizedString;

use super::fields::unwrapped;
use super::labels::{Label, NAME_THEM, not_classes, number, several_labels, whole_number};
use crate::data::source::Location;
use crate::error::{Error, Result, quoted};

/// A few rows may well have a class each.
const MIN_ROWS_OF_IDS: usize = 20;
/// Data sets give these labels to the rows that have none.
const UNLABELLED: [i128; 2] = [-1, -100];
pub(super) const LIST_SEPARATORS: [char; 3] = [',', ';', '|'];
/// These join tags too, but are common within one name.
const WORD_SEPARATORS: [char; 3] = [' ', '/', '+'];

/// Each different label, with its first row.
type Labels<'a> = [(&'a Label, Location)];

/// The classes are the labels that occur in so many `rows`: numbers in their order, or names in sorted order.
pub fn discover_classes(labels: &Labels, rows: usize) -> Result<Vec<String>> {
    check_one_each(labels)?;
    let is_number = |(label, _): &&(&Label, Location)| number(&label.text).is_some();
    let first_name = labels.iter().find(|label| !is_number(label));
    let classes = match (labels.iter().find(is_number), first_name) {
        (Some((number, number_at)), Some((name, name_at))) => {
            let cause = format!(
                "the labels mix numbers and names: `{}` at {number_at}, and `{:.60}` at {name_at}",
                number.text, name.text
            );
            return Err(Error::input(cause, format!("fix the rows, {NAME_THEM}")));
        }
        (Some(_), None) => numbered_classes(labels)?,
        (None, _) => {
            let names: BTreeSet<&String> = labels.iter().map(|(label, _)| &label.text).collect();
            names.into_iter().cloned().collect()
        }
    };
    if rows >= MIN_ROWS_OF_IDS && classes.len() * 10 >= rows * 9 {
        let cause = format!("the {rows} rows have {} different labels", classes.len());
        return Err(not_classes(cause).at(labels[0].1.file.display()));
    }
    if first_name.is_some() {
        check_spellings(labels)?;
    }
    Ok(classes)
}

/// The tags that occur, in sorted order. Those `of_words` need names, and have `O` first.
pub fn discover_tags(labels: &Labels, of_words: bool) -> Result<Vec<String>> {
    if let Some((label, location)) = labels.first()
        && labels.iter().all(|(label, _)| number(&label.text).is_some())
    {
        if !of_words {
            return numbered_classes(labels);
        }
        let cause =
            format!("the tags are numbers, such as {}, which do not say where an entity begins", label.text);
        let hint = "name them in their order under [data], as in: labels = [\"O\", \"B-PER\", \"I-PER\"]";
        return Err(Error::input(cause, hint).at(location));
    }
    if let Some((_, location)) = labels.iter().find(|(label, _)| of_words && label.text == "0") {
        let hint = format!("a word outside all entities has the letter `O`; fix the row, {NAME_THEM}");
        return Err(Error::input("a tag is the digit `0`", hint).at(location));
    }
    check_spellings(labels)?;
    let names: BTreeSet<&String> = labels.iter().map(|(label, _)| &label.text).collect();
    let mut names = Vec::from_iter(names.into_iter().cloned());
    names.sort_by_key(|name| !(of_words && name == "O"));
    Ok(names)
}

fn numbered_classes(labels: &Labels) -> Result<Vec<String>> {
    let mut firsts = BTreeMap::new();
    for (label, location) in labels {
        let Some(number) = whole_number(&label.text) else {
            let cause = format!("the label {} is not a whole number, so it looks like a score", label.text);
            let hint = format!(
                "to predict scores, set `train.task` to \"regress\"; or else round them to classes, {NAME_THEM}"
            );
            return Err(Error::input(cause, hint).at(location));
        };
        firsts.entry(number).or_insert((&label.text, location));
    }
    if let Some((lowest, (_, location))) = firsts.first_key_value()
        && UNLABELLED.contains(lowest)
        && firsts.keys().nth(1) == Some(&0)
    {
        let cause = format!("the label {lowest} usually marks a row that has no label");
        return Err(Error::input(cause, format!("remove such rows, {NAME_THEM}")).at(location));
    }
    let are_indices = firsts.keys().copied().eq(0..firsts.len() as i128);
    // A code such as 01067 keeps its zeros.
    let name = |(number, (text, _)): (i128, (&String, _))| {
        let is_code = !are_indices && text.bytes().all(|byte| byte.is_ascii_digit());
        if is_code { text.clone() } else { number.to_string() }
    };
    Ok(firsts.into_iter().map(name).collect())
}

fn parts<'a>(text: &'a str, separators: &[char]) -> Vec<&'a str> {
    text.split(separators).map(str::trim).filter(|part| !part.is_empty()).collect()
}

/// Refuses lists and tags, each combination of which would be a class.
fn check_one_each(labels: &Labels) -> Result<()> {
    let names: HashSet<&str> = labels.iter().map(|(label, _)| label.text.as_str()).collect();
    let first_parts: HashSet<&str> =
        names.iter().filter_map(|name| parts(name, &LIST_SEPARATORS).first().copied()).collect();
    let are_tags = |text: &str| {
        // In a path such as `sports|tennis`, a later part never comes first in another label.
        let listed = parts(text, &LIST_SEPARATORS);
        if listed.iter().skip(1).any(|part| first_parts.contains(part) && *part != listed[0]) {
            return true;
        }
        let extends_a_label =
            text.split_once(',').is_some_and(|(first, rest)| names.contains(first) && !rest.starts_with(' '));
        let words = parts(text, &WORD_SEPARATORS);
        extends_a_label || (words.len() > 1 && words.iter().all(|word| names.contains(word)))
    };
    for (Label { text, .. }, location) in labels {
        if unwrapped(&Value::from(text.as_str())).is_array() {
            return Err(several_labels(format!("the label `{text:.60}` is a list")).at(location));
        }
        if are_tags(text) {
            return Err(several_labels(format!("the label `{text:.60}` joins several tags")).at(location));
        }
    }
    Ok(())
}

/// Refuses names that differ only in case, in a final period or in their Unicode form: they would be two classes.
fn check_spellings(labels: &Labels) -> Result<()> {
    let mut firsts = HashMap::new();
    for (label, location) in labels {
        let plain = NormalizedString::from(label.text.trim_end_matches('.')).nfkc().get().to_lowercase();
        let (first, first_at) = *firsts.entry(plain).or_insert((&label.text, location));
        if *first != label.text {
            let cause = format!("the label {:?} is spelt {first:?} at {first_at}", label.text);
            return Err(Error::input(cause, format!("spell it one way, {NAME_THEM}")).at(location));
        }
    }
    Ok(())
}

/// Finds labels among the classes.
pub struct Classes<'a> {
    names: &'a [String],
    by_name: HashMap<&'a str, u32>,
    by_number: HashMap<i128, u32>,
    /// If a class is named by a numeral, a number could mean two classes. It is then taken as a name.
    has_numerals: bool,
    /// Whether `data.labels` lists them. A tokenized row's number is then an index, whatever their names.
    are_listed: bool,
    are_plain_numbers: bool,
}

impl<'a> Classes<'a> {
    pub fn new(names: &'a [String], are_listed: bool) -> Self {
        let numbered = names.iter().zip(0..).filter_map(|(name, index)| Some((whole_number(name)?, index)));
        Self {
            names,
            by_name: names.iter().map(String::as_str).zip(0..).collect(),
            by_number: numbered.collect(),
            has_numerals: names.iter().any(|name| number(name).is_some()),
            are_listed,
            are_plain_numbers: names.iter().all(|name| plain_number(name).is_some()),
        }
    }

    fn is_number_an_index(&self, is_of_tokenized_row: bool) -> bool {
        !self.has_numerals || (is_of_tokenized_row && self.are_listed)
    }

    pub fn index_of(&self, label: &Label) -> Result<u32> {
        let named = self.by_name.get(label.text.as_str()).copied();
        let found = match whole_number(&label.text) {
            Some(number) if self.is_number_an_index(label.is_of_tokenized_row) => {
                u32::try_from(number).ok().filter(|index| (*index as usize) < self.names.len())
            }
            Some(number) => named.or_else(|| self.by_number.get(&number).copied()),
            None => named,
        };
        found.ok_or_else(|| {
            let cause =
                format!("the label `{}` is not one of the classes {:.300}", label.text, quoted(self.names));
            Error::input(cause, "fix or remove the row; the classes are those of training, or `data.labels`")
        })
    }

    /// The label by which a tokenized row names a class.
    pub fn tokenized_label(&self, index: u32) -> Value {
        if self.is_number_an_index(true) { index.into() } else { self.label(index as usize) }
    }

    /// A class as JSON: a number where all classes are plain whole numbers, and else its name.
    pub fn label(&self, index: usize) -> Value {
        let name = &self.names[index];
        match plain_number(name) {
            Some(number) if self.are_plain_numbers => number.into(),
            _ => name.as_str().into(),
        }
    }
}

/// The number that prints as `name`, if there is one.
fn plain_number(name: &str) -> Option<i64> {
    name.parse().ok().filter(|number: &i64| number.to_string() == name)
}
