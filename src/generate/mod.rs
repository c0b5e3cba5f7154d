//! Text generation: the KV cache, sampling, and answers to prompts.

mod generation;
mod generator;
mod kv_cache;
mod sampling;

#[cfg(test)]
pub use self::generation::Generation;
pub use self::generator::{Answer, Generator};
pub use self::sampling::{Sampling, likeliest};
