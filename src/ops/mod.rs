//! Each operation's forward and backward pass, on values that know their place.
//!
//! An operation has a portable form of plain candle operations, differentiated by candle itself, and
//! a fused form with a backward pass written by hand. The tests hold the second to the first.

pub mod adamw;
mod attention;
mod host;
mod log_probs;
mod place;
mod portable;
mod product;
mod project;
mod rowwise;
mod tape;
#[cfg(test)]
mod tests;
mod value;
mod weight;

pub use attention::attend;
pub use log_probs::{logits, target_log_probs};
pub use place::{Form, Place};
pub use project::{Lora, Projection, project, project_onto};
pub use rowwise::{Rotation, rms_norm, rotate, scale_rows, select_rows, swiglu};
pub use tape::{Deferred, Recording, Tape, Var};
pub use value::{Parameter, Value};
pub use weight::{Format, Weight};
