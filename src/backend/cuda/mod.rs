//! CUDA kernels: their sources, and the host code that computes their launches.
//!
//! Nothing here waits for the card, except to read a result. Only `card.rs`, `nvrtc.rs` and `nccl.rs` need
//! the CUDA toolkit.

pub mod adamw;
pub mod attention;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod card;
#[allow(unsafe_code)]
#[cfg_attr(not(any(feature = "cuda", feature = "emulator")), allow(dead_code))]
mod driver;
#[cfg(all(feature = "emulator", not(feature = "cuda")))]
#[allow(unsafe_code)]
mod emulator;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod nccl;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod nvrtc;
#[allow(unsafe_code)]
mod pinned;
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
mod program;
mod rowwise;
pub mod survey;
mod weights;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{DType, Device, Tensor};

#[cfg(feature = "cuda")]
use self::card as backend;
use self::driver::{Argument, Driver, Factor, Gemm, Geometry, Module};
pub use self::driver::{Communicator, GpuInfo};
#[cfg(all(feature = "emulator", not(feature = "cuda")))]
use self::emulator as backend;
pub use self::pinned::Pinned;
use self::program::{File, Program};
pub use self::weights::FourBit;
use crate::error::{Error, Result};

#[cfg(not(any(feature = "cuda", feature = "emulator")))]
mod backend {
    use super::{Driver, Error, Result};

    fn absent() -> Error {
        Error::input("this build of peft has no CUDA support", super::HOW_TO_BUILD)
    }

    pub fn count() -> Result<usize> {
        Err(absent())
    }

    pub fn open(_: usize) -> Result<Box<dyn Driver>> {
        Err(absent())
    }

    pub fn versions() -> Vec<(&'static str, String)> {
        Vec::new()
    }
}

pub use self::backend::{count, versions};

pub const IS_BUILT: bool = cfg!(any(feature = "cuda", feature = "emulator"));
pub const HOW_TO_BUILD: &str =
    "install the CUDA toolkit, then run `cargo install --path . --features cuda` in peft's source";

const WARP: usize = 32;

/// One card, and the kernels compiled for it so far.
pub struct Gpu {
    driver: Box<dyn Driver>,
    modules: Mutex<HashMap<Program, Arc<dyn Module>>>,
    staging: pinned::Pool,
}

impl Gpu {
    pub fn open(index: usize) -> Result<Self> {
        Ok(Self {
            driver: backend::open(index)?,
            modules: Mutex::default(),
            staging: pinned::Pool::default(),
        })
    }

    pub fn card(&self) -> &GpuInfo {
        self.driver.card()
    }

    pub fn device(&self) -> &Device {
        self.driver.device()
    }

    pub fn has_bf16(&self) -> bool {
        self.card().capability >= 80
    }

    pub fn clear(&self, tensor: &Tensor) -> Result<()> {
        self.driver.clear(tensor)
    }

    pub fn require_nccl(&self) -> Result<()> {
        self.driver.require_nccl()
    }

    pub fn new_ring_id(&self) -> Result<Vec<u8>> {
        self.driver.new_ring_id()
    }

    pub fn join_ring(&self, id: &[u8], rank: usize, size: usize) -> Result<Box<dyn Communicator>> {
        self.driver.join_ring(id, rank, size)
    }

    pub fn sum_in_ring(&self, ring: &dyn Communicator, tensors: &[&Tensor]) -> Result<()> {
        ring.sum(&*self.driver, tensors)
    }

    /// `out = scale × left · right`, or with `add` that is added to it. A factor's flag transposes it.
    pub fn multiply(
        &self,
        out: &Tensor,
        add: bool,
        [left, right]: [(&Tensor, bool); 2],
        scale: f32,
    ) -> Result<()> {
        let shape = |(tensor, transposed): (&Tensor, bool)| {
            tensor.dims2().map(|(rows, cols)| if transposed { [cols, rows] } else { [rows, cols] })
        };
        let ([rows, depth], [right_depth, cols]) = (shape(left)?, shape(right)?);
        if depth != right_depth || out.dims() != [rows, cols] {
            return Err(Error::failure("the factors of a product do not fit"));
        }
        if rows * cols * depth == 0 {
            return if add { Ok(()) } else { self.clear(out) };
        }
        fn factor((tensor, transposed): (&Tensor, bool)) -> Result<Factor<'_>> {
            Ok(Factor { tensor, transposed, leading: int(tensor.dim(1)?)? })
        }
        // Read by columns, every matrix is its transpose, and outᵀ = rightᵀ · leftᵀ.
        self.driver.gemm(&Gemm {
            sizes: [int(cols)?, int(rows)?, int(depth)?],
            a: factor(right)?,
            b: factor(left)?,
            c: out,
            alpha: scale,
            beta: if add { 1.0 } else { 0.0 },
        })
    }

    fn launch(
        &self,
        (file, dtype): (File, DType),
        kernel: &str,
        at: Geometry,
        arguments: &[Argument],
    ) -> Result<()> {
        if at.grid.contains(&0) {
            return Ok(());
        }
        let program = Program { file, dtype };
        let mut modules = self.modules.lock().unwrap_or_else(PoisonError::into_inner);
        let module = match modules.get(&program) {
            Some(module) => module.clone(),
            None => modules.entry(program).or_insert(self.driver.load(&program)?.into()).clone(),
        };
        drop(modules);
        module
            .launch(&*self.driver, kernel, at, arguments)
            .map_err(|error| error.at(format!("the kernel `{kernel}`")))
    }
}

fn int(size: usize) -> Result<i32> {
    size.try_into().map_err(|_| Error::failure(format!("{size} is too large for a CUDA kernel")))
}

fn size(size: usize) -> Result<Argument<'static>> {
    int(size).map(Argument::Int)
}

impl<'a> From<&'a Tensor> for Argument<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::Memory(tensor)
    }
}

impl<'a> From<Option<&'a Tensor>> for Argument<'a> {
    fn from(tensor: Option<&'a Tensor>) -> Self {
        tensor.map_or(Self::Null, Self::Memory)
    }
}

impl Geometry {
    /// `count` blocks of enough whole warps for `threads`, with the shared memory that `across_block` takes.
    fn blocks(count: usize, threads: usize) -> Result<Self> {
        let threads = threads.max(1).next_multiple_of(WARP);
        let shared_bytes = (threads / WARP * size_of::<f32>()) as u32;
        Ok(Self { grid: [int(count)? as u32, 1, 1], threads: threads as u32, shared_bytes })
    }

    /// A block for each row, whose threads loop over its `units` of work.
    fn rows(rows: usize, units: usize) -> Result<Self> {
        Self::blocks(rows, units.min(MAX_ROW_THREADS))
    }
}

pub const MAX_ROW_THREADS: usize = 256;
