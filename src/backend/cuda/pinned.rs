//! Copies between the host and the card that the host does not wait for.

use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{DType, Tensor, WithDType};

use super::Gpu;
use super::driver::{Fence, PinnedBytes};
use crate::error::{Error, Result};

/// Buffers up to this size are kept apart from larger ones, so that a small table never takes up a large one.
const SMALL_BYTES: usize = 1 << 20;

struct Buffer {
    bytes: PinnedBytes,
    /// After the last copy that was queued from or to it.
    busy_until: Option<Box<dyn Fence>>,
}

impl Buffer {
    fn is_busy(&self) -> bool {
        self.busy_until.as_ref().is_some_and(|fence| !fence.is_passed())
    }

    fn settle(&mut self) -> Result<()> {
        self.busy_until.as_ref().map_or(Ok(()), |fence| fence.wait())?;
        self.busy_until = None;
        Ok(())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // It fails only once the card has faulted, and then copies nothing more.
        self.settle().ok();
    }
}

/// Idle buffers. Pinning memory is slow, and freeing it waits for the card, so they are never freed.
#[derive(Default, Clone)]
pub(super) struct Pool(Arc<Mutex<Vec<Buffer>>>);

/// Host memory that copies are queued from and to. It goes back to its pool when dropped.
pub struct Pinned {
    buffer: Option<Buffer>,
    len: usize,
    pool: Pool,
}

impl Pinned {
    fn buffer(&mut self) -> Result<&mut Buffer> {
        self.buffer.as_mut().ok_or_else(|| Error::failure("pinned memory was used after its release"))
    }

    #[cfg(all(test, feature = "emulator", not(feature = "cuda")))]
    pub fn is_busy(&self) -> bool {
        self.buffer.as_ref().is_some_and(Buffer::is_busy)
    }

    /// Waits for the copies that are under way.
    pub fn values<T: bytemuck::Pod>(&mut self) -> Result<&mut [T]> {
        let (len, buffer) = (self.len, self.buffer()?);
        buffer.settle()?;
        Ok(bytemuck::cast_slice_mut(&mut buffer.bytes[..len]))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.pool.0.lock().unwrap_or_else(PoisonError::into_inner).extend(self.buffer.take());
    }
}

fn bytes_of(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

impl Gpu {
    /// `len` bytes with any contents.
    pub fn pin(&self, len: usize) -> Result<Pinned> {
        let mut idle = self.staging.0.lock().unwrap_or_else(PoisonError::into_inner);
        let suits = |buffer: &Buffer| {
            let size = buffer.bytes.len();
            size >= len && (size <= SMALL_BYTES) == (len <= SMALL_BYTES) && !buffer.is_busy()
        };
        // The oldest come first, and are the likeliest to be free.
        let buffer = match idle.iter().position(suits) {
            Some(index) => {
                let mut buffer = idle.remove(index);
                buffer.busy_until = None;
                buffer
            }
            None => {
                let size = if len <= SMALL_BYTES { len.max(4096).next_power_of_two() } else { len };
                Buffer { bytes: self.driver.pin(size)?, busy_until: None }
            }
        };
        Ok(Pinned { buffer: Some(buffer), len, pool: self.staging.clone() })
    }

    /// Fills `to` with the bytes of `from` from `offset` on.
    pub fn send(&self, from: &mut Pinned, offset: usize, to: &Tensor) -> Result<()> {
        let buffer = from.buffer()?;
        // SAFETY: the host reaches these bytes, or frees them, only after `settle` has waited for the fence.
        buffer.busy_until = Some(unsafe { self.driver.send(&buffer.bytes[offset..][..bytes_of(to)], to)? });
        Ok(())
    }

    /// Copies `from` to the bytes of `to` from `offset` on.
    pub fn fetch(&self, from: &Tensor, to: &mut Pinned, offset: usize) -> Result<()> {
        let buffer = to.buffer()?;
        // SAFETY: as in `send`.
        let fence = unsafe { self.driver.fetch(from, &mut buffer.bytes[offset..][..bytes_of(from)])? };
        buffer.busy_until = Some(fence);
        Ok(())
    }

    pub fn stash(&self, tensor: &Tensor) -> Result<Pinned> {
        let mut pinned = self.pin(bytes_of(tensor))?;
        self.fetch(tensor, &mut pinned, 0)?;
        Ok(pinned)
    }

    pub fn upload<T: WithDType + bytemuck::Pod>(&self, values: &[T]) -> Result<Tensor> {
        // A card cannot allocate nothing.
        let tensor =
            Tensor::zeros(values.len().max(1), T::DTYPE, self.device())?.narrow(0, 0, values.len())?;
        self.overwrite(&tensor, values).map(|()| tensor)
    }

    pub fn overwrite<T: bytemuck::Pod>(&self, tensor: &Tensor, values: &[T]) -> Result<()> {
        let mut pinned = self.pin(size_of_val(values))?;
        pinned.values()?.copy_from_slice(values);
        self.send(&mut pinned, 0, tensor)
    }

    /// Waits for all work that is queued.
    pub fn download(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        use half::slice::HalfFloatSliceExt;
        let mut pinned = self.stash(tensor)?;
        Ok(match tensor.dtype() {
            DType::F16 => pinned.values::<half::f16>()?.to_f32_vec(),
            DType::BF16 => pinned.values::<half::bf16>()?.to_f32_vec(),
            _ => pinned.values()?.to_vec(),
        })
    }
}
