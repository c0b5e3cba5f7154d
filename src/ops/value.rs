//! A matrix together with the place that holds it.

use std::sync::Arc;

use candle_core::{DType, Tensor};

use super::host::{self, Locked};
use super::place::{Lease, Place, bytes_of};
use crate::error::Result;
use crate::kernels::cpu::Mat;

/// A contiguous f32 matrix. Clones share their memory.
#[derive(Clone)]
pub struct Value {
    /// It may lie in a buffer that is reused once the lease ends, so no view of it may outlive this.
    tensor: Tensor,
    lease: Arc<Lease>,
}

impl Value {
    pub fn from_vec(place: &Place, values: Vec<f32>, shape: [usize; 2]) -> Result<Self> {
        Self::adopt(place, Tensor::from_vec(values, &shape, place.device())?)
    }

    pub fn zeros(place: &Place, shape: [usize; 2]) -> Result<Self> {
        Self::adopt(place, Tensor::zeros(&shape, DType::F32, place.device())?)
    }

    /// Takes over a newly computed tensor.
    pub(super) fn adopt(place: &Place, tensor: Tensor) -> Result<Self> {
        tensor.dims2()?;
        let tensor = tensor.detach().contiguous()?;
        Ok(Self { lease: Arc::new(place.charge(bytes_of(&tensor))), tensor })
    }

    /// A value with any contents, for a kernel to fill.
    pub(super) fn scratch(place: &Place, shape: [usize; 2]) -> Result<Self> {
        let (buffer, lease) = place.lend(shape[0] * shape[1])?;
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

    pub fn to_vec(&self) -> Result<Vec<f32>> {
        Ok(self.tensor.flatten_all()?.to_vec1()?)
    }

    /// Its rows, followed by those of `more`.
    pub fn extended(&self, more: &Self) -> Result<Self> {
        let place = shared_place("extend", [self, more])?;
        Self::adopt(place, Tensor::cat(&[&self.tensor, &more.tensor], 0)?)
    }

    pub(super) fn write<R>(&self, change: impl FnOnce(&mut [f32]) -> R) -> Result<R> {
        host::write(&self.tensor, change)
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

/// A trained matrix. Backward passes add to its gradient, and the optimizer changes its value in place.
pub struct Parameter {
    pub value: Value,
    pub gradient: Value,
}

impl Parameter {
    pub fn new(value: Value) -> Result<Self> {
        Ok(Self { gradient: Value::zeros(value.place(), value.shape())?, value })
    }

    pub fn len(&self) -> usize {
        self.value.tensor.elem_count()
    }
}
