//! Turns each call of a kernel into its program, its geometry and its arguments. Nothing here waits for the GPU,
//! except to read a result.

pub mod adamw;
pub mod attention;
pub mod decoding;
pub mod elements;
pub mod experts;
pub mod heads;
pub mod matmul;
mod piece;
mod record;
pub mod recurrence;
pub mod rows;
pub mod weights;
