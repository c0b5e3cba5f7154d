//! The columns by which a row says that it is not to be learned like the others.

use serde_json::Value;

use super::extras::Extras;
use super::fields::{as_flag, as_number, unwrapped, wrong_value};
use super::keys::{ignoring, is_among};
use super::labels::missing_label;
use super::names::{MASK_MARKS, TRAIN_MARKS, TURN_MARKS, VERDICTS, WEIGHT_MARKS};
use crate::data::source::Columns;
use crate::error::{Error, Result};

const GOOD_WORDS: [&str; 8] =
    ["good", "right", "correct", "desirable", "accepted", "chosen", "pass", "passed"];
const BAD_WORDS: [&str; 7] = ["bad", "wrong", "incorrect", "undesirable", "rejected", "fail", "failed"];

/// Refuses a row whose marks would be passed over. Only one that `has_answer` can have a verdict on it: beside
/// plain text or tokens, a label is a class or the targets.
pub fn check_row_marks(extras: &Extras, has_answer: bool) -> Result<()> {
    let find = |names: &[&'static str], objects: &dyn Fn(&Value) -> bool| {
        extras.given(names).into_iter().find(|(_, value)| match &*unwrapped(value) {
            Value::Array(marks) => marks.iter().any(objects),
            mark => objects(mark),
        })
    };
    let is_bad = |mark: &Value| {
        let is_word = mark.as_str().is_some_and(|text| is_among(text, &BAD_WORDS));
        is_word || as_flag(mark) == Some(false) || as_number(mark).is_some_and(|number| number < 0.0)
    };
    if has_answer && let Some((name, value)) = find(&VERDICTS, &is_bad) {
        let error = refusal(name, value, "marks an answer as bad, but it would be trained like a good one");
        let hint =
            format!("{}; the task \"kto\" learns from bad answers too", error.hint().unwrap_or_default());
        return Err(error.with_hint(hint));
    }
    let weighs =
        |mark: &Value| as_flag(mark) == Some(false) || as_number(mark).is_some_and(|number| number != 1.0);
    let found = find(&WEIGHT_MARKS, &weighs)
        .or_else(|| find(&TRAIN_MARKS, &|mark| as_flag(mark) == Some(false)))
        .or_else(|| find(&MASK_MARKS, &|mark| as_flag(mark) == Some(true)));
    let is_list = |(_, value): &(_, &Value)| has_answer && unwrapped(value).is_array();
    let found = found.or_else(|| extras.given(&TURN_MARKS).into_iter().find(is_list));
    match found {
        Some((name, value)) => {
            Err(refusal(name, value, "says how much to train, but every row is trained alike"))
        }
        None => Ok(()),
    }
}

/// Whether the column `name` marks the row's answer as a good one.
pub fn read_verdict(columns: &Columns, name: &str) -> Result<bool> {
    let mark = columns.get(name).ok_or_else(|| {
        let hint = "mark each answer as true or false in `label`, or name that column in `data.label`; to learn \
                    all answers, set `train.task` to \"sft\"";
        missing_label(columns, name).with_hint(hint)
    })?;
    let word = mark.as_str().unwrap_or_default();
    let by_word =
        [(&GOOD_WORDS[..], true), (&BAD_WORDS, false)].into_iter().find(|(words, _)| is_among(word, words));
    let is_good = as_flag(mark).or(by_word.map(|(_, is_good)| is_good));
    is_good.ok_or_else(|| wrong_value(name, Some(mark), "true for a good answer, or false for a bad one"))
}

fn refusal(name: &str, value: &Value, meaning: &str) -> Error {
    let remedy = if unwrapped(value).is_array() {
        "give `\"weight\": 0` to each message that is not to be trained, or -100 to each such token's label"
    } else {
        "remove such rows, or have them left out with `data.skip_bad_rows = true`"
    };
    let cause = format!("`{name}` is {:.40}, which {meaning}", value.to_string());
    Error::input(cause, format!("{remedy}; if the column means something else, {}", ignoring(name)))
}
