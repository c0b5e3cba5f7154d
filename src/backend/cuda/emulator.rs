//! Imitated cards, for tests. The kernels' own source runs on the CPU under `source/shim.h`.
//!
//! A launch fails where a card would fault or misbehave: on arguments of the wrong type, on a write out of
//! bounds, on a barrier that some threads miss. A read out of bounds gives NaN.

use std::ffi::{CStr, c_char};
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier, Mutex, PoisonError};

use candle_core::{CpuStorage, DType, Device, Storage, Tensor};
use libloading::Library;

use super::driver::{
    Argument, Communicator, Driver, Factor, Fence, Gemm, Geometry, GpuInfo, Module, PinnedBytes,
};
use super::program::Program;
use crate::error::{Error, Result};

/// The capability and the KiB of shared memory of an A100 and of a T4.
const CARDS: [(u32, usize); 2] = [(80, 163), (75, 64)];
const MEMORY_BYTES: usize = 8 << 30;
const GUARD_BYTES: usize = 16 << 10;
/// `OLD=>NEW` changes the kernels' source, so that `scripts/check-cuda` can show that the tests notice.
const PLANTED_BUG: &str = "PEFT_EMULATOR_BUG";

pub fn count() -> Result<usize> {
    Ok(CARDS.len())
}

pub fn versions() -> Vec<(&'static str, String)> {
    vec![("driver", "emulated".to_owned())]
}

pub fn open(index: usize) -> Result<Box<dyn Driver>> {
    let (capability, shared_kib) = CARDS[index];
    let (name, total_bytes, free_bytes) = ("an emulated GPU".to_owned(), MEMORY_BYTES, MEMORY_BYTES);
    let card = GpuInfo {
        name,
        uuid: index.to_string(),
        capability,
        total_bytes,
        free_bytes,
        shared_bytes: shared_kib << 10,
    };
    Ok(Box::new(Emulator { card, waits: Arc::default() }))
}

struct Emulator {
    card: GpuInfo,
    waits: Arc<AtomicUsize>,
}

/// The imitated card is as slow as can be: it passes a fence only when the host waits.
struct Lagging {
    waits: Arc<AtomicUsize>,
    waits_before: usize,
}

impl Fence for Lagging {
    fn is_passed(&self) -> bool {
        self.waits.load(Ordering::Relaxed) > self.waits_before
    }

    fn wait(&self) -> Result<()> {
        self.waits.fetch_add(usize::from(!self.is_passed()), Ordering::Relaxed);
        Ok(())
    }
}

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

fn read(driver: &dyn Driver, tensor: &Tensor) -> Result<Vec<u8>> {
    let len = tensor.elem_count() * tensor.dtype().size_in_bytes();
    // SAFETY: these are the tensor's own bytes, and a card's work runs on one thread at a time.
    Ok(unsafe { std::slice::from_raw_parts(driver.address(tensor)? as *const u8, len) }.to_vec())
}

fn write(driver: &dyn Driver, tensor: &Tensor, bytes: &[u8]) -> Result<()> {
    assert_eq!(bytes.len(), tensor.elem_count() * tensor.dtype().size_in_bytes());
    // SAFETY: as in `read`; no reference to the tensor's contents is alive.
    unsafe { bytes.as_ptr().copy_to_nonoverlapping(driver.address(tensor)? as *mut u8, bytes.len()) };
    Ok(())
}

impl Emulator {
    fn fence(&self) -> Box<dyn Fence> {
        Box::new(Lagging { waits: self.waits.clone(), waits_before: self.waits.load(Ordering::Relaxed) })
    }

