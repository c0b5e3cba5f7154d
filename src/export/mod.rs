//! Jobs that turn an adapter into something to deploy.

mod config;
mod merge;

pub use merge::{MergeBase, merge};
