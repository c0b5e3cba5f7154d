//! Generation's operations. They have no backward pass.
//!
//! With a CPU's or a GPU's kernels, a token's results have the same bits whatever else is in its batch, and however
//! its text was split into passes.

mod attention;
mod linear;
mod matmul;
mod sampling;

pub use self::attention::KvPages;
pub use self::linear::Decoding;
pub(super) use self::matmul::{Layer, multiply};
pub use self::sampling::sample;
