//! A data set's size, and the histogram of its rows' lengths.

use std::fmt;

use indicatif::HumanCount;
use serde::{Deserialize, Serialize};

const MOST_BINS: usize = 8;
const MIN_BIN_TOKENS: usize = 4;
const BAR_WIDTH: usize = 30;

#[derive(Debug, Serialize, Deserialize)]
pub struct Check {
    pub rows: usize,
    pub tokens: u64,
    /// This is 0 for a classifier.
    pub trained_tokens: u64,
    /// What the length limits have cut or dropped. It is not a part of `tokens`.
    #[serde(default)]
    pub lost_tokens: u64,
    /// The bins run from the shortest row to the longest.
    pub lengths: Vec<Bin>,
    pub warnings: Vec<String>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bin {
    /// Both ends are in tokens, and both are included.
    pub from: usize,
    pub to: usize,
    pub rows: usize,
}

impl Check {
    /// `lengths` gives each row's number of tokens, which is at least 1.
    pub(in crate::data) fn new<I: Iterator<Item = usize>>(
        lengths: impl Fn() -> I,
        trained_tokens: u64,
        warnings: Vec<String>,
    ) -> Self {
        let shortest = lengths().min().unwrap_or(1);
        let longest = lengths().max().unwrap_or(1);
        let width = (longest - shortest + 1).div_ceil(MOST_BINS - 1).next_power_of_two().max(MIN_BIN_TOKENS);
        let bin_of = |len: usize| (len - 1) / width;
        let mut bins: Vec<_> = (bin_of(shortest)..=bin_of(longest))
            .map(|at| Bin { from: at * width + 1, to: (at + 1) * width, rows: 0 })
            .collect();
        for len in lengths() {
            bins[bin_of(len) - bin_of(shortest)].rows += 1;
        }
        let tokens = lengths().map(|len| len as u64).sum();
        Self { rows: lengths().count(), tokens, trained_tokens, lost_tokens: 0, lengths: bins, warnings }
    }

    pub fn headline(&self) -> String {
        let size = format!("{} rows, {} tokens", HumanCount(self.rows as u64), HumanCount(self.tokens));
        let lost = HumanCount(self.lost_tokens);
        let percent = 100.0 * self.trained_tokens as f64 / (self.tokens + self.lost_tokens) as f64;
        match (self.trained_tokens, self.lost_tokens) {
            (0, 0) => size,
            (0, _) => format!("{size}, and {lost} more lost to the length limits"),
            (_, 0) => format!("{size}, {percent:.0}% of them trained"),
            // Rounding down keeps a small loss from showing as 100%.
            _ => format!(
                "{size}, and {lost} more lost to the length limits; {}% of all trained",
                percent.floor()
            ),
        }
    }
}

/// This leaves out the warnings, which loading has logged.
impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "data: {}\n  {:>13}  rows", self.headline(), "tokens")?;
        let most = self.lengths.iter().map(|bin| bin.rows).max().unwrap_or(0).max(1);
        for Bin { from, to, rows } in &self.lengths {
            let range = format!("{from}-{to}");
            let bar = "#".repeat((rows * BAR_WIDTH).div_ceil(most));
            write!(f, "\n  {range:>13}  {bar} {rows}")?;
        }
        Ok(())
    }
}
