//! A real card, through candle's device: its stream, its allocator and its cuBLAS handle.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::cuda::cudarc::cublas::{self, CudaBlas};
use candle_core::cuda::cudarc::driver::sys::{CUdevice_attribute, CUfunction_attribute, CUresult};
use candle_core::cuda::cudarc::driver::{
    CudaContext, CudaEvent, CudaStream, DevicePtr, DriverError, result, sys,
};
use candle_core::{DType, Device, Storage, Tensor};

use super::driver::{
    Argument, Communicator, Driver, Factor, Fence, Gemm, Geometry, GpuInfo, Module, PinnedBytes,
};
use super::program::Program;
use super::{nccl, nvrtc};
use crate::error::{Error, Result};

fn failed(DriverError(code): DriverError) -> Error {
    let error = Error::failure(format!("the CUDA driver reports {code:?}"));
    match code {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::out_of_memory("the GPU is out of memory"),
        CUresult::CUDA_ERROR_NO_DEVICE => {
            error.with_hint("check CUDA_VISIBLE_DEVICES; start a container with --gpus all")
        }
        CUresult::CUDA_ERROR_STUB_LIBRARY => error.with_hint(
            "install NVIDIA's driver, and take the toolkit's `stubs` folder out of LD_LIBRARY_PATH",
        ),
        CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => {
            error.with_hint("the driver was updated; restart the machine")
        }
        _ => error.with_hint("run `nvidia-smi` to check the driver, and `peft doctor` to check the kernels"),
    }
}

pub fn count() -> Result<usize> {
    CudaContext::device_count().map(|count| count as usize).map_err(failed)
}

pub fn versions() -> Vec<(&'static str, String)> {
    let mut version = 0;
    // SAFETY: `version` is writable.
    let driver = unsafe { sys::cuDriverGetVersion(&mut version) }.result().ok();
    let driver = driver.map(|()| format!("for CUDA {}.{}", version / 1000, version % 1000 / 10));
    let blas =
        [cublas::sys::libraryPropertyType::MAJOR_VERSION, cublas::sys::libraryPropertyType::MINOR_VERSION];
    let [major, minor] = blas.map(|part| {
        // SAFETY: `version` is writable.
        unsafe { cublas::sys::cublasGetProperty(part, &mut version) }.result().ok().map(|()| version)
    });
    let blas = major.zip(minor).map(|(major, minor)| format!("{major}.{minor}"));
    let nccl = nccl::library().and_then(nccl::Nccl::version).ok();
    let found = [("driver", driver), ("NVRTC", nvrtc::version()), ("cuBLAS", blas), ("NCCL", nccl)];
    found.into_iter().filter_map(|(name, version)| Some((name, version?))).collect()
}

pub fn open(index: usize) -> Result<Box<dyn Driver>> {
    let device = Device::new_cuda_with_stream(index)?;
    let cuda = device.as_cuda_device()?;
    // SAFETY: the events order work across streams, and this device's memory is used on one stream alone.
    unsafe { cuda.disable_event_tracking() };
    let (stream, blas) = (cuda.cuda_stream(), cuda.cublas_handle());
    // By default, cuBLAS may add up the parts of a long sum in 16 bits.
    let math = cublas::sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    // SAFETY: `blas` keeps the handle alive.
    unsafe { cublas::sys::cublasSetMathMode(*blas.handle(), math) }.result().map_err(Error::failure)?;
    let context = stream.context();
    let ((major, minor), (free_bytes, total_bytes)) =
        (context.compute_capability().map_err(failed)?, context.mem_get_info().map_err(failed)?);
    let shared = context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    let card = GpuInfo {
        name: context.name().map_err(failed)?,
        uuid: context.uuid().map_err(failed)?.bytes.map(|byte| format!("{byte:02x}")).concat(),
        capability: (major * 10 + minor) as u32,
        total_bytes,
        free_bytes,
        shared_bytes: shared.map_err(failed)? as usize,
    };
    Ok(Box::new(RealCard { card, device, stream, blas }))
}

struct RealCard {
    card: GpuInfo,
    device: Device,
    stream: Arc<CudaStream>,
    blas: Arc<CudaBlas>,
}

/// The driver's calls apply to the calling thread's context.
pub fn enter(stream: &CudaStream) -> Result<sys::CUstream> {
    stream.context().bind_to_thread().map_err(failed)?;
    Ok(stream.cu_stream())
}

