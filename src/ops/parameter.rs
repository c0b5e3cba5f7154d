//! A matrix that is trained.

use candle_core::{DType, Device::Cpu, Tensor};

use super::device::Device;
use super::value::Value;
use crate::backend::Operation;
use crate::backend::calls::L1Penalty;
use crate::error::Result;

/// Backward passes add to its gradient, and the optimizer changes its value in place.
pub struct Parameter {
    pub value: Value,
    pub gradient: Value,
    /// The value in the device's 16-bit storage type, if it has one. The optimizer keeps it up to date.
    pub(super) rounded: Option<Value>,
}

impl Parameter {
    pub fn new(device: &Device, values: Vec<f32>, shape: [usize; 2]) -> Result<Self> {
        Self::from_tensor(device, Tensor::from_vec(values, &shape, &Cpu)?)
    }

    /// The same weights on `device`, with a gradient of zeros. From CPU to CPU, they stay in their memory.
    pub fn moved_to(self, device: &Device) -> Result<Self> {
        let tensor = self.value.widened()?;
        // The new gradient can then take the old one's memory.
        drop(self);
        Self::from_tensor(device, tensor)
    }

    fn from_tensor(device: &Device, tensor: Tensor) -> Result<Self> {
        let shape = tensor.dims2()?.into();
        // A trained embedding is large, so a GPU gets it in parts, and the host waits.
        let uploaded = |dtype| -> Result<Value> {
            if !device.is_gpu() {
                return Value::adopt(device, tensor.to_dtype(dtype)?);
            }
            let value = Value::exact(device, shape, dtype)?;
            value.assign(&tensor)?;
            Ok(value)
        };
        let value = uploaded(DType::F32)?;
        let gradient = Value::zeros(device, shape)?;
        let rounded = match device.dtype() {
            DType::F32 => None,
            dtype => Some(uploaded(dtype)?),
        };
        Ok(Self { value, gradient, rounded })
    }

    /// The copy that matmuls use.
    pub(super) fn operand(&self) -> &Value {
        self.rounded.as_ref().unwrap_or(&self.value)
    }

    pub fn len(&self) -> usize {
        self.value.len()
    }

    /// Adds `scale` times the gradient of the sum of the weights' magnitudes, and returns that sum.
    pub fn add_l1_gradient(&self, scale: f64) -> Result<f64> {
        let device = self.value.device();
        let row_sums = match device.gpu_for(Operation::Optimizer) {
            Some(gpu) => {
                // It bypasses the account: a step cannot be run again for lack of memory at this point.
                let sums = gpu.allocate([1, self.value.shape()[0]], DType::F32)?;
                gpu.l1_penalty(L1Penalty {
                    sums: &sums,
                    gradient: self.gradient.buffer()?,
                    weights: self.value.buffer()?,
                    scale: scale as f32,
                })?;
                gpu.download(&sums)?.flatten_all()?
            }
            None => {
                let weights = self.value.widened()?;
                self.gradient.assign(&((weights.sign()? * scale)? + self.gradient.widened()?)?)?;
                weights.abs()?.sum(1)?
            }
        };
        Ok(row_sums.to_vec1::<f32>()?.into_iter().map(f64::from).sum())
    }

    pub fn clear_gradient(&self) -> Result<()> {
        self.gradient.clear()
    }
}
