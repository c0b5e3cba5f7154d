//! Moves activations between devices, and puts them by in host memory.

use candle_core::{Device::Cpu, Tensor};

use super::{Device, Value};
use crate::backend::cuda::Pinned;
use crate::error::Result;

/// Activations on their way, or put by for the backward pass.
pub enum Transfer {
    Here(Value),
    /// With the GPU that they came from, and their shape.
    OnHost(Pinned, Device, [usize; 2]),
}

impl Value {
    /// Queues its move to host memory, where its device is a GPU.
    pub fn offload(self) -> Result<Transfer> {
        let Some(gpu) = self.device().gpu() else { return Ok(Transfer::Here(self)) };
        Ok(Transfer::OnHost(gpu.stash(self.tensor())?, self.device().clone(), self.shape()))
    }

    /// The first half of a move: it does not wait.
    pub fn depart(self, to: &Device) -> Result<Transfer> {
        if self.device().is(to) { Ok(Transfer::Here(self)) } else { self.offload() }
    }
}

impl Transfer {
    /// The second half. Coming from another GPU, it waits for that one.
    pub fn arrive(self, to: &Device) -> Result<Value> {
        let on_host = match self {
            Self::Here(value) if value.device().is(to) => return Ok(value),
            // The copy is needed on a CPU too, where the value's buffer will be used again.
            Self::Here(value) => value.tensor().to_device(&Cpu)?.force_contiguous()?,
            Self::OnHost(mut pinned, from, shape) => match from.gpu().filter(|_| from.is(to)) {
                Some(gpu) => {
                    let value = Value::scratch(to, shape)?;
                    return gpu.send(&mut pinned, 0, value.tensor()).map(|()| value);
                }
                None => Tensor::from_raw_buffer(pinned.values()?, from.dtype(), &shape, &Cpu)?,
            },
        };
        Value::activations(to, &on_host)
    }
}
