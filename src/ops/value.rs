//! A matrix together with the device that holds it.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device::Cpu, Tensor};

use super::device::{Backend, Device};
use super::memory::Lease;
use super::storage::{Storage, bytes_of};
use crate::backend::Buffer;
use crate::backend::calls::CopyBuffer;
use crate::backend::cpu::{self, Locked};
use crate::error::{Error, Result};

/// A contiguous matrix that owns its memory. Clones share it.
///
/// Activations have their device's storage type. Parameters, norms' weights and angles are f32.
#[derive(Clone)]
pub struct Value {
    device: Device,
    shape: [usize; 2],
    /// It may lie in a buffer that is reused once the lease ends, so no view of it may outlive this value.
    storage: Storage,
    lease: Arc<Lease>,
}

impl Value {
    /// A value in f32.
    pub fn from_vec(device: &Device, values: Vec<f32>, shape: [usize; 2]) -> Result<Self> {
        Self::adopt(device, Tensor::from_vec(values, &shape, &Cpu)?)
    }

    /// A host tensor, rounded to the device's storage type.
    pub fn activations(device: &Device, tensor: &Tensor) -> Result<Self> {
        Self::adopt(device, tensor.to_dtype(device.dtype())?)
    }

    /// Takes over a host tensor that nothing else will change. A GPU gets a copy, which the host does not wait
    /// for.
    pub(super) fn adopt(device: &Device, tensor: Tensor) -> Result<Self> {
        let shape = tensor.dims2()?.into();
        let tensor = tensor.detach().contiguous()?;
        let lease = device.charge(bytes_of(&tensor))?;
        let Some(gpu) = device.accelerator() else {
            return Ok(Self::new(device, shape, Storage::Host(tensor), lease));
        };
        let storage = Storage::on_gpu(gpu, shape, tensor.dtype())?;
        gpu.send(Locked::new(&tensor)?.bytes()?, storage.buffer()?)?;
        Ok(Self::new(device, shape, storage, lease))
    }

    /// Zeros in f32.
    pub fn zeros(device: &Device, shape: [usize; 2]) -> Result<Self> {
        let value = Self::exact(device, shape, DType::F32)?;
        if device.is_gpu() {
            value.clear()?;
        }
        Ok(value)
    }

    /// A value in memory of its own, which is freed with it. On a GPU it has any contents, and else zeros.
    pub(super) fn exact(device: &Device, shape: [usize; 2], dtype: DType) -> Result<Self> {
        let lease = device.charge(shape[0] * shape[1] * dtype.size_in_bytes())?;
        let storage = match device.accelerator() {
            Some(gpu) => Storage::on_gpu(gpu, shape, dtype)?,
            None => Storage::Host(Tensor::zeros(&shape, dtype, &Cpu)?),
        };
        Ok(Self::new(device, shape, storage, lease))
    }

    /// A value in memory that is in the device's account already.
    pub(super) fn borrowed(device: &Device, storage: &Storage, shape: [usize; 2]) -> Result<Self> {
        Ok(Self::new(device, shape, storage.view(0, shape)?, device.charge(0)?))
    }

    /// Activations with any contents, for a kernel to fill.
    pub(super) fn scratch(device: &Device, shape: [usize; 2]) -> Result<Self> {
        Self::scratch_as(device, shape, device.dtype())
    }

    pub(super) fn scratch_as(device: &Device, shape: [usize; 2], dtype: DType) -> Result<Self> {
        let (storage, lease) = device.lend(shape, dtype)?;
        Ok(Self::new(device, shape, storage.view(0, shape)?, lease))
    }

    /// New activations that `kernel` fills on a GPU.
    pub(super) fn launched(
        device: &Device,
        shape: [usize; 2],
        kernel: impl FnOnce(&Buffer) -> Result<()>,
    ) -> Result<Self> {
        let out = Self::scratch(device, shape)?;
        kernel(out.buffer()?)?;
        Ok(out)
    }

    fn new(device: &Device, shape: [usize; 2], storage: Storage, lease: Lease) -> Self {
        Self { device: device.clone(), shape, storage, lease: Arc::new(lease) }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    pub(super) fn len(&self) -> usize {
        self.shape[0] * self.shape[1]
    }

    pub(super) fn dtype(&self) -> DType {
        self.storage.dtype()
    }

    /// Fails unless the value is on a CPU.
    pub(super) fn tensor(&self) -> Result<&Tensor> {
        self.storage.tensor()
    }

    /// Fails unless the value is on a GPU.
    pub(super) fn buffer(&self) -> Result<&Buffer> {
        self.storage.buffer()
    }

    /// The tensor itself on a CPU, or a copy from a GPU.
    pub(super) fn to_host(&self) -> Result<Tensor> {
        self.storage.to_host()
    }

    /// The value on the host in f32, for a portable form.
    pub(super) fn widened(&self) -> Result<Tensor> {
        Ok(self.to_host()?.to_dtype(DType::F32)?)
    }

    /// On a GPU, this waits for all work that is queued.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        Ok(self.widened()?.flatten_all()?.to_vec1()?)
    }