    /// The library that g++ makes of `program`. It is kept, by the hash of its source, beside the executable.
    fn compile(&self, program: &Program) -> std::io::Result<PathBuf> {
        let shim = program.source(("shim.h", include_str!("source/shim.h")));
        let mut source = format!("#define CAPABILITY {}\n{shim}", self.card.capability);
        if let Some((old, new)) = std::env::var(PLANTED_BUG).unwrap_or_default().split_once("=>") {
            source = source.replace(old, new);
        }
        for declaration in source.clone().split("\nKERNEL ").skip(1) {
            let declaration = declaration
                .strip_prefix("__launch_bounds__")
                .map_or(declaration, |bounded| bounded.split_once('\n').unwrap_or_default().1);
            source += &format!("EXPORT({})\n", declaration.split_once('(').unwrap_or_default().0);
        }
        let folder = std::env::current_exe()?.with_file_name("emulated-kernels");
        let library = folder.join(format!("{:016x}.so", xxhash_rust::xxh3::xxh3_64(source.as_bytes())));
        if library.exists() {
            return Ok(library);
        }
        std::fs::create_dir_all(&folder)?;
        let work = tempfile::tempdir_in(&folder)?;
        std::fs::write(work.path().join("kernels.cc"), source)?;
        // A misaligned load faults on a card, and so it does here.
        let flags = "-std=c++17 -O1 -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -ffp-contract=off \
                     -U_FORTIFY_SOURCE -fsanitize=alignment -fsanitize-undefined-trap-on-error -fno-gnu-unique";
        let mut command = Command::new("g++");
        let output = command.args(flags.split(' ')).arg("kernels.cc").current_dir(work.path()).output()?;
        if !output.status.success() {
            return Err(std::io::Error::other(String::from_utf8_lossy(&output.stderr)));
        }
        std::fs::rename(work.path().join("a.out"), &library)?;
        Ok(library)
    }
}

impl Driver for Emulator {
    fn card(&self) -> &GpuInfo {
        &self.card
    }

    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn load(&self, program: &Program) -> Result<Box<dyn Module>> {
        let path = self.compile(program).map_err(|cause| Error::failure(format!("g++: {cause}")))?;
        // SAFETY: we just built the library, whose initializers only set up its own globals.
        let library = unsafe { Library::new(&path) }.map_err(Error::failure)?;
        // Unloading would lose the stacks of its fibers.
        Ok(Box::new(Compiled(Box::leak(Box::new(library)))))
    }

