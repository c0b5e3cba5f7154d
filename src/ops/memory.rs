//! A device's memory: its account, its limit and its reusable buffers.

use std::sync::{MutexGuard, PoisonError};

use candle_core::{DType, Tensor};

use crate::backend::cpu::Locked;
use super::{Backend, Device};
use crate::error::{Error, Result};

#[derive(Default)]
pub(super) struct Memory {
    held_bytes: usize,
    peak_bytes: usize,
    peak_bytes_in_use: usize,
    limit: Option<usize>,
    idle: Vec<Idle>,
}

struct Idle {
    buffer: Tensor,
    used_since_trim: bool,
}

impl Memory {
    fn release_idle(&mut self, unwanted: impl Fn(&Idle) -> bool) {
        let released = self.idle.extract_if(.., |idle| unwanted(idle));
        self.held_bytes -= released.map(|idle| bytes_of(&idle.buffer)).sum::<usize>();
    }

    /// Frees buffers that this batch has not used, so that a change of size does not raise the peak.
    fn release_stale(&mut self, target: usize) {
        while self.held_bytes > target
            && let Some(index) = self.idle.iter().position(|idle| !idle.used_since_trim)
        {
            self.held_bytes -= bytes_of(&self.idle.remove(index).buffer);
        }
    }

    /// Idle buffers make room, the longest idle first.
    fn hold(&mut self, device: &str, bytes: usize) -> Result<()> {
        while self.limit.is_some_and(|limit| self.held_bytes + bytes > limit) {
            if self.idle.is_empty() {
                return Err(Error::out_of_memory(format!("{device} is out of memory")));
            }
            self.held_bytes -= bytes_of(&self.idle.remove(0).buffer);
        }
        self.held_bytes += bytes;
        self.note_peaks();
        Ok(())
    }

    fn note_peaks(&mut self) {
        let idle_bytes: usize = self.idle.iter().map(|idle| bytes_of(&idle.buffer)).sum();
        self.peak_bytes = self.peak_bytes.max(self.held_bytes);
        self.peak_bytes_in_use = self.peak_bytes_in_use.max(self.held_bytes - idle_bytes);
    }
}

pub(super) fn bytes_of(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

impl Device {
    fn account(&self) -> MutexGuard<'_, Memory> {
        self.memory().lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// From now on, what would take more fails with [`Error::out_of_memory`].
    pub fn limit_to(&self, bytes: usize) {
        self.account().limit = Some(bytes);
    }

    pub fn limit(&self) -> Option<usize> {
        self.account().limit
    }

    /// The most that weights, activations and buffers have taken at once.
    pub fn peak_bytes(&self) -> usize {
        self.account().peak_bytes
    }

    /// The same without idle buffers, since the last [`Self::settle`].
    pub fn peak_bytes_in_use(&self) -> usize {
        self.account().peak_bytes_in_use
    }

    /// Frees the buffers that were not used since the last call. Batches differ in size, and without
    /// this a set of buffers would pile up for each.
    pub fn trim(&self) {
        let mut memory = self.account();
        memory.release_idle(|idle| !idle.used_since_trim);
        memory.idle.iter_mut().for_each(|idle| idle.used_since_trim = false);
    }

    /// Frees all idle buffers.
    pub fn settle(&self) {
        let mut memory = self.account();
        memory.release_idle(|_| true);
        memory.peak_bytes_in_use = memory.held_bytes;
    }

    /// Enters `bytes` in the account until the lease ends.
    pub fn charge(&self, bytes: usize) -> Result<Lease> {
        self.account().hold(self.name(), bytes)?;
        Ok(Lease { device: self.clone(), held: Held::Bytes(bytes) })
    }

    /// For the CPU's kernels it starts on a cache line, or each of their vectors would lie across two.
    fn allocate(&self, len: usize, dtype: DType) -> Result<Tensor> {
        const LINE_BYTES: usize = 64;
        if !matches!(self.backend(), Backend::Cpu { .. }) || dtype != DType::F32 {
            return Ok(Tensor::zeros(len, dtype, self.candle())?);
        }
        let padded = Tensor::zeros(len + LINE_BYTES / size_of::<f32>(), dtype, self.candle())?;
        let skipped = Locked::new(&padded)?.slice::<f32>()?.as_ptr().align_offset(LINE_BYTES);
        Ok(padded.narrow(0, skipped, len)?)
    }

    /// A flat buffer of at least `len` elements, with any contents.
    pub(super) fn lend(&self, len: usize, dtype: DType) -> Result<(Tensor, Lease)> {
        let mut memory = self.account();
        let of_type = memory.idle.iter().enumerate().filter(|(_, idle)| idle.buffer.dtype() == dtype);
        let sizes = of_type.map(|(index, idle)| (index, idle.buffer.elem_count()));
        // Of equal fits, the last returned is likeliest to be in the cache.
        let best =
            sizes.rev().filter(|(_, size)| (len..=2 * len).contains(size)).min_by_key(|(_, size)| *size);
        let buffer = match best {
            Some((index, _)) => memory.idle.remove(index).buffer,
            None => {
                let before = memory.held_bytes;
                // Buffers left from a smaller batch will not be wanted before this one ends.
                memory.release_idle(|idle| !idle.used_since_trim && idle.buffer.elem_count() < len);
                let bytes = len * dtype.size_in_bytes();
                memory.release_stale(before.saturating_sub(bytes));
                memory.hold(self.name(), bytes)?;
                self.allocate(len, dtype).inspect_err(|_| memory.held_bytes -= bytes)?
            }
        };
        memory.note_peaks();
        Ok((buffer.clone(), Lease { device: self.clone(), held: Held::Buffer(buffer) }))
    }
}

/// A claim on a device's memory, given back when dropped.
pub struct Lease {
    pub(super) device: Device,
    held: Held,
}

enum Held {
    Bytes(usize),
    Buffer(Tensor),
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut memory = self.device.account();
        match &self.held {
            Held::Bytes(bytes) => memory.held_bytes -= bytes,
            Held::Buffer(buffer) => memory.idle.push(Idle { buffer: buffer.clone(), used_since_trim: true }),
        }
    }
}
