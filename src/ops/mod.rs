//! Each operation's forward and backward pass, on values that know their device.
//!
//! An operation has a portable form of plain candle operations, differentiated by candle itself, and
//! fused forms with a backward pass written by hand. `check` holds the fused forms to the portable one.

mod adamw;
mod arrange;
mod attention;
pub mod check;
mod dense;
mod device;
mod dora;
mod log_probs;
mod memory;
mod paged_state;
mod portable;
mod matmul;
mod profile;
mod project;
mod ring;
mod rowwise;
mod tables;
mod tape;
#[cfg(test)]
mod tests;
mod transfer;
mod value;
mod weight;

pub use adamw::AdamW;
pub use arrange::{Squash, mask_rows, mean_rows, reshape, split_columns, squash};
pub use attention::attend;
pub use dense::{Dense, dense};
pub use device::{Backend, Device, Operation};
pub use dora::Magnitude;
pub use log_probs::{head_bytes, logits, target_log_probs};
pub use profile::{Profile, Spent, Work};
pub use project::{Lora, Projection, project, project_onto};
pub use ring::Ring;
pub use rowwise::{
    Normalizer, RopeTables, activate, add, dropout, normalize, rotate, scale_rows, select_rows,
};
pub use tables::{TrainedEmbedding, TrainedHead};
pub use tape::{Deferred, Recording, Tape, Var};
pub use transfer::Transfer;
pub use value::{Parameter, Value};
pub use weight::{Format, Packed, Weight};
