//! The last layer of a base that is a classifier already, and which of its rows serve a run's classes.

use std::collections::HashMap;

use crate::adapter::{Adapter, new_classifier_weights};
use crate::config::Task;
use crate::data::labels::number;
use crate::error::{Result, quoted};
use crate::model::Base;
use peft_kernels::random::Key;

/// Of two classes, one with such a name is the one that a high score stands for.
const AFFIRMATIVE: [&str; 4] = ["true", "yes", "positive", "relevant"];

/// What becomes of the base's layer.
#[derive(Debug, PartialEq)]
enum Reuse {
    /// Its one logit becomes that of this class. The other class gets 0, so the softmax is the logit's sigmoid.
    Score(usize),
    /// Each class gets this row, or a new one.
    Rows(Vec<Option<usize>>),
}

/// Each class's place among the classes in rising order, if all are numbers.
fn ranks(classes: &[String]) -> Option<Vec<usize>> {
    let numbers: Vec<f64> = classes.iter().map(|name| number(name)).collect::<Option<_>>()?;
    let mut sorted = numbers.clone();
    sorted.sort_by(f64::total_cmp);
    Some(numbers.iter().map(|own| sorted.partition_point(|other| other < own)).collect())
}

/// The row of each class that `labels` has by name. The very same spelling wins over another letter case.
fn rows_by_name(labels: &[String], classes: &[String]) -> Vec<Option<usize>> {
    let exact: HashMap<&String, usize> = labels.iter().zip(0..).collect();
    let folded: HashMap<String, usize> = labels.iter().map(|name| name.to_lowercase()).zip(0..).collect();
    classes.iter().map(|name| exact.get(name).or(folded.get(&name.to_lowercase())).copied()).collect()
}

/// `labels` are the base's. Those that it does not name are numbered from 0.
fn reuse(labels: &[String], classes: &[String]) -> Reuse {
    let ranks = ranks(classes);
    if let ([_], [first, _]) = (labels, classes) {
        let is_first = ranks.map_or(AFFIRMATIVE.contains(&&*first.to_lowercase()), |ranks| ranks[0] == 1);
        return Reuse::Score(if is_first { 0 } else { 1 });
    }
    let is_named = labels.iter().enumerate().any(|(row, name)| *name != row.to_string());
    let by_name = if is_named { rows_by_name(labels, classes) } else { vec![None; classes.len()] };
    if labels.len() != classes.len() || !by_name.contains(&None) {
        return Reuse::Rows(by_name);
    }
    // Where one side has no names, only the order can tell which class is which.
    Reuse::Rows(match ranks {
        Some(ranks) => ranks.into_iter().map(Some).collect(),
        None if !is_named => (0..classes.len()).map(Some).collect(),
        None => by_name,
    })
}

fn announce(reuse: &Reuse, labels: &[String], classes: &[String]) {
    let rows = match reuse {
        Reuse::Score(class) => {
            let class = &classes[*class];
            return tracing::info!("the base's trained head is kept: a high score means `{class}`");
        }
        Reuse::Rows(rows) => rows,
    };
    let (kept, new): (Vec<_>, Vec<_>) = classes.iter().zip(rows).partition(|(_, row)| row.is_some());
    let known = quoted(labels);
    if new.is_empty() {
        let pairs =
            kept.iter().filter_map(|(class, row)| Some(format!("`{class}` is its `{}`", labels[(**row)?])));
        tracing::info!("the base's trained head is kept: {:.200}", pairs.collect::<Vec<_>>().join(", "));
    } else if kept.is_empty() {
        tracing::warn!(
            "the base's trained head is dropped, and a new one starts at random: its {} labels are {known:.200}, \
             and the {} classes are {:.200}. To keep it, give the rows its labels",
            labels.len(),
            classes.len(),
            quoted(classes)
        );
    } else {
        tracing::warn!(
            "the base's trained head is kept only in part: it starts at random for {:.200}, since its labels are \
             {known:.200}",
            quoted(new.iter().map(|(class, _)| class))
        );
    }
}

