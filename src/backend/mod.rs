//! Kernels and device memory.
//!
//! A GPU back end is a folder that implements [`Platform`] and [`Accelerator`], and has its entry in
//! [`PLATFORMS`]. Nothing outside this module names it.

// Without a GPU back end, nothing reads the kernels' arguments.
#![cfg_attr(not(feature = "cuda"), allow(dead_code))]

mod accelerator;
mod buffer;
pub mod calls;
pub mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod decoding_calls;
mod expert_calls;
mod operation;
mod platform;
pub mod portable;
mod recurrent_calls;
mod region;
mod source;

#[cfg(test)]
pub use accelerator::Counts;
pub use accelerator::{
    Accelerator, Communicator, GpuInfo, Library, Needs, PeerCopy, PendingCopy, Staging, Tiles,
};
pub use buffer::Buffer;
pub use operation::Operation;
pub use platform::Platform;
pub use region::{Region, Submatrix};

/// The GPU back ends of this build, in the order in which `auto` prefers them.
pub const PLATFORMS: &[&dyn Platform] = &[
    #[cfg(feature = "cuda")]
    &cuda::Cuda,
];

/// The back end whose devices are called `name:N`.
pub fn platform(name: &str) -> Option<&'static dyn Platform> {
    PLATFORMS.iter().copied().find(|platform| platform.name() == name)
}
