//! A classifier's confusion matrix.

use std::cmp::Reverse;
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

impl Confusion {
    /// The labels have numbers for names until an adapter is saved in `folder`.
    pub fn of(matrix: &Value, folder: Option<&Path>) -> Option<Self> {
        let counts = Vec::<Vec<f64>>::deserialize(matrix).ok()?;
        let labels = Some(counts.len()).filter(|len| counts.iter().all(|row| row.len() == *len))?;
        let names = folder.and_then(|folder| files::read_json::<Vec<String>>(&folder.join(LABELS_FILE)).ok());
        let names = names.filter(|names| names.len() == labels);
        let names = names.unwrap_or_else(|| (0..labels).map(|label| label.to_string()).collect());

        let rows_of = |label: usize| counts[label].iter().sum::<f64>();
        let mut shown: Vec<_> = (0..labels).collect();
        shown.sort_by_cached_key(|label| Reverse((rows_of(*label) - counts[*label][*label]) as u64));
        shown.truncate(MOST_LABELS);
        shown.sort_unstable();
        let row = |truth: &usize| {
            let total = rows_of(*truth);
            let cells = shown.iter().map(|guess| counts[*truth][*guess]).map(|count| Cell {
                text: count.to_string(),
                tip: format!("{count} of {total} rows"),
                shade: (count > 0.0).then(|| count / total),
                ..Cell::default()
            });
            (names[*truth].clone(), cells.collect())
        };
        let heat = Heat {
            row_title: "true".to_owned(),
            column_title: "predicted".to_owned(),
            columns: shown.iter().map(|label| names[*label].clone()).collect(),
            rows: shown.iter().map(row).collect(),
        };
        Some(Self { heat, labels })
    }
}
