//! A classifier's labels, as rows give them, to one list of classes.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokenizers::NormalizedString;

use super::fields::wrong_value;
use crate::data::source::{Columns, Location};
use crate::error::{Error, Result, quoted};

/// A larger number is an id or an amount, and would make a head of that size.
pub const MAX_CLASSES: u32 = 100_000;
const NAME_THEM: &str = "or list all labels as names in `data.labels`";

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Label {
    /// Tables hold numbers as text, so `1`, `1.0` and `"1"` are one label.
    text: String,
    /// In a tokenized row, a number is always an index, and never a name.
    is_index: bool,
}

impl Label {
    pub fn read(columns: &Columns, name: &str, is_index: bool) -> Result<Self> {
        let text = match columns.get(name) {
            Some(Value::String(text)) if !text.trim().is_empty() => text.trim().to_owned(),
            Some(value @ (Value::Number(_) | Value::Bool(_))) => value.to_string(),
            None => {
                let cause =
                    format!("there is no label `{name}` among the columns {}", quoted(columns.keys()));
                return Err(Error::input(cause, "name the label's column in `data.label`"));
            }
            other => return Err(wrong_value(name, other, "a label's number or name")),
        };
        Ok(Self { text, is_index })
    }

    pub fn checksum(&self) -> u64 {
        self.index().map_or_else(|| xxhash_rust::xxh3::xxh3_64(self.text.as_bytes()), u64::from)
    }

    fn index(&self) -> Option<u32> {
        let is_index = |number: &f64| number.fract() == 0.0 && (0.0..f64::from(MAX_CLASSES)).contains(number);
        number(&self.text).filter(is_index).map(|number| number as u32)
    }
}

fn number(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite())
}

/// The classes that the training rows show: the numbers up to the highest, or the names in sorted order.
pub fn discover(labels: &[(&Label, &Location)]) -> Result<Vec<String>> {
    let (numbers, names): (Vec<_>, Vec<_>) =
        labels.iter().partition(|(label, _)| number(&label.text).is_some());
    if let (Some(&&(number, number_at)), Some(&&(name, name_at))) = (numbers.first(), names.first()) {
        let cause = format!(
            "the labels mix numbers and names: `{}` at {number_at}, and `{}` at {name_at}",
            number.text, name.text
        );
        return Err(Error::input(cause, format!("fix the rows, {NAME_THEM}")));
    }
    let index = |(label, location): &(&Label, &Location)| {
        let cause = || format!("the label {} is not the number of a class", label.text);
        let hint =
            || format!("count classes from 0 in whole numbers, and remove rows that have none; {NAME_THEM}");
        label.index().ok_or_else(|| Error::input(cause(), hint()).at(location))
    };
    let seen = numbers.into_iter().map(index).collect::<Result<BTreeSet<u32>>>()?;
    let Some(highest) = seen.last() else {
        check_spellings(labels)?;
        let names: BTreeSet<&String> = names.into_iter().map(|(label, _)| &label.text).collect();
        return Ok(names.into_iter().cloned().collect());
    };
    if let Some(absent) = (0..*highest).find(|index| !seen.contains(index)) {
        tracing::warn!(
            "the classes are 0 to {highest}, but no training row has the label {absent}; `data.labels` can list \
             just those that occur"
        );
    }
    Ok((0..=*highest).map(|index| index.to_string()).collect())
}

/// Refuses names that differ only in case, in a final period or in their Unicode form: they would be two classes.
fn check_spellings(labels: &[(&Label, &Location)]) -> Result<()> {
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
    indices: HashMap<&'a str, u32>,
    /// If a class is named by a numeral, a number could mean two classes. It is then taken as a name.
    has_numerals: bool,
}

impl<'a> Classes<'a> {
    pub fn new(names: &'a [String]) -> Self {
        let has_numerals = names.iter().any(|name| number(name).is_some());
        Self { names, indices: names.iter().map(String::as_str).zip(0..).collect(), has_numerals }
    }

    pub fn index_of(&self, label: &Label) -> Result<u32> {
        let named = |name: &str| self.indices.get(name).copied();
        let found = match label.index() {
            Some(index) if label.is_index || !self.has_numerals => {
                Some(index).filter(|index| (*index as usize) < self.names.len())
            }
            index => named(&label.text).or_else(|| named(&index?.to_string())),
        };
        found.ok_or_else(|| {
            let cause =
                format!("the label `{}` is not one of the classes {:.300}", label.text, quoted(self.names));
            Error::input(cause, "fix or remove the row; the classes are those of training, or `data.labels`")
        })
    }
}
