//! Operations that treat each token's row by itself.

use candle_core::{D, Tensor};

use super::value::{compute, shared_place, with_mats};
use super::{Form, Tape, Value, Var, portable};
use crate::error::Result;
use crate::kernels::Dropout;
use crate::kernels::cpu::rowwise as cpu;

pub(super) fn add(a: &Value, b: &Value) -> Result<Value> {
    match shared_place("add", [a, b])?.form() {
        Form::Portable => portable::forward([a, b], |[a, b]| a + b),
        Form::Cpu { isa, .. } => compute([a, b], |out, [a, b]| cpu::add(isa, out, a, b)),
    }
}

/// It is its own backward pass.
pub(super) fn drop_out(x: &Value, dropout: Option<Dropout>) -> Result<Value> {
    let Some(dropout) = dropout else { return Ok(x.clone()) };
    let [rows, cols] = x.shape();
    match x.place().form() {
        Form::Portable => portable::forward([x], |[x]| {
            let factors = (0..rows).flat_map(|row| (0..cols).map(dropout.factors(row)));
            x * Tensor::from_iter(factors, x.device())?.reshape((rows, cols))?
        }),
        Form::Cpu { isa, .. } => compute([x], |out, [x]| cpu::dropout(isa, out, x, dropout)),
    }
}

/// Multiplies each row by its factor.
pub fn scale_rows(x: &Value, factors: &[f32]) -> Result<Value> {
    portable::forward([x], |[x]| x.broadcast_mul(&Tensor::new(factors, x.device())?.unsqueeze(1)?))
}

/// The rows of `x` numbered `rows`.
pub fn select_rows(tape: &mut Tape, x: &Var, rows: &[u32]) -> Result<Var> {
    let (rows, shape) = (Tensor::new(rows, x.value.place().device())?, x.value.shape());
    let value = portable::forward([&x.value], |[x]| x.index_select(&rows, 0))?;
    Ok(tape.output([x], value, move |dy| {
        let spread =
            |[dy]: [&Tensor; 1]| Tensor::zeros(&shape, dy.dtype(), dy.device())?.index_add(&rows, dy, 0);
        Ok([portable::forward([&dy], spread)?])
    }))
}

/// `weight` is [1, channels], and frozen.
pub fn rms_norm<'a>(tape: &mut Tape<'a>, x: &Var, weight: &'a Value, epsilon: f32) -> Result<Var> {
    let form = shared_place("rms_norm", [&x.value, weight])?.form();
    let reference = move |[x]: [&Tensor; 1]| {
        let rms = (x.sqr()?.mean_keepdim(D::Minus1)? + f64::from(epsilon))?.sqrt()?;
        x.broadcast_div(&rms)?.broadcast_mul(weight.tensor())
    };
    let input = x.value.clone();
    let value = match form {
        Form::Portable => portable::forward([&input], reference)?,
        Form::Cpu { isa, .. } => {
            compute([&input, weight], |out, [x, weight]| cpu::rms_norm(isa, out, x, weight.row(0), epsilon))?
        }
    };
    Ok(tape.output([x], value, move |dy| match form {
        Form::Portable => portable::backward([&input], &dy, reference),
        Form::Cpu { isa, .. } => Ok([compute([&dy, &input, weight], |dx, [dy, x, weight]| {
            cpu::rms_norm_backward(isa, dx, dy, x, weight.row(0), epsilon);
        })?]),
    }))
}

/// RoPE's angles for the tokens of a batch: both are [tokens, head_dim / 2].
pub struct Rotation {
    pub cos: Value,
    pub sin: Value,
}

impl Rotation {
    fn apply(&self, x: &Value, direction: f32) -> Result<Value> {
        let inputs = [x, &self.cos, &self.sin];
        match shared_place("rotate", inputs)?.form() {
            Form::Portable => portable::forward(inputs, |[x, cos, sin]| {
                let (tokens, half) = cos.dims2()?;
                let (cos, sin) = (cos.unsqueeze(1)?, (sin * f64::from(direction))?.unsqueeze(1)?);
                let heads = x.reshape((tokens, (), 2 * half))?;
                let (low, high) = (heads.narrow(2, 0, half)?, heads.narrow(2, half, half)?);
                let turned_low = (low.broadcast_mul(&cos)? - high.broadcast_mul(&sin)?)?;
                let turned_high = (high.broadcast_mul(&cos)? + low.broadcast_mul(&sin)?)?;
                Tensor::cat(&[turned_low, turned_high], 2)?.reshape(x.shape())
            }),
            Form::Cpu { isa, .. } => {
                compute(inputs, |out, [x, cos, sin]| cpu::rotate(isa, out, x, [cos, sin], direction))
            }
        }
    }
}

pub fn rotate<'a>(tape: &mut Tape<'a>, x: Var, rotation: &'a Rotation) -> Result<Var> {
    let value = rotation.apply(&x.value, 1.0)?;
    Ok(tape.output([&x], value, |dy| Ok([rotation.apply(&dy, -1.0)?])))
}

/// `silu(gate) × up`
pub fn swiglu(tape: &mut Tape, gate: Var, up: Var) -> Result<Var> {
    let inputs = [gate.value.clone(), up.value.clone()];
    let form = shared_place("swiglu", inputs.each_ref())?.form();
    let reference = |[gate, up]: [&Tensor; 2]| gate.silu()? * up;
    let value = match form {
        Form::Portable => portable::forward(inputs.each_ref(), reference)?,
        Form::Cpu { isa, .. } => {
            compute(inputs.each_ref(), |out, [gate, up]| cpu::swiglu(isa, out, gate, up))?
        }
    };
    Ok(tape.output([&gate, &up], value, move |dy| {
        let Form::Cpu { isa, .. } = form else {
            return portable::backward(inputs.each_ref(), &dy, reference);
        };
        let [d_gate, d_up] =
            [Value::scratch(dy.place(), dy.shape())?, Value::scratch(dy.place(), dy.shape())?];
        with_mats([&dy, &inputs[0], &inputs[1]], |[dy, gate, up]| {
            d_gate
                .write(|d_gate| d_up.write(|d_up| cpu::swiglu_backward(isa, [d_gate, d_up], dy, gate, up)))?
        })?;
        Ok([d_gate, d_up])
    }))
}
