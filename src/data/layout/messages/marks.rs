//! The marks by which a message says whether it is to be trained.

use super::reading::Reading;
use crate::data::layout::fields::{as_flag, wrong_value};
use crate::data::layout::keys::{Entry, Keys, disagreement, ignoring, is_among, is_empty};
use crate::data::layout::names::{MASK_MARKS, TRAIN_MARKS, WEIGHT_MARKS};
use crate::error::{Error, Result};

/// Axolotl's keys for training some characters of a turn.
const SPAN_MARKS: [&str; 2] = ["train_detail", "training_detail"];

/// Whether the marks among `keys` have a turn of `role` trained. It is `None` where there are none.
pub fn take_marks(keys: &mut Keys, role: &str, reading: Reading) -> Result<Option<bool>> {
    if let Some(spans) = keys.take_all(&SPAN_MARKS).iter().find(|spans| !is_empty(&spans.value)) {
        let cause =
            format!("`{}` marks pieces of a turn, but a turn is trained whole or not at all", spans.place);
        let hint =
            format!("mark the turn with `weight`, or give tokenized rows, or {}", ignoring(spans.key()));
        return Err(Error::input(cause, hint));
    }
    let mut marks = Vec::new();
    for names in [&WEIGHT_MARKS[..], &TRAIN_MARKS, &MASK_MARKS] {
        marks.extend(keys.take_all(names).into_iter().filter(|mark| !is_empty(&mark.value)));
    }
    let Some(first) = marks.first() else { return Ok(None) };
    let is_trained = asks_to_train(first)?;
    for other in &marks[1..] {
        if asks_to_train(other)? != is_trained {
            return Err(disagreement(&first.place, &other.place));
        }
    }
    if is_trained && role != "assistant" && reading.trains_only_answers {
        let cause =
            format!("`{}` asks to train a turn of the {role}, but only answers are trained", first.place);
        let hint = "remove the mark from such turns, or train every turn with `data.train_on = \"all\"`";
        return Err(Error::input(cause, hint));
    }
    Ok(Some(is_trained))
}

fn asks_to_train(mark: &Entry) -> Result<bool> {
    let Some(flag) = as_flag(&mark.value) else {
        let hint =
            format!("a turn is trained fully or not at all; round the mark, or {}", ignoring(mark.key()));
        return Err(wrong_value(&mark.place, Some(&mark.value), "0 or 1").with_hint(hint));
    };
    Ok(flag != is_among(mark.key(), &MASK_MARKS))
}
