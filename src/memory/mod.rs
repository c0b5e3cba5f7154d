//! How much memory a run takes, and what to do when there is too little.

pub mod estimate;
pub mod host;
pub mod remedies;
