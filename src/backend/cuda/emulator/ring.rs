//! Sums among the emulated GPUs of one process, in place of NCCL.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, Mutex, MutexGuard, PoisonError};

use candle_core::Tensor;

use super::memory::Memory;
use crate::backend::accelerator::{Collectives, Communicator};
use crate::backend::buffer::Buffer;
use crate::error::{Error, Result};

struct Ring {
    barrier: Barrier,
    /// What each member adds to the current sum.
    offers: Mutex<Vec<Option<Tensor>>>,
}

impl Ring {
    fn offers(&self) -> MutexGuard<'_, Vec<Option<Tensor>>> {
        self.offers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A ring's identifier is its index here. Its first member creates it.
static RINGS: Mutex<Vec<Option<Arc<Ring>>>> = Mutex::new(Vec::new());

/// One GPU's part in all rings.
#[derive(Clone)]
pub struct Rings {
    memory: Arc<Memory>,
    /// Whether a sum has been queued since the host last synchronized.
    is_summing: Arc<AtomicBool>,
}

impl Rings {
    pub fn new(memory: Arc<Memory>) -> Self {
        Self { memory, is_summing: Arc::default() }
    }

    /// On a GPU, allocating or loading a program can wait for a sum that waits for another GPU.
    pub fn expect_no_sum_under_way(&self) -> Result<()> {
        if self.is_summing.load(Ordering::Relaxed) {
            return Err(Error::failure("a GPU could deadlock: it allocates while NCCL's sum is under way"));
        }
        Ok(())
    }

    pub fn finish_sums(&self) {
        self.is_summing.store(false, Ordering::Relaxed);
    }
}

impl Collectives for Rings {
    fn new_ring_id(&self) -> Result<Vec<u8>> {
        let mut rings = RINGS.lock().unwrap_or_else(PoisonError::into_inner);
        rings.push(None);
        Ok((rings.len() - 1).to_le_bytes().to_vec())
    }

    fn join_ring(&self, id: &[u8], rank: usize, size: usize) -> Result<Box<dyn Communicator>> {
        let mut rings = RINGS.lock().unwrap_or_else(PoisonError::into_inner);
        let slot = id.try_into().ok().and_then(|id| rings.get_mut(usize::from_le_bytes(id)));
        let slot = slot.ok_or_else(|| Error::failure("emulated rings do not reach across processes"))?;
        let create = || Arc::new(Ring { barrier: Barrier::new(size), offers: Mutex::new(vec![None; size]) });
        Ok(Box::new(Member { ring: slot.get_or_insert_with(create).clone(), rank, gpu: self.clone() }))
    }
}

struct Member {
    ring: Arc<Ring>,
    rank: usize,
    gpu: Rings,
}

impl Communicator for Member {
    fn sum(&self, buffers: &[&Buffer]) -> Result<()> {
        self.gpu.is_summing.store(true, Ordering::Relaxed);
        for buffer in buffers {
            self.ring.offers()[self.rank] = Some(self.gpu.memory.read_floats(buffer)?);
            self.ring.barrier.wait();
            let offers: Vec<Tensor> = self.ring.offers().iter().flatten().cloned().collect();
            self.ring.barrier.wait();
            self.gpu.memory.write_floats(buffer, &Tensor::stack(&offers, 0)?.sum(0)?)?;
        }
        Ok(())
    }
}
