//! Many trials of one recipe, trained in turn or side by side, and compared.

mod checker;
mod comparability;
mod devices;
mod folder;
mod halving;
mod manifest;
mod record;
mod results;
mod state;
mod trial;
mod worker;

pub use self::results::{CSV_FILE, winner_or_self};
pub use self::state::Sweep;
pub use self::worker::work;
