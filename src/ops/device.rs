//! A device as the operations see it: its threads or its stream, its kernels and its storage type.

use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use candle_core::{DType, Device::Cpu};

use super::Profile;
use super::memory::Memory;
use crate::backend::cuda::{Gpu, GpuInfo};
use crate::error::{Error, Result};
use peft_kernels::cpu::Isa;

/// Which form of the operations a device runs.
#[derive(Clone)]
pub enum Backend {
    Portable,
    /// With `integers`, products with frozen weights are done in 16-bit integers.
    Cpu {
        isa: Isa,
        integers: bool,
    },
    Gpu(Arc<Gpu>),
}

impl Backend {
    /// The fastest form of this processor, or with `exact` the fastest in f32.
    pub fn fused(exact: bool) -> Self {
        let isa = Isa::detect();
        Self::Cpu { isa, integers: !exact && isa.favours_integers() }
    }
}

/// What has a fused form, and can do without it. An operation uses only those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    /// Adding, scaling, selecting and dropping out rows.
    Rows,
    Norm,
    Rope,
    Activation,
    Expand,
    Quantize,
    Matmul,
    Attention,
    Head,
    Optimizer,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    name: String,
    /// Whatever the form.
    card: Option<Arc<Gpu>>,
    form: Backend,
    dtype: DType,
    /// A bit for each operation that runs in its portable form instead.
    fallbacks: AtomicU32,
    threads: Arc<rayon::ThreadPool>,
    memory: Mutex<Memory>,
    /// Only once it is asked for.
    profile: Mutex<Option<Profile>>,
}

impl Device {
    /// With no number of `threads`, it takes `RAYON_NUM_THREADS`, else the process's CPU allowance.
    /// Only the portable form takes a `dtype` other than f32.
    pub fn cpu(index: usize, threads: Option<usize>, form: Backend, dtype: DType) -> Result<Self> {
        Ok(Self::new(format!("cpu:{index}"), None, form, dtype, start_threads(threads)?))
    }

    /// For values that are only read, written and copied.
    pub fn host() -> Result<Self> {
        Self::cpu(0, Some(1), Backend::fused(true), DType::F32)
    }

    pub fn cuda(index: usize, gpu: Gpu, fused: bool, dtype: DType) -> Result<Self> {
        let gpu = Arc::new(gpu);
        let form = if fused { Backend::Gpu(gpu.clone()) } else { Backend::Portable };
        Ok(Self::new(format!("cuda:{index}"), Some(gpu), form, dtype, start_threads(None)?))
    }

    fn new(
        name: String,
        card: Option<Arc<Gpu>>,
        form: Backend,
        dtype: DType,
        threads: Arc<rayon::ThreadPool>,
    ) -> Self {
        let (fallbacks, memory, profile) = Default::default();
        Self(Arc::new(Shared { name, card, form, dtype, fallbacks, threads, memory, profile }))
    }

    /// The same device in another form or type, with an account of its own.
    pub fn variant(&self, form: Backend, dtype: DType) -> Self {
        Self::new(self.0.name.clone(), self.0.card.clone(), form, dtype, self.0.threads.clone())
    }

    /// The CPU's portable forms, in this device's type: what its results are held to.
    pub fn reference(&self) -> Self {
        Self::new("cpu:0".to_owned(), None, Backend::Portable, self.dtype(), self.0.threads.clone())
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn card(&self) -> Option<&GpuInfo> {
        self.0.card.as_deref().map(Gpu::card)
    }

    pub fn is_gpu(&self) -> bool {
        self.0.card.is_some()
    }

    /// The type in which a GPU holds dense weights; a CPU keeps them as they are.
    pub fn on_gpu_as(&self) -> Option<DType> {
        self.is_gpu().then_some(self.dtype())
    }

    /// How activations are stored.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The form of the operations that are trusted.
    pub fn backend(&self) -> &Backend {
        &self.0.form
    }

    pub fn backend_for(&self, operation: Operation) -> &Backend {
        let is_trusted = self.0.fallbacks.load(Ordering::Relaxed) & 1 << operation as u32 == 0;
        if is_trusted { &self.0.form } else { &Backend::Portable }
    }

    /// From now on, `operation` runs in its portable form.
    pub fn fall_back(&self, operation: Operation) {
        self.0.fallbacks.fetch_or(1 << operation as u32, Ordering::Relaxed);
    }

    /// The card, where its kernels and its queue of copies are in use.
    pub(super) fn gpu(&self) -> Option<&Gpu> {
        if let Backend::Gpu(gpu) = &self.0.form { Some(gpu) } else { None }
    }

    /// Whether values can wait in host memory, to spare the device's.
    pub fn can_offload(&self) -> bool {
        self.gpu().is_some()
    }

    pub(super) fn candle(&self) -> &candle_core::Device {
        self.0.card.as_ref().map_or(&Cpu, |gpu| gpu.device())
    }

    pub(super) fn memory(&self) -> &Mutex<Memory> {
        &self.0.memory
    }

    pub(super) fn profile(&self) -> &Mutex<Option<Profile>> {
        &self.0.profile
    }

    /// Runs `work` on this device's threads. Entering costs a wake-up, so enter once for many operations.
    pub fn run<R: Send>(&self, work: impl FnOnce() -> R + Send) -> R {
        self.0.threads.install(work)
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Fails unless `other` is this device, as a GPU would.
    pub(super) fn expect_same(&self, operation: &str, other: &Self) -> Result<()> {
        if self.is(other) {
            return Ok(());
        }
        Err(Error::failure(format!("{operation} mixes values on {} and on {}", self.name(), other.name())))
    }

    /// "2 threads", or the card's name.
    pub fn hardware(&self) -> String {
        match (self.card(), self.0.threads.current_num_threads()) {
            (Some(card), _) => format!("{} (sm_{})", card.name, card.capability),
            (None, 1) => "1 thread".to_owned(),
            (None, threads) => format!("{threads} threads"),
        }
    }

    pub fn kernels(&self) -> String {
        let dtype = self.dtype().as_str();
        match self.0.form {
            Backend::Portable => format!("portable forms in {dtype}"),
            Backend::Cpu { isa, integers: true } => format!("{} kernels in 16-bit integers", isa.name()),
            Backend::Cpu { isa, integers: false } => format!("{} kernels in f32", isa.name()),
            Backend::Gpu(_) => format!("CUDA kernels in {dtype}"),
        }
    }
}

fn start_threads(count: Option<usize>) -> Result<Arc<rayon::ThreadPool>> {
    let threads = rayon::ThreadPoolBuilder::new().num_threads(count.unwrap_or(0)).build();
    threads.map(Arc::new).map_err(|error| Error::failure(format!("cannot start threads: {error}")))
}
