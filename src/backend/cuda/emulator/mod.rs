//! Emulated GPUs, for tests and rehearsals. The kernels' own source runs on the CPU under `source/shim.h`.
//!
//! They are stricter than a GPU, so that what would work there by luck fails here. Their memory starts as NaN, and
//! is reached only through their own addresses. They finish a copy only when the host waits.

mod gemm;
mod memory;
mod module;
mod ring;

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use self::memory::Memory;
use self::module::Compiled;
use self::ring::Rings;
use super::driver::{Driver, Fence, Gemm, Module, PinnedBytes};
use super::program::Program;
use crate::backend::accelerator::{Collectives, GpuInfo};
use crate::backend::buffer::Buffer;
use crate::backend::platform::Diagnosis;
use crate::error::Result;

/// Setting it to 1 replaces the machine's NVIDIA GPUs by the emulated ones.
const VARIABLE: &str = "PEFT_CUDA_EMULATOR";
/// The compute capability and the KiB of shared memory of an A100 and of a T4.
const GPUS: [(u32, usize); COUNT] = [(80, 163), (75, 64)];
pub const COUNT: usize = 2;
const MEMORY_BYTES: usize = 8 << 30;

pub fn is_chosen() -> bool {
    std::env::var_os(VARIABLE).is_some_and(|value| value == "1")
}

pub fn diagnose() -> Diagnosis {
    let note = format!("the GPUs are emulated on the CPU, because {VARIABLE} is set");
    Diagnosis { notes: vec![note], ..Diagnosis::default() }
}

pub fn open(index: usize) -> Arc<dyn Driver> {
    let (capability, shared_kib) = GPUS[index];
    let info = GpuInfo {
        name: "an emulated GPU".to_owned(),
        uuid: index.to_string(),
        backend: "CUDA",
        architecture: format!("sm_{capability}"),
        has_bf16: capability >= 80,
        total_bytes: MEMORY_BYTES,
        free_bytes: MEMORY_BYTES,
        libraries: Vec::new(),
    };
    let memory = Arc::new(Memory::default());
    let rings = Rings::new(memory.clone());
    Arc::new(Emulator {
        info,
        capability,
        shared_bytes: shared_kib << 10,
        memory,
        rings,
        waits: Arc::default(),
    })
}

struct Emulator {
    info: GpuInfo,
    capability: u32,
    shared_bytes: usize,
    memory: Arc<Memory>,
    rings: Rings,
    /// How often the host has waited for this GPU.
    waits: Arc<AtomicUsize>,
}

impl Emulator {
    fn fence(&self) -> Box<dyn Fence> {
        Box::new(Lagging { waits: self.waits.clone(), waits_before: self.waits.load(Ordering::Relaxed) })
    }
}

impl Driver for Emulator {
    fn info(&self) -> &GpuInfo {
        &self.info
    }

    fn shared_bytes(&self) -> usize {
        self.shared_bytes
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        self.rings.expect_no_sum_under_way()?;
        Ok(self.memory.allocate(bytes))
    }

    unsafe fn free(&self, address: u64) {
        self.memory.free(address);
    }

    fn load(&self, program: &Program) -> Result<Box<dyn Module>> {
        self.rings.expect_no_sum_under_way()?;
        Ok(Box::new(Compiled::new(program, self.capability, self.shared_bytes, self.memory.clone())?))
    }

    fn gemm(&self, gemm: &Gemm) -> Result<()> {
        gemm::run(&self.memory, gemm, self.info.has_bf16)
    }

    fn clear(&self, buffer: &Buffer) -> Result<()> {
        self.memory.write(buffer, &vec![0; buffer.bytes()])
    }

    fn copy(&self, to: &Buffer, from: &Buffer) -> Result<()> {
        self.memory.write(to, &self.memory.read(from)?)
    }

    fn synchronize(&self) -> Result<()> {
        self.waits.fetch_add(1, Ordering::Relaxed);
        self.rings.finish_sums();
        Ok(())
    }

    fn collectives(&self) -> Result<&dyn Collectives> {
        Ok(&self.rings)
    }

    fn pin(&self, len: usize) -> Result<PinnedBytes> {
        self.rings.expect_no_sum_under_way()?;
        Ok(Box::new(Words(vec![u64::MAX; len.div_ceil(8)])))
    }

    unsafe fn send(&self, from: &[u8], to: &Buffer) -> Result<Box<dyn Fence>> {
        self.memory.write(to, from)?;
        Ok(self.fence())
    }

    unsafe fn fetch(&self, from: &Buffer, to: &mut [u8]) -> Result<Box<dyn Fence>> {
        to.copy_from_slice(&self.memory.read(from)?);
        Ok(self.fence())
    }
}

/// The emulated GPU is as slow as can be: it passes a fence only when the host waits.
struct Lagging {
    waits: Arc<AtomicUsize>,
    waits_before: usize,
}

impl Fence for Lagging {
    fn is_passed(&self) -> bool {
        self.waits.load(Ordering::Relaxed) > self.waits_before
    }

    fn wait(&self) -> Result<()> {
        if !self.is_passed() {
            self.waits.fetch_add(1, Ordering::Relaxed);
        }
        Ok(())
    }
}

/// Bytes that are aligned for any number.
struct Words(Vec<u64>);

impl Deref for Words {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for Words {
    fn deref_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
