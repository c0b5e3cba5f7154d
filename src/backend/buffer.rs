//! A matrix in an accelerator's memory.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use candle_core::DType;

use crate::error::{Error, Result};

/// A contiguous matrix that only its accelerator can read. Clones and views share the memory, which is freed
/// with the last of them.
#[derive(Clone)]
pub struct Buffer {
    memory: Arc<dyn Any + Send + Sync>,
    /// The number of elements between the start of the memory and the start of this matrix.
    offset: usize,
    shape: [usize; 2],
    dtype: DType,
}

impl Buffer {
    /// `memory` is a back end's own handle, and has room for the whole matrix.
    pub fn new(memory: impl Any + Send + Sync, shape: [usize; 2], dtype: DType) -> Self {
        Self { memory: Arc::new(memory), offset: 0, shape, dtype }
    }

    /// The handle that [`Self::new`] was given.
    pub fn memory<T: Any>(&self) -> Result<&T> {
        self.memory.downcast_ref().ok_or_else(|| Error::failure("a kernel got a buffer of another back end"))
    }

    pub fn offset_bytes(&self) -> usize {
        self.offset * self.dtype.size_in_bytes()
    }

    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    pub fn rows(&self) -> usize {
        self.shape[0]
    }

    pub fn cols(&self) -> usize {
        self.shape[1]
    }

    pub fn len(&self) -> usize {
        self.rows() * self.cols()
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.size_in_bytes()
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The elements from number `first` on, as a matrix of `shape`.
    pub fn view(&self, first: usize, shape: [usize; 2]) -> Result<Self> {
        if first + shape[0] * shape[1] > self.len() {
            return Err(Error::failure("a view reaches past the end of its buffer"));
        }
        Ok(Self { memory: self.memory.clone(), offset: self.offset + first, shape, dtype: self.dtype })
    }

    pub fn rows_in(&self, rows: Range<usize>) -> Result<Self> {
        self.view(rows.start * self.cols(), [rows.len(), self.cols()])
    }
}