    /// The elements from number `first` on as a matrix of `shape`, in the same memory.
    pub(super) fn view(&self, first: usize, shape: [usize; 2]) -> Result<Self> {
        let storage = self.storage.view(first, shape)?;
        Ok(Self { device: self.device.clone(), shape, storage, lease: self.lease.clone() })
    }

    /// Some neighbouring rows, in the same memory.
    pub fn rows_in(&self, rows: Range<usize>) -> Result<Self> {
        let cols = self.shape[1];
        self.view(rows.start * cols, [rows.len(), cols])
    }

    /// The same values, in memory of their own.
    pub fn copied(&self) -> Result<Self> {
        let copy = Self::exact(&self.device, self.shape, self.dtype())?;
        copy.copy_from(self)?;
        Ok(copy)
    }

    /// Overwrites it with another value of its device, shape and type.
    pub(super) fn copy_from(&self, source: &Self) -> Result<()> {
        self.expect_beside("a copy", source, self.shape)?;
        match self.device.accelerator() {
            Some(gpu) => gpu.copy(CopyBuffer { to: self.buffer()?, from: source.buffer()? }),
            None => self.assign(source.tensor()?),
        }
    }

    /// The rows of all `parts`, of which there is at least one.
    pub fn concatenated(parts: &[&Self]) -> Result<Self> {
        let first = parts[0];
        let [_, cols] = first.shape;
        for part in parts {
            first.expect_beside("joining rows", part, [part.shape[0], cols])?;
        }
        if parts.len() == 1 {
            // candle would return a view of the part, which could outlive its buffer.
            return Ok(first.clone());
        }
        let Some(gpu) = first.device.accelerator() else {
            let tensors = parts.iter().map(|part| part.tensor()).collect::<Result<Vec<_>>>()?;
            return Self::adopt(&first.device, Tensor::cat(&tensors, 0)?);
        };
        let rows = parts.iter().map(|part| part.shape[0]).sum();
        let out = Self::exact(&first.device, [rows, cols], first.dtype())?;
        let mut done = 0;
        for part in parts {
            gpu.copy(CopyBuffer { to: &out.buffer()?.view(done, part.shape)?, from: part.buffer()? })?;
            done += part.len();
        }
        Ok(out)
    }

    /// Overwrites a value in f32.
    pub fn overwrite(&self, values: &[f32]) -> Result<()> {
        if values.len() != self.len() {
            return Err(Error::failure(format!("{} values do not fill {:?}", values.len(), self.shape)));
        }
        match self.device.accelerator() {
            Some(gpu) => gpu.send(bytemuck::cast_slice(values), self.buffer()?),
            None => self.write(|own| own.copy_from_slice(values)),
        }
    }

    /// Lets a CPU's kernel write to a value in f32.
    pub(super) fn write<R>(&self, change: impl FnOnce(&mut [f32]) -> R) -> Result<R> {
        cpu::write(self.tensor()?, change)
    }

    /// Overwrites it with a host tensor, rounded to its type.
    pub(super) fn assign(&self, tensor: &Tensor) -> Result<()> {
        self.storage.assign(tensor)
    }

    pub(super) fn clear(&self) -> Result<()> {
        match (self.device.accelerator(), self.device.backend()) {
            (Some(gpu), _) => gpu.clear(self.buffer()?),
            (None, Backend::Cpu { .. }) => self.write(|values| values.fill(0.0)),
            (None, _) => self.assign(&self.tensor()?.zeros_like()?),
        }
    }

    /// Fails unless `other` is on this value's device and has `shape`.
    pub(super) fn expect_beside(&self, operation: &str, other: &Self, shape: [usize; 2]) -> Result<()> {
        self.device.expect_same(operation, &other.device)?;
        expect_shape(operation, other.shape, shape)
    }
}

/// The buffer of an operand that a kernel may go without.
pub(super) fn optional_buffer(value: Option<&Value>) -> Result<Option<&Buffer>> {
    value.map(Value::buffer).transpose()
}

pub(super) fn expect_shape(operation: &str, got: [usize; 2], wanted: [usize; 2]) -> Result<()> {
    if got == wanted {
        return Ok(());
    }
    Err(Error::failure(format!("{operation} got the shape {got:?}, and needs {wanted:?}")))
}

/// Fails unless all `indices` are below `count`.
pub(super) fn expect_below(operation: &str, indices: &[u32], count: usize) -> Result<()> {
    match indices.iter().find(|index| **index as usize >= count) {
        Some(index) => {
            Err(Error::failure(format!("{operation} got the index {index}, and has only {count}")))
        }
        None => Ok(()),
    }
}
