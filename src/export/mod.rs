//! Jobs that turn an adapter into something to deploy.

mod config;
mod merge;
mod merged;
pub mod verify;

pub use self::merge::merge;
pub use self::merged::MergeBase;
