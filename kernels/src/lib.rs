//! The CPU kernels and the number formats of `peft`, over plain slices.
//!
//! They are a crate of their own so that they are optimized in every profile: tests then train at full speed,
//! while the rest of `peft` compiles quickly.

pub mod cpu;
mod generation;
pub mod quant;
pub mod random;
mod recurrence;
mod spec;
#[cfg(test)]
mod testing;

pub use generation::{Draw, PAGE_SLOTS, PageLayout};
pub use recurrence::{DeltaRule, Run, Runs, Tree};
pub use spec::{Activation, AdamStep, Attention, Divergence, Dropout, Norm, Router, Segment, SparseRows};
