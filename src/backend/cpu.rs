//! The memory of host tensors as slices, for the CPU's kernels, which are in the crate `peft-kernels`.

use std::cell::Cell;
use std::ops::{Deref, Range};

use candle_core::{CpuStorage, DType, InplaceOp1, Layout, Storage, Tensor, WithDType};

use crate::error::{Error, Result};
use peft_kernels::cpu::Mat;

fn contiguous(layout: &Layout) -> candle_core::Result<Range<usize>> {
    match layout.contiguous_offsets() {
        Some((start, end)) => Ok(start..end),
        None => Err(candle_core::Error::msg("a kernel got a strided tensor")),
    }
}

/// A tensor, locked for reading.
pub struct Locked<'a> {
    storage: Box<dyn Deref<Target = Storage> + 'a>,
    range: Range<usize>,
    tensor: &'a Tensor,
}

impl<'a> Locked<'a> {
    pub fn new(tensor: &'a Tensor) -> Result<Self> {
        let (storage, layout) = tensor.storage_and_layout();
        Ok(Self { storage: Box::new(storage), range: contiguous(layout)?, tensor })
    }

    pub fn slice<T: WithDType>(&self) -> Result<&[T]> {
        match &**self.storage {
            Storage::Cpu(storage) => Ok(&storage.as_slice()?[self.range.clone()]),
            _ => Err(Error::failure("a CPU kernel got a tensor of another device")),
        }
    }

    pub fn bytes(&self) -> Result<&[u8]> {
        match self.tensor.dtype() {
            DType::U8 => self.slice(),
            DType::F16 => self.slice::<half::f16>().map(bytemuck::cast_slice),
            DType::BF16 => self.slice::<half::bf16>().map(bytemuck::cast_slice),
            _ => self.slice::<f32>().map(bytemuck::cast_slice),
        }
    }

    pub fn mat(&self) -> Result<Mat<'_>> {
        let (rows, cols) = self.tensor.dims2()?;
        Ok(Mat::new(self.slice()?, rows, cols))
    }
}

/// Lets `change` write to an f32 tensor in place.
pub fn write<R>(tensor: &Tensor, change: impl FnOnce(&mut [f32]) -> R) -> Result<R> {
    struct Writer<F, R>(Cell<Option<F>>, Cell<Option<R>>);

    impl<R, F: FnOnce(&mut [f32]) -> R> InplaceOp1 for Writer<F, R> {
        fn name(&self) -> &'static str {
            "write"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
            if let (CpuStorage::F32(values), Some(change)) = (storage, self.0.take()) {
                self.1.set(Some(change(&mut values[contiguous(layout)?])));
            }
            Ok(())
        }
    }

    // candle takes the strides of an empty tensor for a broadcast, and refuses it.
    if tensor.elem_count() == 0 {
        return Ok(change(&mut []));
    }
    let writer = Writer(Cell::new(Some(change)), Cell::new(None));
    tensor.inplace_op1(&writer)?;
    writer.1.take().ok_or_else(|| Error::failure("a CPU kernel got a tensor that is not f32"))
}
