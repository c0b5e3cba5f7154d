//! Text generation in batches: the KV cache's slots, sampling, and answers to prompts.

mod engine;
mod generator;
mod pages;
mod sampling;
mod sequence;
mod text;

#[cfg(test)]
pub use self::engine::Engine;
pub use self::engine::{MOST_PASS_TOKENS, RowId};
pub use self::generator::{Answer, Generator, Progress, Request};
pub use self::sampling::{Sampling, likeliest};
