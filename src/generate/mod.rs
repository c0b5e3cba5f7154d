//! Text generation: the KV cache, sampling, and answers to prompts.

mod generation;
mod generator;
mod sampling;

pub use self::generation::Generation;
pub use self::generator::{Answer, Generator};
pub use self::sampling::{Sampling, likeliest};
