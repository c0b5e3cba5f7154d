//! A matrix together with the device that holds it.

use std::sync::Arc;

use candle_core::{DType, Device::Cpu, Tensor};

use crate::backend::cpu::{self as host, Locked};
use super::memory::{Lease, bytes_of};
use super::{Backend, Device};
use crate::error::Result;
use peft_kernels::cpu::Mat;

/// A contiguous matrix. Clones share their memory.
///
/// Activations have their device's storage type. Parameters, norms' weights and angles are f32.
#[derive(Clone)]
pub struct Value {
    /// It may lie in a buffer that is reused once the lease ends, so no view of it may outlive this.
    tensor: Tensor,
    lease: Arc<Lease>,
}

impl Value {
    /// In f32.
    pub fn from_vec(device: &Device, values: Vec<f32>, shape: [usize; 2]) -> Result<Self> {
        Self::from_host(device, &Tensor::from_vec(values, &shape, &Cpu)?)
    }

    /// A CPU tensor as activations.
    pub fn activations(device: &Device, tensor: &Tensor) -> Result<Self> {
        Self::from_host(device, &tensor.to_dtype(device.dtype())?)
    }

    fn from_host(device: &Device, tensor: &Tensor) -> Result<Self> {
        let (Some(gpu), (rows, cols)) = (device.gpu(), tensor.dims2()?) else {
            return Self::adopt(device, tensor.to_device(device.candle())?);
        };
        let (value, locked) = (Self::exact(device, [rows, cols], tensor.dtype())?, Locked::new(tensor)?);
        gpu.overwrite(&value.tensor, locked.bytes()?).map(|()| value)
    }

    /// In f32.
    pub fn zeros(device: &Device, shape: [usize; 2]) -> Result<Self> {
        Self::exact(device, shape, DType::F32)
    }

    /// Zeros in memory of their own, which is freed with them.
    fn exact(device: &Device, shape: [usize; 2], dtype: DType) -> Result<Self> {
        let lease = Arc::new(device.charge(shape[0] * shape[1] * dtype.size_in_bytes())?);
        Ok(Self { tensor: Tensor::zeros(&shape, dtype, device.candle())?, lease })
    }

    /// Takes over a newly computed tensor.
    pub(super) fn adopt(device: &Device, tensor: Tensor) -> Result<Self> {
        tensor.dims2()?;
        let tensor = tensor.detach().contiguous()?;
        Ok(Self { lease: Arc::new(device.charge(bytes_of(&tensor))?), tensor })
    }

    /// A tensor whose memory is in the account already.
    pub(super) fn borrowed(device: &Device, tensor: &Tensor) -> Result<Self> {
        Ok(Self { tensor: tensor.clone(), lease: Arc::new(device.charge(0)?) })
    }

    /// A newly computed tensor as activations.
    pub(super) fn rounded(device: &Device, tensor: &Tensor) -> Result<Self> {
        Self::adopt(device, tensor.to_dtype(device.dtype())?)
    }

    /// Activations with any contents, for a kernel to fill.
    pub(super) fn scratch(device: &Device, shape: [usize; 2]) -> Result<Self> {
        Self::scratch_as(device, shape, device.dtype())
    }

    pub(super) fn scratch_as(device: &Device, shape: [usize; 2], dtype: DType) -> Result<Self> {
        let (buffer, lease) = device.lend(shape[0] * shape[1], dtype)?;
        Ok(Self {
            tensor: buffer.narrow(0, 0, shape[0] * shape[1])?.reshape(&shape)?,
            lease: Arc::new(lease),
        })
    }

