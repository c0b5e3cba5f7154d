//! The check of a data set before step 1.

mod findings;
mod report;

pub use self::findings::{Finding, Findings, NAMED_ROWS, RowId, list_locations};
#[cfg(test)]
pub use self::report::Bin;
pub use self::report::Check;
