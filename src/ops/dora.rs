//! DoRA: each row of `W + scale × B·A` is brought to a trained length. The rows' norms get no gradient.
//!
//! With `d = dropout(x)` and `u = d·(W + scale × B·A)ᵀ`, a layer gives `gains × u + (x − d)·Wᵀ + bias`.

use candle_core::{DType, Tensor};

use super::host;
use super::lora::{Lora, MIN_SQUARED_NORM, Magnitude, Projection};
use super::matmul::{Left, Start, sum, sum_from};
use super::parameter::Parameter;
use super::value::{Value, optional_buffer};
use super::weight::Weight;
use crate::backend::Operation;
use crate::backend::calls::{DoraGains, MagnitudeGradient, RowSquares, ScaleColumns};
use crate::error::Result;

/// The host expands so many rows of a frozen weight at a time to measure them.
const MEASURED_ROWS: usize = 1024;

/// What both passes through a layer with a magnitude need.
#[derive(Clone)]
pub(super) struct Rescaled<'a> {
    lengths: &'a Parameter,
    gains: Gains,
    /// `u`
    unscaled: Value,
}

/// Both are [1, outputs], in f32.
#[derive(Clone)]
pub(super) struct Gains {
    norms: Value,
    /// `lengths / norms`
    factors: Value,
}

impl<'a> Rescaled<'a> {
    /// `reduced` is `dropped·Aᵀ`. A plain LoRA gives `None`.
    pub fn new(weight: &Weight, lora: &'a Lora, dropped: &Value, reduced: &Value) -> Result<Option<Self>> {
        let Some(magnitude) = &lora.magnitude else { return Ok(None) };
        dropped.expect_beside("DoRA", &magnitude.lengths.value, [1, weight.shape()[0]])?;
        let unscaled = sum(&[
            Left::new(dropped).times_transposed(weight),
            Left::new(reduced).times_transposed(lora.b.operand()).scaled(lora.scale),
        ])?;
        let gains = Gains::new(weight, lora, magnitude)?;
        Ok(Some(Self { lengths: &magnitude.lengths, gains, unscaled }))
    }

    /// `withheld` is `x − d`, where there is dropout.
    pub fn finish(
        &self,
        layer: &Projection,
        withheld: Option<&Value>,
        residual: Option<&Value>,
    ) -> Result<Value> {
        let total = self.gains.scale_columns(&self.unscaled, residual, layer.bias)?;
        let Some(withheld) = withheld else { return Ok(total) };
        sum_from(Start::Large(&total), None, &[Left::new(withheld).times_transposed(layer.weight)])
    }

    /// Adds to the magnitude's gradient, and returns that of `u`.
    pub fn backward(&self, d_out: &Value) -> Result<Value> {
        self.unscaled.expect_beside("DoRA", d_out, self.unscaled.shape())?;
        let gradient = &self.lengths.gradient;
        if let Some(gpu) = d_out.device().gpu_for(Operation::Dora) {
            gpu.magnitude_gradient(MagnitudeGradient {
                gradient: gradient.buffer()?,
                norms: self.gains.norms.buffer()?,
                d_out: d_out.buffer()?,
                unscaled: self.unscaled.buffer()?,
            })?;
        } else {
            let d_gains = (d_out.widened()? * self.unscaled.widened()?)?.sum_keepdim(0)?;
            gradient.assign(&((d_gains / self.gains.norms.widened()?)? + gradient.widened()?)?)?;
        }
        self.gains.scale_columns(d_out, None, None)
    }
}

impl Gains {
    /// The norms take thin matmuls alone, because `‖w + b·A‖² = ‖w‖² + b·(2 A·w + A·Aᵀ·b)`.
    pub fn new(weight: &Weight, lora: &Lora, magnitude: &Magnitude) -> Result<Self> {
        let device = weight.device();
        let lengths = &magnitude.lengths.value;
        let crossed = sum(&[Left::new(lora.a.operand()).times_transposed(weight)])?;
        let frozen_squares = frozen_squares(weight, magnitude)?;
        if let Some(gpu) = device.gpu_for(Operation::Dora) {
            let norms = Value::scratch_as(device, lengths.shape(), DType::F32)?;
            let factors = Value::scratch_as(device, lengths.shape(), DType::F32)?;
            gpu.dora_gains(DoraGains {
                norms: norms.buffer()?,
                gains: factors.buffer()?,
                lengths: lengths.buffer()?,
                frozen_squares: frozen_squares.buffer()?,
                crossed: crossed.buffer()?,
                a: lora.a.value.buffer()?,
                b: lora.b.value.buffer()?,
                scale: lora.scale,
                min_square: MIN_SQUARED_NORM,
            })?;
            return Ok(Self { norms, factors });
        }
        let a = lora.a.value.widened()?;
        let b = (lora.b.value.widened()?.t()? * f64::from(lora.scale))?;
        let growth = ((crossed.widened()? * 2.0)? + a.matmul(&a.t()?)?.matmul(&b)?)?.mul(&b)?;
        let norms =
            (growth.sum_keepdim(0)? + frozen_squares.widened()?)?.maximum(MIN_SQUARED_NORM)?.sqrt()?;
        let factors = (lengths.widened()? / &norms)?;
        Ok(Self { norms: Value::adopt(device, norms)?, factors: Value::adopt(device, factors)? })
    }

    /// `x × gains + residual + bias`
    pub fn scale_columns(&self, x: &Value, residual: Option<&Value>, bias: Option<&Value>) -> Result<Value> {
        let gains = &self.factors;
        if let Some(residual) = residual {
            x.expect_beside("DoRA", residual, x.shape())?;
        }
        if let Some(bias) = bias {
            x.expect_beside("DoRA", bias, gains.shape())?;
        }
        if let Some(gpu) = x.device().gpu_for(Operation::Dora) {
            return Value::launched(x.device(), x.shape(), |out| {
                gpu.scale_columns(ScaleColumns {
                    out,
                    x: x.buffer()?,
                    gains: gains.buffer()?,
                    bias: optional_buffer(bias)?,
                    residual: optional_buffer(residual)?,
                })
            });
        }
        let addends =
            [residual, bias].into_iter().flatten().map(Value::widened).collect::<Result<Vec<_>>>()?;
        host::forward([x, gains], |[x, gains]| {
            addends.iter().try_fold(x.broadcast_mul(gains)?, |total, addend| total.broadcast_add(addend))
        })
    }
}

fn frozen_squares<'m>(weight: &Weight, magnitude: &'m Magnitude) -> Result<&'m Value> {
    if let Some(squares) = magnitude.frozen_squares.get() {
        return Ok(squares);
    }
    let device = weight.device();
    let [outputs, _] = weight.shape();
    let squares = if let Some(gpu) = device.gpu_for(Operation::Dora) {
        let squares = Value::exact(device, [1, outputs], DType::F32)?;
        gpu.row_squares(RowSquares { squares: squares.buffer()?, x: weight.expanded()?.buffer()? })?;
        squares
    } else {
        let rows: Vec<u32> = (0..outputs as u32).collect();
        let mut parts = Vec::new();
        for rows in rows.chunks(MEASURED_ROWS) {
            let part = weight.rows(rows)?;
            parts.push(part.widened()?.sqr()?.sum(1)?);
        }
        Value::adopt(device, Tensor::cat(&parts, 0)?.unsqueeze(0)?)?
    };
    Ok(magnitude.frozen_squares.get_or_init(|| squares))
}
