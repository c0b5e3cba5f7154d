//! The account of a device's memory: what is held, the limit, and the buffers that wait to be used again.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::DType;
use peft_kernels::cpu::release_free_memory;

use super::storage::Storage;
use crate::error::{Error, Result};

/// So much freed memory may stay with the allocator. Returning it more often would cost time for little.
const MAX_FREED_BYTES: usize = 8 << 20;

/// Clones are the same account.
#[derive(Clone)]
pub(super) struct Account(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    device_name: String,
    held_bytes: usize,
    peak_bytes: usize,
    peak_bytes_in_use: usize,
    limit: Option<usize>,
    idle: Vec<Idle>,
    /// The host memory that was freed since the allocator last returned its free memory to the system.
    freed_host_bytes: usize,
    reservation: Option<Reservation>,
}

/// A value with a row for each of a micro-batch's `tokens` gets a buffer with room for `most_tokens`.
#[derive(Debug, Clone, Copy)]
pub struct Reservation {
    pub tokens: usize,
    pub most_tokens: usize,
}

struct Idle {
    storage: Storage,
    used_since_trim: bool,
}

impl State {
    fn release(&mut self, index: usize) {
        let Idle { storage, .. } = self.idle.remove(index);
        self.held_bytes -= storage.bytes();
        if let Storage::Host(_) = storage {
            self.freed_host_bytes += storage.bytes();
        }
    }

    fn return_freed_memory(&mut self) {
        if self.freed_host_bytes >= MAX_FREED_BYTES {
            self.freed_host_bytes = 0;
            release_free_memory();
        }
    }

    fn release_idle(&mut self, unwanted: impl Fn(&Idle) -> bool) {
        while let Some(index) = self.idle.iter().rposition(&unwanted) {
            self.release(index);
        }
    }

    /// Frees buffers that this batch has not used, so that a change of size does not raise the peak.
    fn release_stale(&mut self, target: usize) {
        while self.held_bytes > target
            && let Some(index) = self.idle.iter().position(|idle| !idle.used_since_trim)
        {
            self.release(index);
        }
    }

    /// Idle buffers make room, the longest idle first.
    fn hold(&mut self, bytes: usize) -> Result<()> {
        while self.limit.is_some_and(|limit| self.held_bytes + bytes > limit) {
            if self.idle.is_empty() {
                return Err(Error::out_of_memory(format!("{} is out of memory", self.device_name)));
            }
            self.release(0);
        }
        self.held_bytes += bytes;
        self.note_peaks();
        Ok(())
    }

    fn bytes_in_use(&self) -> usize {
        self.held_bytes - self.idle.iter().map(|idle| idle.storage.bytes()).sum::<usize>()
    }

    fn note_peaks(&mut self) {
        self.peak_bytes = self.peak_bytes.max(self.held_bytes);
        self.peak_bytes_in_use = self.peak_bytes_in_use.max(self.bytes_in_use());
    }

    /// Takes the smallest idle buffer that has `len` elements, and no more than twice as many.
    fn take_idle(&mut self, len: usize, dtype: DType) -> Option<Storage> {
        let fits = |storage: &Storage| storage.dtype() == dtype && (len..=2 * len).contains(&storage.len());
        // Of equal fits, the last returned is likeliest to be in the cache.
        let candidates = self.idle.iter().enumerate().rev().filter(|(_, idle)| fits(&idle.storage));
        let (index, _) = candidates.min_by_key(|(_, idle)| idle.storage.len())?;
        Some(self.idle.remove(index).storage)
    }
}

impl Account {
    pub fn new(device_name: &str) -> Self {
        Self(Arc::new(Mutex::new(State { device_name: device_name.to_owned(), ..State::default() })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn limit_to(&self, bytes: usize) {
        self.state().limit = Some(bytes);
    }

    pub fn limit(&self) -> Option<usize> {
        self.state().limit
    }

    pub fn free_bytes(&self) -> Option<usize> {
        let state = self.state();
        Some(state.limit?.saturating_sub(state.bytes_in_use()))
    }

    pub fn peak_bytes(&self) -> usize {
        self.state().peak_bytes
    }

    pub fn peak_bytes_in_use(&self) -> usize {
        self.state().peak_bytes_in_use
    }

    pub fn trim(&self) {
        let mut state = self.state();
        state.release_idle(|idle| !idle.used_since_trim);
        state.return_freed_memory();
        for idle in &mut state.idle {
            idle.used_since_trim = false;
        }
    }

    pub fn settle(&self) {
        let mut state = self.state();
        state.release_idle(|_| true);
        state.return_freed_memory();
        state.peak_bytes_in_use = state.held_bytes;
    }

    pub fn reserve(&self, reservation: Option<Reservation>) {
        self.state().reservation = reservation;
    }

    pub fn charge(&self, bytes: usize) -> Result<Lease> {
        self.state().hold(bytes)?;
        Ok(Lease { account: self.clone(), held: Held::Bytes(bytes) })
    }

    /// Lends a buffer with room for a matrix, and any contents. `allocate` makes one of exactly the given length.
    pub fn lend(
        &self,
        [rows, cols]: [usize; 2],
        dtype: DType,
        allocate: impl FnOnce(usize) -> Result<Storage>,
    ) -> Result<(Storage, Lease)> {
        let mut state = self.state();
        let len = match state.reservation {
            Some(Reservation { tokens, most_tokens }) if rows == tokens => most_tokens.max(rows) * cols,
            _ => rows * cols,
        };
        let storage = match state.take_idle(len, dtype) {
            Some(storage) => storage,
            None => {
                let held_before = state.held_bytes;
                // Buffers left from a smaller batch will not be wanted before this one ends.
                state.release_idle(|idle| !idle.used_since_trim && idle.storage.len() < len);
                let bytes = len * dtype.size_in_bytes();
                state.release_stale(held_before.saturating_sub(bytes));
                state.hold(bytes)?;
                state.return_freed_memory();
                allocate(len).inspect_err(|_| state.held_bytes -= bytes)?
            }
        };
        state.note_peaks();
        let lease = Lease { account: self.clone(), held: Held::Buffer(storage.clone()) };
        Ok((storage, lease))
    }
}

/// A claim on a device's memory, given back when dropped.
pub struct Lease {
    account: Account,
    held: Held,
}

enum Held {
    Bytes(usize),
    Buffer(Storage),
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.account.state();
        match &self.held {
            Held::Bytes(bytes) => state.held_bytes -= bytes,
            Held::Buffer(storage) => {
                state.idle.push(Idle { storage: storage.clone(), used_since_trim: true })
            }
        }
    }
}
