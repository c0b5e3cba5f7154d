//! Jobs that turn an adapter into something to deploy.

pub mod combine;
mod compatibility;
mod config;
mod file_names;
pub mod gguf;
mod merge;
mod merged;
mod output;
pub mod verify;

pub use self::merge::merge;
pub use self::merged::MergeBase;
