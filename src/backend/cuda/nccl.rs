//! NCCL, loaded when it is first needed: a machine with one GPU can do without it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, LazyLock};

use candle_core::Tensor;
use candle_core::cuda::cudarc::driver::{CudaStream, sys::CUstream};
use libloading::Library;

use super::card::enter;
use super::driver::{Communicator, Driver};
use crate::error::{Error, Result};

#[repr(C)]
struct Id([u8; 128]);

const FLOAT32: c_int = 7;
const SUM: c_int = 0;

/// The functions, with the types that `nccl.h` gives them.
pub struct Nccl {
    version: unsafe extern "C" fn(*mut c_int) -> c_int,
    describe: extern "C" fn(c_int) -> *const c_char,
    new_id: unsafe extern "C" fn(*mut Id) -> c_int,
    join: unsafe extern "C" fn(*mut *mut c_void, c_int, Id, c_int) -> c_int,
    leave: unsafe extern "C" fn(*mut c_void) -> c_int,
    start_group: extern "C" fn() -> c_int,
    end_group: extern "C" fn() -> c_int,
    all_reduce: unsafe extern "C" fn(u64, u64, usize, c_int, c_int, *mut c_void, CUstream) -> c_int,
    _library: Library,
}

pub fn library() -> Result<&'static Nccl> {
    // SAFETY: this is NVIDIA's library, whose version 2 has kept these types; `Nccl` keeps it loaded.
    static LOADED: LazyLock<Result<Nccl, libloading::Error>> = LazyLock::new(|| unsafe {
        let library = Library::new("libnccl.so.2")?;
        Ok(Nccl {
            version: *library.get("ncclGetVersion")?,
            describe: *library.get("ncclGetErrorString")?,
            new_id: *library.get("ncclGetUniqueId")?,
            join: *library.get("ncclCommInitRank")?,
            leave: *library.get("ncclCommAbort")?,
            start_group: *library.get("ncclGroupStart")?,
            end_group: *library.get("ncclGroupEnd")?,
            all_reduce: *library.get("ncclAllReduce")?,
            _library: library,
        })
    });
    LOADED.as_ref().map_err(|_| {
        Error::failure("libnccl.so.2 cannot be loaded; install NCCL, or add its folder to LD_LIBRARY_PATH")
    })
}

impl Nccl {
    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL's descriptions are static.
        let cause = unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy();
        Err(Error::failure(format!("NCCL: {cause}")).with_hint("run again with NCCL_DEBUG=WARN to see why"))
    }

    pub fn version(&self) -> Result<String> {
        let mut code = 0;
        // SAFETY: `code` is writable.
        self.check(unsafe { (self.version)(&mut code) })?;
        Ok(format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100))
    }

    pub fn new_id(&self) -> Result<Vec<u8>> {
        let mut id = Id([0; 128]);
        // SAFETY: `id` is writable.
        self.check(unsafe { (self.new_id)(&mut id) }).map(|()| id.0.to_vec())
    }

    pub fn join(
        &'static self,
        stream: &Arc<CudaStream>,
        id: &[u8],
        rank: usize,
        size: usize,
    ) -> Result<Box<dyn Communicator>> {
        let (id, mut handle) = (Id(id.try_into().map_err(Error::failure)?), std::ptr::null_mut());
        // NCCL takes the device of the thread's context.
        enter(stream)?;
        // SAFETY: `handle` is writable.
        self.check(unsafe { (self.join)(&mut handle, size as c_int, id, rank as c_int) })?;
        Ok(Box::new(Member { nccl: self, handle, stream: stream.clone() }))
    }
}

struct Member {
    nccl: &'static Nccl,
    handle: *mut c_void,
    stream: Arc<CudaStream>,
}

impl Communicator for Member {
    fn sum(&self, driver: &dyn Driver, tensors: &[&Tensor]) -> Result<()> {
        let (nccl, stream) = (self.nccl, enter(&self.stream)?);
        nccl.check((nccl.start_group)())?;
        let queued = tensors.iter().try_for_each(|tensor| {
            let (at, len) = (driver.address(tensor)?, tensor.elem_count());
            // SAFETY: the tensor has `len` floats, and is freed in the stream's order.
            nccl.check(unsafe { (nccl.all_reduce)(at, at, len, FLOAT32, SUM, self.handle, stream) })
        });
        queued.and(nccl.check((nccl.end_group)()))
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        // Aborting does not wait for members that may have failed. Our own sums have been read by now.
        // SAFETY: `join` gave the handle, and it is not used again.
        enter(&self.stream).map(|_| unsafe { (self.nccl.leave)(self.handle) }).ok();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_real_library_has_these_functions() {
        let nccl = super::library().unwrap();
        assert!(nccl.version().unwrap().starts_with("2."));
        assert!(nccl.check(4).unwrap_err().cause().contains("invalid argument"));
    }
}
