//! Moves activations between places, and puts them by in host memory.

use candle_core::{Device, Tensor};

use super::{Place, Value};
use crate::backend::cuda::Pinned;
use crate::error::Result;

/// Activations on their way, or put by for the backward pass.
pub enum Parcel {
    Here(Value),
    /// With the GPU that they came from, and their shape.
    OnHost(Pinned, Place, [usize; 2]),
}

impl Value {
    /// Queues its move to host memory, where its place is a GPU.
    pub fn offload(self) -> Result<Parcel> {
        let Some(gpu) = self.place().gpu() else { return Ok(Parcel::Here(self)) };
        Ok(Parcel::OnHost(gpu.stash(self.tensor())?, self.place().clone(), self.shape()))
    }

    /// The first half of a move: it does not wait.
    pub fn depart(self, to: &Place) -> Result<Parcel> {
        if self.place().is(to) { Ok(Parcel::Here(self)) } else { self.offload() }
    }
}

impl Parcel {
    /// The second half. Coming from another GPU, it waits for that one.
    pub fn arrive(self, to: &Place) -> Result<Value> {
        let on_host = match self {
            Self::Here(value) if value.place().is(to) => return Ok(value),
            // The copy is needed on a CPU too, where the value's buffer will be used again.
            Self::Here(value) => value.tensor().to_device(&Device::Cpu)?.force_contiguous()?,
            Self::OnHost(mut pinned, from, shape) => match from.gpu().filter(|_| from.is(to)) {
                Some(gpu) => {
                    let value = Value::scratch(to, shape)?;
                    return gpu.send(&mut pinned, 0, value.tensor()).map(|()| value);
                }
                None => Tensor::from_raw_buffer(pinned.values()?, from.dtype(), &shape, &Device::Cpu)?,
            },
        };
        Value::activations(to, &on_host)
    }
}
