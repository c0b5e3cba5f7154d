//! The check of a data set before step 1.

pub mod findings;
pub mod report;
