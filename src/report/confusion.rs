//! A classifier's confusion matrix.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::heat::{Cell, Heat};
use crate::files;
use crate::run::LABELS_FILE;

const MOST_LABELS: usize = 20;

#[derive(Serialize)]
pub struct Confusion {
    heat: Heat,
    /// If it has fewer rows, they are those with the most mistakes.
    labels: usize,
}

/// How many rows have each pair of a true and a predicted label.
type Counts = BTreeMap<(usize, usize), f64>;

/// A cell of a matrix that is too large to be written whole.
#[derive(Deserialize)]
struct ListedCell {
    label: usize,
    predicted: usize,
    rows: f64,
}

/// The counts of a matrix in either form, and the number of labels if it shows that.
fn read_counts(matrix: &Value) -> Option<(Counts, Option<usize>)> {
    if matrix[0].is_object() {
        let cells = Vec::<ListedCell>::deserialize(matrix).ok()?;
        return Some((
            cells.into_iter().map(|cell| ((cell.label, cell.predicted), cell.rows)).collect(),
            None,
        ));
    }
    let matrix = Vec::<Vec<f64>>::deserialize(matrix).ok()?;
    if matrix.iter().any(|row| row.len() != matrix.len()) {
        return None;
    }
    let mut counts = Counts::new();
    for (truth, row) in matrix.iter().enumerate() {
        let cells = row.iter().enumerate().filter(|(guess, rows)| **rows > 0.0 || *guess == truth);
        counts.extend(cells.map(|(guess, rows)| ((truth, guess), *rows)));
    }
    Some((counts, Some(matrix.len())))
}

impl Confusion {
    /// The labels have numbers for names until an adapter is saved in `folder`.
    pub fn of(matrix: &Value, folder: Option<&Path>) -> Option<Self> {
        let (counts, matrix_labels) = read_counts(matrix)?;
        let mut totals = BTreeMap::<usize, f64>::new();
        for (&(truth, guess), rows) in &counts {
            *totals.entry(truth).or_default() += rows;
            totals.entry(guess).or_default();
        }
        let highest = *totals.keys().last()?;
        let names = folder.and_then(|folder| files::read_json::<Vec<String>>(&folder.join(LABELS_FILE)).ok());
        let names =
            names.filter(|names| matrix_labels.map_or(highest < names.len(), |len| len == names.len()));
        let labels = names.as_ref().map_or(totals.len(), Vec::len);
        let name_of = |label: usize| names.as_ref().map_or(label.to_string(), |names| names[label].clone());

        let count_of = |truth: usize, guess: usize| counts.get(&(truth, guess)).copied().unwrap_or(0.0);
        let mut shown: Vec<usize> = totals.keys().copied().collect();
        shown.sort_by_cached_key(|label| Reverse((totals[label] - count_of(*label, *label)) as u64));
        shown.truncate(MOST_LABELS);
        shown.sort_unstable();
        let row = |truth: &usize| {
            let total = totals[truth];
            let cells = shown.iter().map(|guess| count_of(*truth, *guess)).map(|count| Cell {
                text: count.to_string(),
                tip: format!("{count} of {total} rows"),
                shade: (count > 0.0).then(|| count / total),
                ..Cell::default()
            });
            (name_of(*truth), cells.collect())
        };
        let heat = Heat {
            row_title: "true".to_owned(),
            column_title: "predicted".to_owned(),
            columns: shown.iter().map(|label| name_of(*label)).collect(),
            rows: shown.iter().map(row).collect(),
        };
        Some(Self { heat, labels })
    }
}
