//! The memory of a matrix: a tensor on the host, or a buffer on a GPU.

use std::sync::Arc;

use candle_core::{DType, Tensor};

use crate::backend::{Accelerator, Buffer};
use crate::error::{Error, Result};

/// It is contiguous. Clones and views share the memory.
#[derive(Clone)]
pub enum Storage {
    Host(Tensor),
    Gpu(Arc<dyn Accelerator>, Buffer),
}

impl Storage {
    /// It has any contents.
    pub fn on_gpu(gpu: &Arc<dyn Accelerator>, shape: [usize; 2], dtype: DType) -> Result<Self> {
        Ok(Self::Gpu(gpu.clone(), gpu.allocate(shape, dtype)?))
    }

    /// A copy of a host tensor on `gpu`, or the tensor itself without one.
    pub fn of(gpu: Option<&Arc<dyn Accelerator>>, tensor: Tensor) -> Result<Self> {
        let Some(gpu) = gpu else { return Ok(Self::Host(tensor)) };
        let shape = tensor.dims2().map_or([1, tensor.elem_count()], Into::into);
        let storage = Self::on_gpu(gpu, shape, tensor.dtype())?;
        storage.assign(&tensor)?;
        Ok(storage)
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Host(tensor) => tensor.elem_count(),
            Self::Gpu(_, buffer) => buffer.len(),
        }
    }

    pub fn dtype(&self) -> DType {
        match self {
            Self::Host(tensor) => tensor.dtype(),
            Self::Gpu(_, buffer) => buffer.dtype(),
        }
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.dtype().size_in_bytes()
    }

    /// The elements from number `first` on, as a matrix of `shape`.
    pub fn view(&self, first: usize, shape: [usize; 2]) -> Result<Self> {
        Ok(match self {
            Self::Host(tensor) => {
                Self::Host(tensor.flatten_all()?.narrow(0, first, shape[0] * shape[1])?.reshape(&shape)?)
            }
            Self::Gpu(gpu, buffer) => Self::Gpu(gpu.clone(), buffer.view(first, shape)?),
        })
    }

    /// What a CPU's kernel reads.
    pub fn tensor(&self) -> Result<&Tensor> {
        match self {
            Self::Host(tensor) => Ok(tensor),
            Self::Gpu(..) => Err(Error::failure("a GPU's memory was used as the host's")),
        }
    }

    /// What a GPU's kernel reads.
    pub fn buffer(&self) -> Result<&Buffer> {
        match self {
            Self::Host(_) => Err(Error::failure("the host's memory was used as a GPU's")),
            Self::Gpu(_, buffer) => Ok(buffer),
        }
    }

    /// The tensor itself, or a copy from the GPU, which waits for all work that is queued there.
    pub fn to_host(&self) -> Result<Tensor> {
        match self {
            Self::Host(tensor) => Ok(tensor.clone()),
            Self::Gpu(gpu, buffer) => gpu.download(buffer),
        }
    }

    /// Overwrites it with a host tensor of its shape, rounded to its type.
    pub fn assign(&self, values: &Tensor) -> Result<()> {
        let values = values.to_dtype(self.dtype())?.contiguous()?;
        match self {
            Self::Host(tensor) => Ok(tensor.slice_set(&values, 0, 0)?),
            Self::Gpu(gpu, buffer) => gpu.upload(&values, buffer),
        }
    }
}

pub fn bytes_of(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}
