//! A classifier's label, as a row gives it.

use std::fmt::Display;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::fields::{as_number, unwrapped, wrong_value};
use crate::data::source::Columns;
use crate::error::{Error, Result, quoted};

/// A column with more values than this holds ids or amounts.
pub const MAX_CLASSES: u32 = 100_000;
pub const NAME_THEM: &str = "or list all labels as names in `data.labels`";
/// The square of a larger number would overflow a gradient's norm.
const MAX_NUMBER: f64 = 1e15;
/// Up to here, an `f64` holds every whole number.
const MAX_EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Label {
    /// Tables hold numbers as text, so `1`, `1.0` and `"1"` are one label.
    pub(super) text: String,
    pub(super) is_of_tokenized_row: bool,
}

impl Label {
    pub(super) fn new(text: String, is_of_tokenized_row: bool) -> Self {
        Self { text, is_of_tokenized_row }
    }

    pub fn read(columns: &Columns, name: &str, is_of_tokenized_row: bool) -> Result<Self> {
        let text = match columns.get(name) {
            Some(Value::String(text)) if !text.trim().is_empty() => text.trim().to_owned(),
            Some(value @ (Value::Number(_) | Value::Bool(_))) => value.to_string(),
            Some(Value::Array(_)) => return Err(several_labels(format!("`{name}` is a list"))),
            None => return Err(missing_label(columns, name)),
            other => return Err(wrong_value(name, other, "a label's number or name")),
        };
        Ok(Self { text, is_of_tokenized_row })
    }

    pub fn checksum(&self) -> u64 {
        let index = whole_number(&self.text).filter(|number| (0..i128::from(MAX_CLASSES)).contains(number));
        index.map_or_else(|| xxhash_rust::xxh3::xxh3_64(self.text.as_bytes()), |index| index as u64)
    }
}

pub(super) fn missing_label(columns: &Columns, name: &str) -> Error {
    let cause = format!("there is no label `{name}` among the columns {}", quoted(columns.keys()));
    Error::input(cause, "name the label's column in `data.label`")
}

/// The number that a regression is to give.
pub fn read_number(columns: &Columns, name: &str) -> Result<f32> {
    let given = columns.get(name).ok_or_else(|| missing_label(columns, name))?;
    if let Some(number) = as_number(given).filter(|number| number.abs() < MAX_NUMBER) {
        return Ok(number as f32);
    }
    let error = wrong_value(name, Some(given), &format!("a number within ±{MAX_NUMBER:e}"));
    let is_name = |text: &str| text.chars().any(char::is_alphabetic) && text.trim().parse::<f64>().is_err();
    Err(match &*unwrapped(given) {
        Value::Array(_) => error.with_hint("for a list of tags, set `train.task` to \"multi_label\""),
        Value::String(text) if is_name(text) => {
            error.with_hint("fix or remove the row; for names, set `train.task` to \"classify\"")
        }
        _ => error,
    })
}

pub fn number(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite())
}

pub fn whole_number(text: &str) -> Option<i128> {
    let is_whole = |number: &f64| number.fract() == 0.0 && number.abs() <= MAX_EXACT;
    text.parse().ok().or_else(|| number(text).filter(is_whole).map(|number| number as i128))
}

pub fn several_labels(cause: impl Display) -> Error {
    Error::input(
        format!("{cause}, but \"classify\" gives each row one class"),
        "for several labels a row, set `train.task` to \"multi_label\"; or else keep one label for each row, or \
         list each combination as a class in `data.labels`",
    )
}

/// The error for a column in which hardly any value repeats.
pub fn not_classes(cause: impl Display) -> Error {
    Error::input(
        format!("{cause}, so they look like ids, amounts or free text, and not like classes"),
        format!(
            "name the label's column in `data.label`, {NAME_THEM}; text is written by the task \"sft\", and amounts \
             are predicted by \"regress\""
        ),
    )
}
