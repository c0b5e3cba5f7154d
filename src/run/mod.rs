//! A run folder's files, as plain data. Nothing here trains.

pub mod best;
pub mod bundle;
pub mod checkpoint;
pub mod folder;
pub mod load;
pub mod loss_scale;
pub mod metrics;
pub mod milestone;
mod model_card;
mod names;
mod progress;
mod provenance;
pub mod report_inputs;
pub mod save;

pub use self::best::Merit;
pub use self::folder::Existing;
pub use self::names::{HTML_FILE, LABELS_FILE, METRICS_FILE, PROMPTING_FILE, RECIPE_FILE, SUMMARY_FILE};
pub use self::progress::Progress;
pub use self::provenance::Provenance;
