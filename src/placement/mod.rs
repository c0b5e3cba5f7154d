//! Which device holds each part of a model, and how micro-batches overlap across devices.

pub mod device_map;
pub mod devices;
mod pipeline;
mod replica;

pub use self::device_map::{Layout, describe_all};
pub use self::pipeline::Lane;
pub use self::replica::{LocalRank, Placement};
