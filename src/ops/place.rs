//! A device as the operations see it: its threads, its kernels, its reusable buffers and its memory account.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Device, Tensor};

use crate::error::{Error, Result};
use crate::kernels::cpu::Isa;

/// Which form of the operations a place runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Portable,
    /// With `integers`, products with frozen weights are done in 16-bit integers.
    Cpu {
        isa: Isa,
        integers: bool,
    },
}

impl Form {
    /// The fastest form of this processor, or with `exact` the fastest in f32.
    pub fn fused(exact: bool) -> Self {
        let isa = Isa::detect();
        Self::Cpu { isa, integers: !exact && isa.favours_integers() }
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Portable => write!(f, "portable forms in f32"),
            Self::Cpu { isa, integers: true } => write!(f, "{} kernels in 16-bit integers", isa.name()),
            Self::Cpu { isa, integers: false } => write!(f, "{} kernels in f32", isa.name()),
        }
    }
}

#[derive(Clone)]
pub struct Place(Arc<Shared>);

struct Shared {
    name: String,
    device: Device,
    form: Form,
    threads: rayon::ThreadPool,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    held_bytes: usize,
    peak_bytes: usize,
    idle: Vec<Idle>,
}

struct Idle {
    buffer: Tensor,
    used_since_trim: bool,
}

impl Memory {
    fn hold(&mut self, bytes: usize) {
        self.held_bytes += bytes;
        self.peak_bytes = self.peak_bytes.max(self.held_bytes);
    }

    fn release_idle(&mut self, unwanted: impl Fn(&Idle) -> bool) {
        let released = self.idle.extract_if(.., |idle| unwanted(idle));
        self.held_bytes -= released.map(|idle| bytes_of(&idle.buffer)).sum::<usize>();
    }
}

pub(super) fn bytes_of(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

impl Place {
    /// With no number of `threads`, it takes `RAYON_NUM_THREADS`, else the process's CPU allowance.
    pub fn cpu(index: usize, threads: Option<usize>, form: Form) -> Result<Self> {
        let threads = rayon::ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0)).build();
        let threads = threads.map_err(|error| Error::failure(format!("cannot start threads: {error}")))?;
        let name = format!("cpu:{index}");
        Ok(Self(Arc::new(Shared { name, device: Device::Cpu, form, threads, memory: Mutex::default() })))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn form(&self) -> Form {
        self.0.form
    }

    pub fn threads(&self) -> usize {
        self.0.threads.current_num_threads()
    }

    pub(super) fn device(&self) -> &Device {
        &self.0.device
    }

    /// Runs `work` on this place's threads. Entering costs a wake-up, so enter once for many operations.
    pub fn run<R: Send>(&self, work: impl FnOnce() -> R + Send) -> R {
        self.0.threads.install(work)
    }

    /// Fails unless `other` is this place, as a GPU would.
    pub(super) fn expect_same(&self, operation: &str, other: &Self) -> Result<()> {
        if Arc::ptr_eq(&self.0, &other.0) {
            return Ok(());
        }
        Err(Error::failure(format!("{operation} mixes values on {} and on {}", self.name(), other.name())))
    }

    /// The most that weights, activations and buffers have taken at once.
    pub fn peak_bytes(&self) -> usize {
        self.memory().peak_bytes
    }

    /// Frees the buffers that were not used since the last call. Batches differ in size, and without
    /// this a set of buffers would pile up for each.
    pub fn trim(&self) {
        let mut memory = self.memory();
        memory.release_idle(|idle| !idle.used_since_trim);
        memory.idle.iter_mut().for_each(|idle| idle.used_since_trim = false);
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.0.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Enters `bytes` in the account until the lease ends.
    pub fn charge(&self, bytes: usize) -> Lease {
        self.memory().hold(bytes);
        Lease { place: self.clone(), held: Held::Bytes(bytes) }
    }

    /// A flat f32 buffer of at least `len` elements, with any contents.
    pub(super) fn lend(&self, len: usize) -> Result<(Tensor, Lease)> {
        let mut memory = self.memory();
        let sizes = memory.idle.iter().map(|idle| idle.buffer.elem_count()).enumerate();
        // Of equal fits, the last returned is likeliest to be in the cache.
        let best =
            sizes.rev().filter(|(_, size)| (len..=2 * len).contains(size)).min_by_key(|(_, size)| *size);
        let buffer = match best {
            Some((index, _)) => memory.idle.remove(index).buffer,
            None => {
                // Buffers left from a smaller batch will not be wanted before this one ends.
                memory.release_idle(|idle| !idle.used_since_trim && idle.buffer.elem_count() < len);
                let buffer = Tensor::zeros(len, DType::F32, self.device())?;
                memory.hold(bytes_of(&buffer));
                buffer
            }
        };
        Ok((buffer.clone(), Lease { place: self.clone(), held: Held::Buffer(buffer) }))
    }
}

/// A claim on a place's memory, given back when dropped.
pub struct Lease {
    pub(super) place: Place,
    held: Held,
}

enum Held {
    Bytes(usize),
    Buffer(Tensor),
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut memory = self.place.memory();
        match &self.held {
            Held::Bytes(bytes) => memory.held_bytes -= bytes,
            Held::Buffer(buffer) => memory.idle.push(Idle { buffer: buffer.clone(), used_since_trim: true }),
        }
    }
}
