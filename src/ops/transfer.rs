//! Moves activations between devices, and keeps them in host memory for a backward pass.

use candle_core::{Device::Cpu, Tensor};

use super::device::Device;
use super::value::Value;
use crate::backend::Staging;
use crate::error::Result;

/// Activations on their way to a device, or kept for the backward pass.
pub enum Transfer {
    Here(Value),
    /// They have left the GPU `from`, or are queued to.
    OnHost {
        staging: Box<dyn Staging>,
        from: Device,
        shape: [usize; 2],
    },
}

impl Value {
    /// Queues its move to host memory, if its device is a GPU.
    pub fn offload(self) -> Result<Transfer> {
        let Some(gpu) = self.device().accelerator() else { return Ok(Transfer::Here(self)) };
        let staging = gpu.stash(self.buffer()?)?;
        Ok(Transfer::OnHost { staging, from: self.device().clone(), shape: self.shape() })
    }

    /// Starts a move to another device. It does not wait.
    pub fn depart(self, to: &Device) -> Result<Transfer> {
        if self.device().is(to) { Ok(Transfer::Here(self)) } else { self.offload() }
    }
}

impl Transfer {
    /// Finishes the move. Coming from another GPU, it waits for that one.
    pub fn arrive(self, to: &Device) -> Result<Value> {
        match self {
            Self::Here(value) if value.device().is(to) => Ok(value),
            // The copy is needed on a CPU too, where the value's buffer will be used again.
            Self::Here(value) => Value::activations(to, &value.to_host()?.force_contiguous()?),
            Self::OnHost { mut staging, from, shape } if from.is(to) => {
                Value::launched(to, shape, |buffer| staging.send(0, buffer))
            }
            Self::OnHost { mut staging, from, shape } => Value::activations(
                to,
                &Tensor::from_raw_buffer(staging.bytes()?, from.dtype(), &shape, &Cpu)?,
            ),
        }
    }
}