/// Gives the last layer of a new head its `initial_bias`, and then what it can use of the base's. `key` is the
/// adapter's.
pub fn carry_over(
    base: &Base,
    adapter: &Adapter,
    task: Task,
    classes: &[String],
    initial_bias: Option<Vec<f32>>,
    key: Key,
) -> Result<()> {
    let path = base.architecture.label_layer();
    let Some(layer) = adapter.saved(path) else { return Ok(()) };
    let [outputs, width] = layer.weight.value.shape();
    let mut bias = initial_bias.unwrap_or_else(|| vec![0.0; outputs]);
    let set_bias = |bias: &[f32]| layer.bias.as_ref().map_or(Ok(()), |own| own.value.overwrite(bias));
    set_bias(&bias)?;
    // Heads for rows and for tokens have the same names.
    if base.stored_head().is_some_and(|head| head != base.architecture.head) {
        tracing::warn!("the base's trained head is dropped: it is for another kind of task than {task}");
        return Ok(());
    }

    let weight_name = format!("{path}.weight");
    let Some(&[count, _]) = base.weights()?.files.shape(&weight_name) else { return Ok(()) };
    let Some(stored_weight) = base.floats(&weight_name, &[count, width])? else {
        tracing::warn!("the base's trained head is dropped: `{weight_name}` does not have {width} inputs");
        return Ok(());
    };
    let stored_bias = base.floats(&format!("{path}.bias"), &[count])?.unwrap_or_else(|| vec![0.0; count]);
    let labels = base.classes().filter(|labels| labels.len() == count);
    let labels = labels.unwrap_or_else(|| (0..count).map(|row| row.to_string()).collect());

    if !task.has_classes() {
        if count != 1 {
            tracing::warn!(
                "the base's trained head is dropped: it gives {count} scores, and {task} needs one"
            );
            return Ok(());
        }
        tracing::info!("the base's trained head is kept");
        layer.weight.value.overwrite(&stored_weight)?;
        return set_bias(&stored_bias);
    }
    let reuse = match reuse(&labels, classes) {
        // One score says which of two classes a row has, and nothing of two tags.
        Reuse::Score(_) if task != Task::Classify => Reuse::Rows(vec![None; outputs]),
        reuse => reuse,
    };
    announce(&reuse, &labels, classes);

    let len = classes.len() * width;
    let (mut weight, rows) = match reuse {
        Reuse::Score(class) => (vec![0.0; len], (0..2).map(|own| (own == class).then_some(0)).collect()),
        Reuse::Rows(rows) => (new_classifier_weights(key, path, len), rows),
    };
    for (class, row) in rows.into_iter().enumerate() {
        if let Some(row) = row {
            weight[class * width..][..width].copy_from_slice(&stored_weight[row * width..][..width]);
            bias[class] = stored_bias[row];
        }
    }
    layer.weight.value.overwrite(&weight)?;
    set_bias(&bias)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reused(labels: &str, classes: &str) -> Reuse {
        let names = |names: &str| names.split(' ').map(str::to_owned).collect::<Vec<_>>();
        reuse(&names(labels), &names(classes))
    }

    #[test]
    fn one_logit_goes_to_the_higher_or_the_affirmative_class() {
        for (classes, class) in
            [("0 1", 1), ("1 0", 0), ("-1 1", 1), ("false true", 1), ("Yes No", 0), ("a b", 1)]
        {
            assert_eq!(reused("0", classes), Reuse::Score(class), "{classes}");
        }
        assert_eq!(reused("0", "0 1 2"), Reuse::Rows(vec![None; 3]));
    }

    #[test]
    fn rows_go_by_name_and_else_by_order() {
        for (labels, classes, rows) in [
            ("POSITIVE NEGATIVE", "negative positive", &[Some(1), Some(0)][..]),
            ("c a b", "b c", &[Some(2), Some(0)]),
            ("US us", "US us", &[Some(0), Some(1)]),
            ("bad good", "bad fair good", &[Some(0), None, Some(1)]),
            ("bad good", "good odd", &[Some(1), None]),
            ("bad good", "ham spam", &[None, None]),
            ("bad good", "1 0", &[Some(1), Some(0)]),
            ("0 1 2", "1 2 10", &[Some(0), Some(1), Some(2)]),
            ("3 2 1", "1 2 3", &[Some(2), Some(1), Some(0)]),
            ("0 1", "ham spam", &[Some(0), Some(1)]),
            ("0 1 2", "0 1", &[None, None]),
        ] {
            assert_eq!(reused(labels, classes), Reuse::Rows(rows.to_vec()), "{labels}: {classes}");
        }
    }
}
