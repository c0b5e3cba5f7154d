//! The check of a data set before step 1.

use std::collections::HashSet;
use std::fmt;

use indicatif::HumanCount;
use serde::{Deserialize, Serialize};

use super::findings::{NAMED, places};
use crate::data::{Dataset, Examples};

const MOST_BINS: usize = 8;
const MIN_BIN_TOKENS: usize = 4;
const BAR_WIDTH: usize = 30;

#[derive(Debug, Serialize, Deserialize)]
pub struct Check {
    pub rows: usize,
    pub tokens: u64,
    /// None of a classifier's are.
    pub trained_tokens: u64,
    /// From the shortest row's bin to the longest's.
    pub lengths: Vec<Bin>,
    pub warnings: Vec<String>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bin {
    /// Both in tokens, and both included.
    pub from: usize,
    pub to: usize,
    pub rows: usize,
}

impl Dataset {
    pub fn check(&self) -> Check {
        let lengths = || self.examples.entries().map(|entry| entry.tokens as usize);
        let (shortest, longest) = (lengths().min().unwrap_or(1), self.examples.longest().max(1));
        let width = (longest - shortest + 1).div_ceil(MOST_BINS - 1).next_power_of_two().max(MIN_BIN_TOKENS);
        let (first, last) = ((shortest - 1) / width, (longest - 1) / width);
        let mut bins: Vec<_> =
            (first..=last).map(|at| Bin { from: at * width + 1, to: (at + 1) * width, rows: 0 }).collect();
        lengths().for_each(|len| bins[(len - 1) / width - first].rows += 1);
        Check {
            rows: self.examples.len(),
            tokens: lengths().map(|len| len as u64).sum(),
            trained_tokens: self.examples.entries().map(|entry| u64::from(entry.targets)).sum(),
            lengths: bins,
            warnings: self.warnings.clone(),
        }
    }
}

impl Check {
    pub fn headline(&self) -> String {
        let trained = match self.trained_tokens {
            0 => String::new(),
            trained => format!(", {:.0}% of them trained", 100.0 * trained as f64 / self.tokens as f64),
        };
        format!("{} rows, {} tokens{trained}", HumanCount(self.rows as u64), HumanCount(self.tokens))
    }
}

/// Without the warnings, which loading has logged.
impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "data: {}\n  {:>13}  rows", self.headline(), "tokens")?;
        let most = self.lengths.iter().map(|bin| bin.rows).max().unwrap_or(0).max(1);
        self.lengths.iter().try_for_each(|Bin { from, to, rows }| {
            write!(
                f,
                "\n  {:>13}  {} {rows}",
                format!("{from}-{to}"),
                "#".repeat((rows * BAR_WIDTH).div_ceil(most))
            )
        })
    }
}

/// A sentence on the evaluation rows that are trained on too, if there are any.
pub fn overlap(train: &Examples, eval: &Examples) -> Option<String> {
    let mut unseen: HashSet<u64> = eval.entries().map(|entry| entry.hash).collect();
    for entry in train.entries() {
        unseen.remove(&entry.hash);
    }
    let seen = || eval.entries().enumerate().filter(|(_, entry)| !unseen.contains(&entry.hash));
    let count = Some(seen().count()).filter(|count| *count > 0)?;
    let places = places(seen().take(NAMED).map(|(row, _)| eval.get(row).location), count);
    Some(format!(
        "{count} of {} evaluation rows are training rows too, which flatters the result, {places}",
        eval.len()
    ))
}
