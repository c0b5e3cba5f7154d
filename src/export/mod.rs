//! Jobs that turn an adapter into something to deploy.

mod config;
mod file_names;
pub mod gguf;
mod merge;
mod merged;
pub mod verify;

pub use self::merge::merge;
pub use self::merged::MergeBase;