    pub fn device(&self) -> &Device {
        &self.lease.device
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.tensor.dims()[0], self.tensor.dims()[1]]
    }

    pub(super) fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// In f32, for a portable form.
    pub(super) fn widened(&self) -> Result<Tensor> {
        Ok(self.tensor.to_dtype(DType::F32)?)
    }

    /// On a GPU, this waits for all work that is queued.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        match self.device().gpu() {
            Some(gpu) => gpu.download(&self.tensor),
            None => Ok(self.widened()?.flatten_all()?.to_vec1()?),
        }
    }

    pub(super) fn reshaped(&self, shape: [usize; 2]) -> Result<Self> {
        Ok(Self { tensor: self.tensor.reshape(&shape)?, lease: self.lease.clone() })
    }

    /// Its rows, followed by those of `more`.
    pub fn extended(&self, more: &Self) -> Result<Self> {
        let device = shared_device("extend", [self, more])?;
        Self::adopt(device, Tensor::cat(&[&self.tensor, &more.tensor], 0)?)
    }

    /// Of a value in f32.
    pub fn overwrite(&self, values: &[f32]) -> Result<()> {
        match self.device().backend() {
            Backend::Portable => {
                self.assign(&Tensor::from_slice(values, &self.shape(), self.tensor.device())?)
            }
            Backend::Cpu { .. } => self.write(|own| own.copy_from_slice(values)),
            Backend::Gpu(gpu) => gpu.overwrite(&self.tensor, values),
        }
    }

    pub(super) fn write<R>(&self, change: impl FnOnce(&mut [f32]) -> R) -> Result<R> {
        host::write(&self.tensor, change)
    }

    /// Overwrites it in place, by plain candle operations.
    pub(super) fn assign(&self, tensor: &Tensor) -> Result<()> {
        Ok(self.tensor.slice_set(&tensor.to_dtype(self.tensor.dtype())?.contiguous()?, 0, 0)?)
    }

    pub(super) fn clear(&self) -> Result<()> {
        match self.device().backend() {
            Backend::Portable => self.assign(&self.tensor.zeros_like()?),
            Backend::Cpu { .. } => self.write(|values| values.fill(0.0)),
            Backend::Gpu(gpu) => gpu.clear(&self.tensor),
        }
    }
}

/// The device of all of an operation's inputs, of which there is at least one.
pub(super) fn shared_device<'a, const N: usize>(
    operation: &str,
    values: [&'a Value; N],
) -> Result<&'a Device> {
    let device = values[0].device();
    values.iter().try_for_each(|value| device.expect_same(operation, value.device()))?;
    Ok(device)
}

/// Gives a CPU kernel its inputs.
pub(super) fn with_mats<const N: usize, R>(
    values: [&Value; N],
    kernel: impl FnOnce([Mat; N]) -> Result<R>,
) -> Result<R> {
    let locks = values.iter().map(|value| Locked::new(&value.tensor)).collect::<Result<Vec<_>>>()?;
    let mats = locks.iter().map(Locked::mat).collect::<Result<Vec<_>>>()?;
    kernel(std::array::from_fn(|index| mats[index]))
}

/// Runs a CPU kernel whose one output has the shape of its first input.
pub(super) fn compute<const N: usize>(
    inputs: [&Value; N],
    kernel: impl FnOnce(&mut [f32], [Mat; N]),
) -> Result<Value> {
    let out = Value::scratch(inputs[0].device(), inputs[0].shape())?;
    with_mats(inputs, |mats| out.write(|out| kernel(out, mats)))?;
    Ok(out)
}

/// Runs a CUDA kernel likewise.
pub(super) fn launch(like: &Value, kernel: impl FnOnce(&Tensor) -> Result<()>) -> Result<Value> {
    let out = Value::scratch(like.device(), like.shape())?;
    kernel(&out.tensor).map(|()| out)
}

/// A trained matrix. Backward passes add to its gradient, and the optimizer changes its value in place.
pub struct Parameter {
    pub value: Value,
    pub gradient: Value,
    /// The value in the device's 16-bit storage type, if it has one. The optimizer keeps it up to date.
    pub(super) rounded: Option<Value>,
}

impl Parameter {
    pub fn new(device: &Device, values: Vec<f32>, shape: [usize; 2]) -> Result<Self> {
        let tensor = Tensor::from_vec(values, &shape, &Cpu)?;
        Ok(Self {
            value: Value::from_host(device, &tensor)?,
            gradient: Value::zeros(device, shape)?,
            rounded: (device.dtype() != DType::F32)
                .then(|| Value::activations(device, &tensor))
                .transpose()?,
        })
    }

    /// What products use.
    pub(super) fn operand(&self) -> &Value {
        self.rounded.as_ref().unwrap_or(&self.value)
    }

    pub fn len(&self) -> usize {
        self.value.tensor.elem_count()
    }

    /// Adds `scale` times the gradient of the sum of the weights' magnitudes, and returns that sum.
    pub fn add_l1_gradient(&self, scale: f64) -> Result<f64> {
        let weights = self.value.tensor();
        self.gradient.assign(&((weights.sign()? * scale)? + self.gradient.tensor())?)?;
        Ok(weights.abs()?.sum(1)?.to_vec1::<f32>()?.into_iter().map(f64::from).sum())
    }

    pub fn clear_gradient(&self) -> Result<()> {
        self.gradient.clear()
    }
}