    fn address(&self, tensor: &Tensor) -> Result<u64> {
        let (storage, layout) = tensor.storage_and_layout();
        let start = match &*storage {
            _ if !layout.is_contiguous() => return Err(Error::failure("a CUDA kernel got a strided tensor")),
            Storage::Cpu(CpuStorage::U8(values)) => values.as_ptr() as usize,
            Storage::Cpu(CpuStorage::U32(values)) => values.as_ptr() as usize,
            Storage::Cpu(CpuStorage::F16(values)) => values.as_ptr() as usize,
            Storage::Cpu(CpuStorage::BF16(values)) => values.as_ptr() as usize,
            Storage::Cpu(CpuStorage::F32(values)) => values.as_ptr() as usize,
            _ => return Err(Error::failure("a CUDA kernel got a tensor of an unknown type")),
        };
        Ok((start + layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
    }

    /// By the definition in cuBLAS's manual, with its limits.
    fn gemm(&self, gemm: &Gemm) -> Result<()> {
        let (Gemm { a, b, c, alpha, beta, .. }, [m, n, k]) = (gemm, gemm.sizes.map(|size| size as usize));
        let dtype = a.tensor.dtype();
        let is_supported = dtype == b.tensor.dtype()
            && [dtype, DType::F32].contains(&c.dtype())
            && (dtype != DType::BF16 || self.card.capability >= 80);
        let fits = |factor: &Factor, rows, cols| {
            factor.leading as usize >= if factor.transposed { cols } else { rows }
        };
        if !is_supported || !fits(a, m, k) || !fits(b, k, n) {
            return Err(Error::failure("cuBLAS would refuse the types or the sizes of this product"));
        }
        // By columns, as `op(factor)` is defined.
        let columns = |factor: &Factor, rows: usize, cols: usize| -> Result<Tensor> {
            let (values, leading) = (
                factor.tensor.flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>()?,
                factor.leading as usize,
            );
            let at = |row: usize, col: usize| {
                values[if factor.transposed { col + row * leading } else { row + col * leading }]
            };
            Ok(Tensor::from_iter((0..rows * cols).map(|index| at(index % rows, index / rows)), &Device::Cpu)?
                .reshape((cols, rows))?)
        };
        let mut out = (columns(b, k, n)?.matmul(&columns(a, m, k)?)? * f64::from(*alpha))?;
        if *beta != 0.0 {
            out = (out + (c.to_dtype(DType::F32)?.reshape((n, m))? * f64::from(*beta))?)?;
        }
        write(self, c, &read(self, &out.to_dtype(c.dtype())?)?)
    }

    fn clear(&self, tensor: &Tensor) -> Result<()> {
        write(self, tensor, &vec![0; tensor.elem_count() * tensor.dtype().size_in_bytes()])
    }

    fn require_nccl(&self) -> Result<()> {
        Ok(())
    }

    fn new_ring_id(&self) -> Result<Vec<u8>> {
        let mut rings = RINGS.lock().unwrap_or_else(PoisonError::into_inner);
        rings.push(None);
        Ok((rings.len() - 1).to_le_bytes().to_vec())
    }

    fn join_ring(&self, id: &[u8], rank: usize, size: usize) -> Result<Box<dyn Communicator>> {
        let mut rings = RINGS.lock().unwrap_or_else(PoisonError::into_inner);
        let ring = id.try_into().ok().and_then(|id| rings.get_mut(usize::from_le_bytes(id)));
        let ring = ring.ok_or_else(|| Error::failure("emulated rings do not reach across processes"))?;
        let ring = ring.get_or_insert_with(|| Arc::new((Barrier::new(size), Mutex::new(vec![None; size]))));
        Ok(Box::new(RingMember(ring.clone(), rank)))
    }

    fn pin(&self, len: usize) -> Result<PinnedBytes> {
        Ok(Box::new(Words(vec![u64::MAX; len.div_ceil(8)])))
    }

    unsafe fn send(&self, from: &[u8], to: &Tensor) -> Result<Box<dyn Fence>> {
        write(self, to, from).map(|()| self.fence())
    }

    unsafe fn fetch(&self, from: &Tensor, to: &mut [u8]) -> Result<Box<dyn Fence>> {
        to.copy_from_slice(&read(self, from)?);
        Ok(self.fence())
    }
}

/// What each member offers.
type Ring = Arc<(Barrier, Mutex<Vec<Option<Tensor>>>)>;
static RINGS: Mutex<Vec<Option<Ring>>> = Mutex::new(Vec::new());

struct RingMember(Ring, usize);

impl Communicator for RingMember {
    fn sum(&self, driver: &dyn Driver, tensors: &[&Tensor]) -> Result<()> {
        let (barrier, offers) = (&self.0.0, || self.0.1.lock().unwrap_or_else(PoisonError::into_inner));
        tensors.iter().try_for_each(|tensor| {
            offers()[self.1] = Some((*tensor).clone());
            barrier.wait();
            let sum =
                Tensor::stack(&offers().iter().flatten().collect::<Vec<_>>(), 0).and_then(|all| all.sum(0));
            barrier.wait();
            write(driver, tensor, &read(driver, &sum?)?)
        })
    }
}

struct Compiled(&'static Library);

/// A copy of a tensor between bytes of all ones, which are NaN in every float type.
struct Guarded {
    bytes: Vec<u8>,
    inner: std::ops::Range<usize>,
}

impl Guarded {
    /// It is as aligned as it would be on a card, whose allocations start at multiples of 256 bytes.
    fn new(driver: &dyn Driver, tensor: &Tensor) -> Result<Self> {
        let contents = read(driver, tensor)?;
        let mut bytes = vec![0xff; contents.len() + 2 * GUARD_BYTES + 512];
        let offset = tensor.layout().start_offset() * tensor.dtype().size_in_bytes() % 256;
        let start = bytes.as_ptr().align_offset(256) + GUARD_BYTES + offset;
        bytes[start..][..contents.len()].copy_from_slice(&contents);
        Ok(Self { bytes, inner: start..start + contents.len() })
    }

    fn is_intact(&self) -> bool {
        let guards = [&self.bytes[..self.inner.start], &self.bytes[self.inner.end..]];
        guards.iter().all(|guard| guard[0] == 0xff && guard[1..] == guard[..guard.len() - 1])
    }
}

/// Whether an argument suits a parameter, as `letter` in the shim spells it.
fn suits(argument: &Argument, letter: u8) -> bool {
    let letters: &[u8] = match argument {
        Argument::Memory(tensor) => match tensor.dtype() {
            DType::U8 => b"b",
            DType::F16 | DType::BF16 => b"h",
            DType::F32 => b"fw",
            _ => b"w",
        },
        Argument::Null => b"bhfw",
        Argument::Int(_) => b"i",
        Argument::Long(_) => b"l",
        Argument::Word(_) => b"u",
        Argument::Real(_) => b"r",
    };
    letters.contains(&letter.to_ascii_lowercase())
}

impl Module for Compiled {
    fn launch(
        &self,
        driver: &dyn Driver,
        kernel: &str,
        geometry: Geometry,
        arguments: &[Argument],
    ) -> Result<()> {
        type Describe = extern "C" fn() -> *const c_char;
        type Launch = unsafe extern "C" fn(*const u32, *const u64) -> *const c_char;
        // SAFETY: the shim's `EXPORT` defines both with these types, and its texts are static.
        let (signature, launch) = unsafe {
            let describe =
                self.0.get::<Describe>(format!("signature_of_{kernel}")).map_err(Error::failure)?;
            (
                CStr::from_ptr(describe()),
                self.0.get::<Launch>(format!("launch_{kernel}")).map_err(Error::failure)?,
            )
        };
        let letters = signature.to_bytes();
        if letters.len() != arguments.len()
            || !arguments.iter().zip(letters).all(|(one, letter)| suits(one, *letter))
        {
            return Err(Error::failure(format!("its arguments do not have the types {signature:?}")));
        }
        let Geometry { grid: [x, y, z], threads, shared_bytes } = geometry;
        let is_whole = threads.is_multiple_of(32) && (32..=1024).contains(&threads);
        if !is_whole || y.max(z) > 65_535 || shared_bytes as usize > driver.card().shared_bytes {
            return Err(Error::failure(format!("a card would refuse {geometry:?}")));
        }
        let (mut values, mut copies) = (Vec::new(), Vec::new());
        for (argument, letter) in arguments.iter().zip(letters) {
            values.push(argument.bits(driver)?);
            if let (Argument::Memory(tensor), Some(value)) = (argument, values.last_mut()) {
                let mut copy = Guarded::new(driver, tensor)?;
                *value = (copy.bytes.as_mut_ptr() as usize + copy.inner.start) as u64;
                copies.push((tensor, copy, letter.is_ascii_uppercase()));
            }
        }
        // SAFETY: the arguments have the kernel's types. A faulty kernel can still crash the test.
        let fault = unsafe { launch([x, y, z, threads, shared_bytes].as_ptr(), values.as_ptr()) };
        if !fault.is_null() {
            // SAFETY: the shim's texts are static.
            return Err(Error::failure(unsafe { CStr::from_ptr(fault) }.to_string_lossy()));
        }
        copies.iter().try_for_each(|(tensor, copy, is_written)| match (copy.is_intact(), is_written) {
            (false, _) => Err(Error::failure("it wrote outside a tensor")),
            (true, true) => write(driver, tensor, &copy.bytes[copy.inner.clone()]),
            (true, false) => Ok(()),
        })
    }
}
