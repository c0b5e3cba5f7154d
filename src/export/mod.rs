//! Jobs that turn an adapter into something to deploy.

mod merge;

pub use merge::{MergeBase, merge};
