//! DoRA: each row of `W + scale × B·A` is brought to a trained length. The rows' norms get no gradient.
//!
//! With `d = dropout(x)` and `u = d·(W + scale × B·A)ᵀ`, a layer gives `gains × u + (x − d)·Wᵀ + bias`.

use std::sync::OnceLock;

use candle_core::Tensor;

use super::matmul::{Left, sum};
use super::{Lora, Parameter, Projection, Value, Weight, portable};
use crate::error::Result;

/// So many rows of a frozen weight are expanded at a time to measure them.
const MEASURED_ROWS: usize = 1024;
/// It keeps the gain of a row of zeros finite.
const MIN_SQUARED_NORM: f32 = 1e-24;

pub struct Magnitude {
    /// [1, outputs]
    pub lengths: Parameter,
    /// The squared norms of the frozen rows, [1, outputs].
    frozen: OnceLock<Value>,
}

impl Magnitude {
    pub fn new(lengths: Parameter) -> Self {
        Self { lengths, frozen: OnceLock::new() }
    }

    fn frozen_squares(&self, weight: &Weight) -> Result<&Value> {
        if let Some(squares) = self.frozen.get() {
            return Ok(squares);
        }
        let rows: Vec<u32> = (0..weight.shape()[0] as u32).collect();
        let measure = |rows: &[u32]| {
            let part = weight.rows(rows)?;
            Ok(part.widened()?.sqr()?.sum(1)?)
        };
        let parts = rows.chunks(MEASURED_ROWS).map(measure).collect::<Result<Vec<_>>>()?;
        let squares = Value::adopt(weight.device(), Tensor::cat(&parts, 0)?.unsqueeze(0)?)?;
        Ok(self.frozen.get_or_init(|| squares))
    }

    /// [1, outputs], from thin products alone: `‖w + b·A‖² = ‖w‖² + b·(2 A·w + A·Aᵀ·b)`.
    fn norms(&self, lora: &Lora, weight: &Weight) -> Result<Tensor> {
        let crossed = sum(None, &[Left::new(lora.a.operand()).times_transposed(weight)])?;
        let (a, b) = (lora.a.value.tensor(), (lora.b.value.tensor().t()? * f64::from(lora.scale))?);
        let growth = ((crossed.widened()? * 2.0)? + a.matmul(&a.t()?)?.matmul(&b)?)?.mul(&b)?;
        Ok(square_root(&(growth.sum_keepdim(0)? + self.frozen_squares(weight)?.tensor())?)?)
    }

    /// Brings the rows of an f32 matrix on the host to their lengths.
    pub(super) fn rescale(&self, matrix: &Tensor) -> Result<Tensor> {
        let norms = square_root(&matrix.sqr()?.sum_keepdim(1)?)?;
        Ok(matrix.broadcast_mul(&(self.lengths.value.tensor().t()? / norms)?)?)
    }
}

fn square_root(squares: &Tensor) -> candle_core::Result<Tensor> {
    squares.maximum(MIN_SQUARED_NORM)?.sqrt()
}

/// What both passes through a layer with a magnitude need.
#[derive(Clone)]
pub(super) struct Rescaled<'a> {
    lengths: &'a Parameter,
    /// These two are [1, outputs], in f32.
    norms: Value,
    gains: Value,
    /// `u`
    unscaled: Value,
}

impl<'a> Rescaled<'a> {
    /// `reduced` is `dropped·Aᵀ`.
    pub fn new(weight: &Weight, lora: &'a Lora, [dropped, reduced]: [&Value; 2]) -> Result<Option<Self>> {
        let Some(magnitude) = &lora.magnitude else { return Ok(None) };
        let (device, lengths) = (weight.device(), &magnitude.lengths);
        let (dropped, reduced) = (Left::new(dropped), Left::new(reduced));
        let adapted = reduced.times_transposed(lora.b.operand()).scaled(lora.scale);
        let unscaled = sum(None, &[dropped.times_transposed(weight), adapted])?;
        let norms = Value::adopt(device, magnitude.norms(lora, weight)?)?;
        let gains = Value::adopt(device, (lengths.value.tensor() / norms.tensor())?)?;
        Ok(Some(Self { lengths, norms, gains, unscaled }))
    }

    /// `withheld` is `x − d`, where there is dropout.
    pub fn finish(
        &self,
        layer: &Projection,
        withheld: Option<&Value>,
        residual: Option<&Value>,
    ) -> Result<Value> {
        let mut total = self.unscaled.widened()?.broadcast_mul(self.gains.tensor())?;
        for addend in [residual, layer.bias].into_iter().flatten() {
            total = total.broadcast_add(&addend.widened()?)?;
        }
        let total = Value::rounded(self.unscaled.device(), &total)?;
        match withheld {
            Some(withheld) => sum(Some(&total), &[Left::new(withheld).times_transposed(layer.weight)]),
            None => Ok(total),
        }
    }

    /// Adds to the magnitude's gradient, and returns that of `u`.
    pub fn backward(&self, d_out: &Value) -> Result<Value> {
        let d_gains = (d_out.widened()? * self.unscaled.widened()?)?.sum_keepdim(0)?;
        let gradient = &self.lengths.gradient;
        gradient.assign(&((d_gains / self.norms.tensor())? + gradient.tensor())?)?;
        portable::forward([d_out, &self.gains], |[d_out, gains]| d_out.broadcast_mul(gains))
    }
}
