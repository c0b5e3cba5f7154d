//! A run folder's files, as plain data.

pub mod best;
pub mod bundle;
pub mod checkpoint;
pub mod folder;
pub mod loss_scale;
mod model_card;
pub mod report_inputs;

pub use self::best::Merit;
pub use self::folder::{METRICS_FILE, SUMMARY_FILE};
