//! The order of rows, packing, and batches.

pub mod build;
pub mod order;
pub mod packs;
