//! Tokenized rows, in memory or in the cache on disk.

pub mod cache;
pub mod examples;
pub mod format;
pub mod record;
