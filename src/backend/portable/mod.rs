//! Each operation as plain candle operations in f32, on the host.
//!
//! With candle's autograd they are the reference for every kernel, and they stand in for a kernel that is
//! missing or faulty. They avoid candle's fused operations, which drop gradients without an error.

mod attention;
mod pages;
mod recurrence;
mod routing;
mod rows;
mod weights;

pub use attention::attention;
pub use pages::{store_keys, stored_keys};
pub use recurrence::{convolve, delta_rule, delta_rule_backward};
pub use routing::weigh;
pub use rows::{
    activation, divergence, drop_out, gated, mix_rows, normalize, rotate, squash, target_log_probs,
};
pub use weights::{expand_four_bit, expand_ggml, expand_int8, expand_peaks};
