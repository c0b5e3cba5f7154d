//! A matrix together with the place that holds it.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};

use super::host::{self, Locked};
use super::memory::{Lease, bytes_of};
use super::{Form, Place};
use crate::error::Result;
use peft_kernels::cpu::Mat;

/// A contiguous matrix. Clones share their memory.
///
/// Activations have their place's storage type. Parameters, norms' weights and angles are f32.
#[derive(Clone)]
pub struct Value {
    /// It may lie in a buffer that is reused once the lease ends, so no view of it may outlive this.
    tensor: Tensor,
    lease: Arc<Lease>,
}

impl Value {
    /// In f32.
    pub fn from_vec(place: &Place, values: Vec<f32>, shape: [usize; 2]) -> Result<Self> {
        Self::from_host(place, &Tensor::from_vec(values, &shape, &Device::Cpu)?)
    }

    /// A CPU tensor as activations.
    pub fn activations(place: &Place, tensor: &Tensor) -> Result<Self> {
        Self::from_host(place, &tensor.to_dtype(place.dtype())?)
    }

    fn from_host(place: &Place, tensor: &Tensor) -> Result<Self> {
        let (Some(gpu), (rows, cols)) = (place.gpu(), tensor.dims2()?) else {
            return Self::adopt(place, tensor.to_device(place.device())?);
        };
        let (value, locked) = (Self::exact(place, [rows, cols], tensor.dtype())?, Locked::new(tensor)?);
        gpu.overwrite(&value.tensor, locked.bytes()?).map(|()| value)
    }

    /// In f32.
    pub fn zeros(place: &Place, shape: [usize; 2]) -> Result<Self> {
        Self::exact(place, shape, DType::F32)
    }

    /// Zeros in memory of their own, which is freed with them.
    fn exact(place: &Place, shape: [usize; 2], dtype: DType) -> Result<Self> {
        let lease = Arc::new(place.charge(shape[0] * shape[1] * dtype.size_in_bytes())?);
        Ok(Self { tensor: Tensor::zeros(&shape, dtype, place.device())?, lease })
    }

    /// Takes over a newly computed tensor.
    pub(super) fn adopt(place: &Place, tensor: Tensor) -> Result<Self> {
        tensor.dims2()?;
        let tensor = tensor.detach().contiguous()?;
        Ok(Self { lease: Arc::new(place.charge(bytes_of(&tensor))?), tensor })
    }

    /// A tensor whose memory is in the account already.
    pub(super) fn borrowed(place: &Place, tensor: &Tensor) -> Result<Self> {
        Ok(Self { tensor: tensor.clone(), lease: Arc::new(place.charge(0)?) })
    }

    /// A newly computed tensor as activations.
    pub(super) fn rounded(place: &Place, tensor: &Tensor) -> Result<Self> {
        Self::adopt(place, tensor.to_dtype(place.dtype())?)
    }

    /// Activations with any contents, for a kernel to fill.
    pub(super) fn scratch(place: &Place, shape: [usize; 2]) -> Result<Self> {
        Self::scratch_as(place, shape, place.dtype())
    }

    pub(super) fn scratch_as(place: &Place, shape: [usize; 2], dtype: DType) -> Result<Self> {
        let (buffer, lease) = place.lend(shape[0] * shape[1], dtype)?;
        Ok(Self {
            tensor: buffer.narrow(0, 0, shape[0] * shape[1])?.reshape(&shape)?,
            lease: Arc::new(lease),
        })
    }

    pub fn place(&self) -> &Place {
        &self.lease.place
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
        match self.place().gpu() {
            Some(gpu) => gpu.download(&self.tensor),
            None => Ok(self.widened()?.flatten_all()?.to_vec1()?),
        }
    }

    pub(super) fn reshaped(&self, shape: [usize; 2]) -> Result<Self> {
        Ok(Self { tensor: self.tensor.reshape(&shape)?, lease: self.lease.clone() })
    }

    /// Its rows, followed by those of `more`.
    pub fn extended(&self, more: &Self) -> Result<Self> {
        let place = shared_place("extend", [self, more])?;
        Self::adopt(place, Tensor::cat(&[&self.tensor, &more.tensor], 0)?)
    }

    /// Of a value in f32.
    pub fn overwrite(&self, values: &[f32]) -> Result<()> {
        match self.place().fused_form() {
            Form::Portable => self.assign(&Tensor::from_slice(values, &self.shape(), self.tensor.device())?),
            Form::Cpu { .. } => self.write(|own| own.copy_from_slice(values)),
            Form::Gpu(gpu) => gpu.overwrite(&self.tensor, values),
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
        match self.place().fused_form() {
            Form::Portable => self.assign(&self.tensor.zeros_like()?),
            Form::Cpu { .. } => self.write(|values| values.fill(0.0)),
            Form::Gpu(gpu) => gpu.clear(&self.tensor),
        }
    }
}

/// The place of all of an operation's inputs, of which there is at least one.
pub(super) fn shared_place<'a, const N: usize>(operation: &str, values: [&'a Value; N]) -> Result<&'a Place> {
    let place = values[0].place();
    values.iter().try_for_each(|value| place.expect_same(operation, value.place()))?;
    Ok(place)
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
    let out = Value::scratch(inputs[0].place(), inputs[0].shape())?;
    with_mats(inputs, |mats| out.write(|out| kernel(out, mats)))?;
    Ok(out)
}

/// Runs a CUDA kernel likewise.
pub(super) fn launch(like: &Value, kernel: impl FnOnce(&Tensor) -> Result<()>) -> Result<Value> {
    let out = Value::scratch(like.place(), like.shape())?;
    kernel(&out.tensor).map(|()| out)
}

/// A trained matrix. Backward passes add to its gradient, and the optimizer changes its value in place.
pub struct Parameter {
    pub value: Value,
    pub gradient: Value,
    /// The value in the place's 16-bit storage type, if it has one. The optimizer keeps it up to date.
    pub(super) rounded: Option<Value>,
}

impl Parameter {
    pub fn new(place: &Place, values: Vec<f32>, shape: [usize; 2]) -> Result<Self> {
        let tensor = Tensor::from_vec(values, &shape, &Device::Cpu)?;
        Ok(Self {
            value: Value::from_host(place, &tensor)?,
            gradient: Value::zeros(place, shape)?,
            rounded: (place.dtype() != DType::F32).then(|| Value::activations(place, &tensor)).transpose()?,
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
