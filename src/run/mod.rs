//! A run folder's files, as plain data. Nothing here trains.

pub mod best;
pub mod bundle;
pub mod checkpoint;
pub mod combined;
pub mod folder;
pub mod guard;
pub mod head;
pub mod inherit;
pub mod load;
pub mod loss_scale;
pub mod metrics;
pub mod milestone;
mod model_card;
mod names;
pub mod origin;
mod progress;
mod provenance;
pub mod publish;
pub mod recipe;
pub mod report_inputs;
pub mod rollout;
pub mod save;
pub mod served;
pub mod space;
pub mod unrecorded;
pub mod verdict;

pub use self::best::Merit;
pub use self::guard::Existing;
pub use self::names::{
    HTML_FILE, LABELS_FILE, METRICS_FILE, PROMPTING_FILE, RECIPE_FILE, SUMMARY_FILE, SWEEP_FILE,
    TRACKERS_FILE,
};
pub use self::progress::Progress;
pub use self::provenance::Provenance;
