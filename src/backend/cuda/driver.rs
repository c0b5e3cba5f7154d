//! What the kernels need of a GPU. A real card provides it, and so does the emulator.

use std::ops::DerefMut;

use candle_core::{Device, Tensor};

use crate::error::Result;

#[derive(Debug, Clone, serde::Serialize)]
pub struct GpuInfo {
    pub name: String,
    /// The same in every process.
    pub uuid: String,
    /// The compute capability times ten: 90 for an H100.
    pub capability: u32,
    pub total_bytes: usize,
    /// When the card was opened.
    pub free_bytes: usize,
    /// The most that one block can have.
    pub shared_bytes: usize,
}

/// A kernel's argument. Tensors are contiguous.
#[derive(Debug, Clone, Copy)]
pub enum Argument<'a> {
    Memory(&'a Tensor),
    Null,
    Int(i32),
    Long(i64),
    Word(u32),
    Real(f32),
}

impl Argument<'_> {
    /// Its bytes, in the low end of a word.
    pub fn bits(self, driver: &dyn Driver) -> Result<u64> {
        Ok(match self {
            Self::Memory(tensor) => driver.address(tensor)?,
            Self::Null => 0,
            Self::Int(value) => value.cast_unsigned().into(),
            Self::Long(value) => value.cast_unsigned(),
            Self::Word(value) => value.into(),
            Self::Real(value) => value.to_bits().into(),
        })
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Geometry {
    pub grid: [u32; 3],
    pub threads: u32,
    pub shared_bytes: u32,
}

/// `c = alpha × op(a) · op(b) + beta × c` as cuBLAS states it: by columns, summed in f32.
pub struct Gemm<'a> {
    /// m, n and k.
    pub sizes: [i32; 3],
    pub a: Factor<'a>,
    pub b: Factor<'a>,
    /// Its columns are m apart.
    pub c: &'a Tensor,
    pub alpha: f32,
    pub beta: f32,
}

pub struct Factor<'a> {
    pub tensor: &'a Tensor,
    pub transposed: bool,
    /// The distance between its stored columns.
    pub leading: i32,
}

/// Host memory that the card can reach while the host goes on.
pub type PinnedBytes = Box<dyn DerefMut<Target = [u8]> + Send>;

/// A point in the card's queue of work.
pub trait Fence: Send {
    fn is_passed(&self) -> bool;
    fn wait(&self) -> Result<()>;
}

pub trait Module: Send + Sync {
    fn launch(
        &self,
        driver: &dyn Driver,
        kernel: &str,
        geometry: Geometry,
        arguments: &[Argument],
    ) -> Result<()>;
}

/// One card's link to the others of a ring.
pub trait Communicator {
    /// Queues replacing each f32 tensor by its sum over the ring.
    fn sum(&self, driver: &dyn Driver, tensors: &[&Tensor]) -> Result<()>;
}

/// All work goes into one queue, which candle's operations on `device` share, and runs in order.
pub trait Driver: Send + Sync {
    fn card(&self) -> &GpuInfo;
    fn device(&self) -> &Device;
    fn load(&self, program: &super::program::Program) -> Result<Box<dyn Module>>;
    fn address(&self, tensor: &Tensor) -> Result<u64>;
    fn gemm(&self, gemm: &Gemm) -> Result<()>;
    fn clear(&self, tensor: &Tensor) -> Result<()>;
    fn require_nccl(&self) -> Result<()>;
    fn new_ring_id(&self) -> Result<Vec<u8>>;
    fn join_ring(&self, id: &[u8], rank: usize, size: usize) -> Result<Box<dyn Communicator>>;
    /// Aligned for any number, with any contents.
    fn pin(&self, len: usize) -> Result<PinnedBytes>;

    /// Queues a copy of equal sizes.
    ///
    /// # Safety
    /// `from` must stay allocated and unchanged until the fence is passed.
    unsafe fn send(&self, from: &[u8], to: &Tensor) -> Result<Box<dyn Fence>>;

    /// Queues a copy of equal sizes.
    ///
    /// # Safety
    /// `to` must stay allocated, and the host must not touch it, until the fence is passed.
    unsafe fn fetch(&self, from: &Tensor, to: &mut [u8]) -> Result<Box<dyn Fence>>;
}
