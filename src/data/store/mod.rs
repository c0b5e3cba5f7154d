//! Tokenized rows, in memory or in the cache on disk.

pub mod cache;
mod examples;
mod format;
mod record;

pub use self::examples::Examples;
pub use self::format::{Entry, Summary, Writer};
