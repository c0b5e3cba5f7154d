//! Kernels and device memory.

pub mod cuda;
