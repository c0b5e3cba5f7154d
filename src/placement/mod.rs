//! Which device holds each part of a model, and how micro-batches overlap across devices.

mod balance;
mod device_map;
pub mod devices;
mod pipeline;
mod replica;

pub use self::balance::{Candidate, MemoryEstimate, balance};
#[cfg(test)]
pub use self::device_map::OUTER_PARTS;
pub use self::device_map::{Layout, describe_all, matching_parts};
pub use self::pipeline::{Direction, PipelineSlot, most_in_flight};
pub use self::replica::{LocalRank, Placement};
