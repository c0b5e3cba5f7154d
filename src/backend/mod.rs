//! Kernels and device memory.

pub mod cpu;
pub mod cuda;
