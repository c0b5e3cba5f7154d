//! An adapter's weights, and the linear layer that they belong to.

use std::sync::OnceLock;

use candle_core::{DType, Tensor};
use peft_kernels::Dropout;

use super::matmul::{Left, sum};
use super::parameter::Parameter;
use super::value::Value;
use super::weight::Weight;
use crate::error::Result;

/// It keeps DoRA's gain finite for a row of zeros.
pub(super) const MIN_SQUARED_NORM: f32 = 1e-24;

pub struct Lora {
    /// [rank, inputs]
    pub a: Parameter,
    /// [outputs, rank]
    pub b: Parameter,
    pub scale: f32,
    /// It makes the adapter a DoRA.
    pub magnitude: Option<Magnitude>,
}

impl Lora {
    /// `weight + scale × B·A` in f32, on the host.
    pub fn added_to(&self, weight: &Tensor) -> Result<Tensor> {
        let delta = sum(&[Left::new(self.b.operand()).times(self.a.operand()).scaled(self.scale)])?;
        Ok((weight.to_dtype(DType::F32)? + delta.widened()?)?)
    }

    /// [`Self::added_to`] for one of `count` experts, whose matrices lie one below the other.
    pub fn added_to_expert(&self, weight: &Tensor, expert: usize, count: usize) -> Result<Tensor> {
        let own = |side: &Parameter| {
            let rows = side.value.shape()[0] / count;
            side.operand().rows_in(expert * rows..(expert + 1) * rows)
        };
        let delta = sum(&[Left::new(&own(&self.b)?).times(&own(&self.a)?).scaled(self.scale)])?;
        Ok((weight.to_dtype(DType::F32)? + delta.widened()?)?)
    }

    /// The one matrix that does what `weight` and the adapter do together.
    pub fn merged_into(&self, weight: &Tensor) -> Result<Tensor> {
        let total = self.added_to(weight)?;
        let Some(magnitude) = &self.magnitude else { return Ok(total) };
        let norms = total.sqr()?.sum_keepdim(1)?.maximum(MIN_SQUARED_NORM)?.sqrt()?;
        Ok(total.broadcast_mul(&(magnitude.lengths.value.widened()?.t()? / norms)?)?)
    }
}

/// The trained lengths to which DoRA brings the rows of `W + scale × B·A`.
pub struct Magnitude {
    /// [1, outputs]
    pub lengths: Parameter,
    /// The squared norms of the frozen rows, [1, outputs]. The first pass measures them.
    pub(super) frozen_squares: OnceLock<Value>,
}

impl Magnitude {
    pub fn new(lengths: Parameter) -> Self {
        Self { lengths, frozen_squares: OnceLock::new() }
    }
}

/// A linear layer, as one pass uses it.
#[derive(Clone, Copy)]
pub struct Projection<'a> {
    pub weight: &'a Weight,
    /// [1, outputs]
    pub bias: Option<&'a Value>,
    pub lora: Option<&'a Lora>,
    /// It applies to the adapter's input.
    pub dropout: Option<Dropout<'a>>,
}
