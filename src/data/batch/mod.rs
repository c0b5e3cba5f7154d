//! A data set's rows to batches: their order, packing, and the model's input.

mod build;
mod dataset;
mod heads;
mod order;
mod packs;
mod question;

pub use self::build::{Batch, JOIN_TOKENS, micro_batches};
pub use self::dataset::{Dataset, Sample};
pub use self::order::{Cursor, Order, shard_groups, shard_rows};
pub use self::packs::Packs;
pub use self::question::{Question, scored_text};
