//! The embedding, the blocks and the head.

pub mod block;
pub mod embedding;
pub mod head;