fn blas_type(tensor: &Tensor) -> cublas::sys::cudaDataType {
    match tensor.dtype() {
        DType::F16 => cublas::sys::cudaDataType::CUDA_R_16F,
        DType::BF16 => cublas::sys::cudaDataType::CUDA_R_16BF,
        _ => cublas::sys::cudaDataType::CUDA_R_32F,
    }
}

impl RealCard {
    fn fence(&self) -> Result<Box<dyn Fence>> {
        Ok(Box::new(self.stream.record_event(None).map_err(failed)?))
    }
}

impl Driver for RealCard {
    fn card(&self) -> &GpuInfo {
        &self.card
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn load(&self, program: &Program) -> Result<Box<dyn Module>> {
        let (code, _) = nvrtc::compile(program, self.card.capability, &[])?;
        enter(&self.stream)?;
        // SAFETY: `code` is a whole cubin.
        let module = unsafe { result::module::load_data(code.as_ptr().cast()) }.map_err(failed)?;
        let (stream, shared_bytes) = (self.stream.clone(), self.card.shared_bytes as i32);
        Ok(Box::new(Loaded { module, _code: code, kernels: Mutex::default(), stream, shared_bytes }))
    }

    fn address(&self, tensor: &Tensor) -> Result<u64> {
        let (storage, layout) = tensor.storage_and_layout();
        let (Storage::Cuda(storage), true) = (&*storage, layout.is_contiguous()) else {
            return Err(Error::failure("a CUDA kernel got a tensor that is strided, or on the host"));
        };
        let (start, _) = match tensor.dtype() {
            DType::U8 => storage.as_cuda_slice::<u8>()?.device_ptr(&self.stream),
            DType::U32 => storage.as_cuda_slice::<u32>()?.device_ptr(&self.stream),
            DType::F16 => storage.as_cuda_slice::<half::f16>()?.device_ptr(&self.stream),
            DType::BF16 => storage.as_cuda_slice::<half::bf16>()?.device_ptr(&self.stream),
            _ => storage.as_cuda_slice::<f32>()?.device_ptr(&self.stream),
        };
        Ok(start + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
    }

    fn gemm(&self, gemm: &Gemm) -> Result<()> {
        use cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
        let Gemm { sizes: [m, n, k], a, b, c, alpha, beta } = gemm;
        let operation = |factor: &Factor| if factor.transposed { CUBLAS_OP_T } else { CUBLAS_OP_N };
        let pointer = |tensor| self.address(tensor).map(|address| address as *mut c_void);
        let (at_a, at_b, at_c) = (pointer(a.tensor)?, pointer(b.tensor)?, pointer(c)?);
        enter(&self.stream)?;
        // SAFETY: `Gpu::multiply` took the sizes from the tensors, which are freed in the stream's order.
        let done = unsafe {
            cublas::result::gemm_ex(
                *self.blas.handle(),
                operation(a),
                operation(b),
                *m,
                *n,
                *k,
                std::ptr::from_ref(alpha).cast(),
                at_a,
                blas_type(a.tensor),
                a.leading,
                at_b,
                blas_type(b.tensor),
                b.leading,
                std::ptr::from_ref(beta).cast(),
                at_c,
                blas_type(c),
                *m,
                cublas::sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublas::sys::cublasGemmAlgo_t::CUBLAS_GEMM_DFALT,
            )
        };
        done.map_err(|cause| match cause.0 {
            cublas::sys::cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => {
                Error::out_of_memory("cuBLAS is out of memory")
            }
            code => Error::failure(format!("cuBLAS reports {code:?}")),
        })
    }

    fn clear(&self, tensor: &Tensor) -> Result<()> {
        let len = tensor.elem_count() * tensor.dtype().size_in_bytes();
        // SAFETY: these are the tensor's own bytes.
        unsafe { result::memset_d8_async(self.address(tensor)?, 0, len, enter(&self.stream)?) }
            .map_err(failed)
    }

    fn require_nccl(&self) -> Result<()> {
        nccl::library().map(drop)
    }

    fn new_ring_id(&self) -> Result<Vec<u8>> {
        nccl::library()?.new_id()
    }

    fn join_ring(&self, id: &[u8], rank: usize, size: usize) -> Result<Box<dyn Communicator>> {
        nccl::library()?.join(&self.stream, id, rank, size)
    }

    fn pin(&self, len: usize) -> Result<PinnedBytes> {
        enter(&self.stream)?;
        // SAFETY: `Locked` frees the memory, once.
        let start = unsafe { result::malloc_host(len, 0) }.map_err(|cause| {
            Error::failure(format!("cannot pin {len} bytes of host memory: {:?}", cause.0))
                .with_hint("free some of the machine's memory, or lower `data.max_length`")
        })?;
        // SAFETY: the memory is ours, and a slice may only be made of initialized bytes.
        unsafe { start.cast::<u8>().write_bytes(0, len) };
        Ok(Box::new(Locked { start: start.cast(), len, stream: self.stream.clone() }))
    }

    unsafe fn send(&self, from: &[u8], to: &Tensor) -> Result<Box<dyn Fence>> {
        // SAFETY: the sizes are equal, and the caller keeps `from` as it is.
        unsafe { result::memcpy_htod_async(self.address(to)?, from, enter(&self.stream)?) }
            .map_err(failed)?;
        self.fence()
    }

    unsafe fn fetch(&self, from: &Tensor, to: &mut [u8]) -> Result<Box<dyn Fence>> {
        // SAFETY: the sizes are equal, and the caller leaves `to` alone.
        unsafe { result::memcpy_dtoh_async(to, self.address(from)?, enter(&self.stream)?) }
            .map_err(failed)?;
        self.fence()
    }
}

impl Fence for CudaEvent {
    fn is_passed(&self) -> bool {
        self.is_complete()
    }

    fn wait(&self) -> Result<()> {
        self.synchronize().map_err(failed)
    }
}

/// Page-locked host memory.
struct Locked {
    start: *mut u8,
    len: usize,
    stream: Arc<CudaStream>,
}

// SAFETY: it owns its memory, as a `Box<[u8]>` does.
unsafe impl Send for Locked {}

impl Deref for Locked {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `pin` allocated and initialized `len` bytes.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed uniquely.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        // SAFETY: `malloc_host` gave this pointer.
        enter(&self.stream).map(|_| unsafe { result::free_host(self.start.cast()) }).ok();
    }
}

/// A module stays loaded as long as its context.
struct Loaded {
    module: sys::CUmodule,
    /// The driver may load a kernel from it only at the first launch.
    _code: Vec<u8>,
    kernels: Mutex<HashMap<String, sys::CUfunction>>,
    stream: Arc<CudaStream>,
    shared_bytes: i32,
}

// SAFETY: the driver's handles may be used on any thread that has entered their context.
unsafe impl Send for Loaded {}
// SAFETY: as for `Send`.
unsafe impl Sync for Loaded {}

impl Loaded {
    fn kernel(&self, name: &str) -> Result<sys::CUfunction> {
        let mut kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kernel) = kernels.get(name) {
            return Ok(*kernel);
        }
        let c_name = CString::new(name).map_err(Error::failure)?;
        // SAFETY: the module is loaded.
        let kernel = unsafe { result::module::get_function(self.module, c_name) }.map_err(failed)?;
        // A kernel must ask for more than 48 KiB.
        let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the driver just gave this function.
        unsafe { result::function::set_function_attribute(kernel, limit, self.shared_bytes) }
            .map_err(failed)?;
        Ok(*kernels.entry(name.to_owned()).or_insert(kernel))
    }
}

impl Module for Loaded {
    fn launch(
        &self,
        driver: &dyn Driver,
        kernel: &str,
        geometry: Geometry,
        arguments: &[Argument],
    ) -> Result<()> {
        let mut values =
            arguments.iter().map(|argument| argument.bits(driver)).collect::<Result<Vec<_>>>()?;
        let mut pointers: Vec<*mut c_void> =
            values.iter_mut().map(|value| std::ptr::from_mut(value).cast()).collect();
        let (stream, Geometry { grid, threads, shared_bytes }) = (enter(&self.stream)?, geometry);
        let kernel = self.kernel(kernel)?;
        // SAFETY: the emulator's tests check every launch's argument types and bounds, and tensors are freed
        // in the stream's order.
        unsafe {
            result::launch_kernel(kernel, grid.into(), (threads, 1, 1), shared_bytes, stream, &mut pointers)
        }
        .map_err(failed)
    }
}
