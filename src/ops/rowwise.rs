//! Operations that treat each token's row by itself.

use candle_core::{D, Tensor};

use super::portable::{self, try_map};
use super::value::{compute, launch, shared_device, with_mats};
use super::{Backend, Device, Operation, Tape, Value, Var, Work};
use crate::error::Result;
use peft_kernels::cpu::rowwise as cpu;
use peft_kernels::{Activation, Dropout, Norm};

pub(super) fn add_values(a: &Value, b: &Value) -> Result<Value> {
    let _timer = a.device().time(Work::Rows, 0);
    match shared_device("add", [a, b])?.backend_for(Operation::Rows) {
        Backend::Portable => portable::forward([a, b], |[a, b]| a + b),
        Backend::Cpu { isa, .. } => compute([a, b], |out, [a, b]| cpu::add(*isa, out, a, b)),
        Backend::Gpu(gpu) => launch(a, |out| gpu.add(out, [Some(a.tensor()), Some(b.tensor()), None])),
    }
}

/// It is its own backward pass.
pub(super) fn drop_out(x: &Value, dropout: Option<Dropout>) -> Result<Value> {
    let Some(dropout) = dropout else { return Ok(x.clone()) };
    let ([rows, cols], _timer) = (x.shape(), x.device().time(Work::Rows, 0));
    match x.device().backend_for(Operation::Rows) {
        Backend::Portable => portable::forward([x], |[x]| {
            let factors = (0..rows).flat_map(|row| (0..cols).map(dropout.factors(row)));
            x * Tensor::from_iter(factors, x.device())?.reshape((rows, cols))?
        }),
        Backend::Cpu { isa, .. } => compute([x], |out, [x]| cpu::dropout(*isa, out, x, dropout)),
        Backend::Gpu(gpu) => launch(x, |out| gpu.dropout(out, x.tensor(), dropout)),
    }
}

pub fn add(tape: &mut Tape, a: &Var, b: &Var) -> Result<Var> {
    Ok(tape.output([a, b], add_values(&a.value, &b.value)?, |dy| Ok([dy.clone(), dy])))
}

pub fn dropout<'a>(tape: &mut Tape<'a>, x: Var, dropout: Option<Dropout<'a>>) -> Result<Var> {
    if dropout.is_none() {
        return Ok(x);
    }
    Ok(tape.output([&x], drop_out(&x.value, dropout)?, move |dy| Ok([drop_out(&dy, dropout)?])))
}

/// Multiplies each row by its factor.
pub fn scale_rows(x: &Value, factors: &[f32]) -> Result<Value> {
    match x.device().backend_for(Operation::Rows) {
        Backend::Gpu(gpu) => launch(x, |out| gpu.scale_rows(out, x.tensor(), factors)),
        _ => portable::forward([x], |[x]| x.broadcast_mul(&Tensor::new(factors, x.device())?.unsqueeze(1)?)),
    }
}

pub(super) fn gather(device: &Device, x: &Tensor, rows: &[u32]) -> Result<Value> {
    let Backend::Gpu(gpu) = device.backend_for(Operation::Rows) else {
        return Value::rounded(device, &x.index_select(&Tensor::new(rows, x.device())?, 0)?);
    };
    let out = Value::scratch(device, [rows.len(), x.dim(1)?])?;
    gpu.gather(out.tensor(), x, rows).map(|()| out)
}

/// The rows of `x` numbered `rows`.
pub fn select_rows<'a>(tape: &mut Tape<'a>, x: &Var, rows: &'a [u32]) -> Result<Var> {
    let (value, shape) = (gather(x.value.device(), x.value.tensor(), rows)?, x.value.shape());
    Ok(tape.output([x], value, move |dy| {
        let Backend::Gpu(gpu) = dy.device().backend_for(Operation::Rows) else {
            return Ok([portable::forward([&dy], |[dy]| {
                Tensor::zeros(&shape, dy.dtype(), dy.device())?.index_add(
                    &Tensor::new(rows, dy.device())?,
                    dy,
                    0,
                )
            })?]);
        };
        let dx = Value::scratch(dy.device(), shape)?;
        gpu.scatter(dx.tensor(), dy.tensor(), rows).map(|()| [dx])
    }))
}

/// A frozen RMSNorm or LayerNorm. Its weight and bias are [1, channels].
pub struct Normalizer {
    pub norm: Norm,
    pub weight: Value,
    pub bias: Option<Value>,
}

impl Normalizer {
    fn reference(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let x = if self.norm.centred { x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)? } else { x.clone() };
        let spread = (x.sqr()?.mean_keepdim(D::Minus1)? + f64::from(self.norm.epsilon))?.sqrt()?;
        let weighted = x.broadcast_div(&spread)?.broadcast_mul(self.weight.tensor())?;
        self.bias.iter().try_fold(weighted, |weighted, bias| weighted.broadcast_add(bias.tensor()))
    }
}

pub fn normalize<'a>(tape: &mut Tape<'a>, x: &Var, layer: &'a Normalizer) -> Result<Var> {
    let (input, Normalizer { norm, weight, bias }) = (x.value.clone(), layer);
    let inputs = [&input, weight, bias.as_ref().unwrap_or(weight)];
    let _timer = x.value.device().time(Work::Rows, 0);
    let value = match shared_device("a norm", inputs)?.backend_for(Operation::Norm) {
        Backend::Portable => portable::forward([&input], |[x]| layer.reference(x))?,
        Backend::Cpu { isa, .. } => compute(inputs, |out, [x, weight, shift]| {
            cpu::normalize(*isa, out, x, weight.row(0), bias.as_ref().map(|_| shift.row(0)), *norm);
        })?,
        Backend::Gpu(gpu) => launch(&input, |out| {
            gpu.normalize(out, [input.tensor(), weight.tensor()], bias.as_ref().map(Value::tensor), *norm)
        })?,
    };
    Ok(tape.output([x], value, move |dy| {
        let (inputs, _timer) = ([&dy, &input, weight], dy.device().time(Work::Rows, 0));
        match dy.device().backend_for(Operation::Norm) {
            Backend::Portable => portable::backward([&input], &dy, |[x]| layer.reference(x)),
            Backend::Cpu { isa, .. } => Ok([compute(inputs, |dx, [dy, x, weight]| {
                cpu::normalize_backward(*isa, dx, dy, x, weight.row(0), *norm);
            })?]),
            Backend::Gpu(gpu) => {
                Ok([launch(&dy, |dx| gpu.normalize_backward(dx, inputs.map(Value::tensor), *norm))?])
            }
        }
    }))
}

/// RoPE's angles for the tokens of a batch: both are [tokens, head_dim / 2].
pub struct RopeTables {
    pub cos: Value,
    pub sin: Value,
}

impl RopeTables {
    fn apply(&self, x: &Value, direction: f32) -> Result<Value> {
        let (inputs, _timer) = ([x, &self.cos, &self.sin], x.device().time(Work::Rows, 0));
        match shared_device("rotate", inputs)?.backend_for(Operation::Rope) {
            Backend::Portable => portable::forward(inputs, |[x, cos, sin]| {
                let (tokens, half) = cos.dims2()?;
                let (cos, sin) = (cos.unsqueeze(1)?, (sin * f64::from(direction))?.unsqueeze(1)?);
                let heads = x.reshape((tokens, (), 2 * half))?;
                let (low, high) = (heads.narrow(2, 0, half)?, heads.narrow(2, half, half)?);
                let turned_low = (low.broadcast_mul(&cos)? - high.broadcast_mul(&sin)?)?;
                let turned_high = (high.broadcast_mul(&cos)? + low.broadcast_mul(&sin)?)?;
                Tensor::cat(&[turned_low, turned_high], 2)?.reshape(x.shape())
            }),
            Backend::Cpu { isa, .. } => {
                compute(inputs, |out, [x, cos, sin]| cpu::rotate(*isa, out, x, [cos, sin], direction))
            }
            Backend::Gpu(gpu) => launch(x, |out| gpu.rotate(out, inputs.map(Value::tensor), direction)),
        }
    }
}

pub fn rotate<'a>(tape: &mut Tape<'a>, x: Var, rotation: &'a RopeTables) -> Result<Var> {
    let value = rotation.apply(&x.value, 1.0)?;
    Ok(tape.output([&x], value, |dy| Ok([rotation.apply(&dy, -1.0)?])))
}

/// `activation(gate)`, times `up` if there is one.
pub fn activate(tape: &mut Tape, activation: Activation, gate: Var, up: Option<Var>) -> Result<Var> {
    // Without an `up`, the gate stands in for it, and is not read as such.
    let (gated, up) = (up.is_some(), up.unwrap_or_else(|| Var::constant(gate.value.clone())));
    let inputs = [gate.value.clone(), up.value.clone()];
    let opened = move |[gate]: [&Tensor; 1]| match activation {
        Activation::Silu => gate.silu(),
        // Spelt out, because candle's own gradients of these have constants of only six digits.
        Activation::Gelu => (((gate * std::f64::consts::FRAC_1_SQRT_2)?.erf()? + 1.0)? * gate)? * 0.5,
        Activation::GeluTanh => {
            let inner =
                ((gate + ((gate.sqr()? * gate)? * 0.044_715)?)? * std::f64::consts::FRAC_2_PI.sqrt())?;
            ((inner.tanh()? + 1.0)? * gate)? * 0.5
        }
    };
    let reference = move |[gate, up]: [&Tensor; 2]| opened([gate])? * up;
    let _timer = gate.value.device().time(Work::Rows, 0);
    let value = match shared_device("an activation", inputs.each_ref())?.backend_for(Operation::Activation) {
        Backend::Portable if gated => portable::forward(inputs.each_ref(), reference)?,
        Backend::Portable => portable::forward([&inputs[0]], opened)?,
        Backend::Cpu { isa, .. } => compute(inputs.each_ref(), |out, [gate, up]| {
            cpu::activate(*isa, out, gate, gated.then_some(up), activation);
        })?,
        Backend::Gpu(gpu) => launch(&inputs[0], |out| {
            gpu.activate(out, inputs[0].tensor(), gated.then_some(inputs[1].tensor()), activation)
        })?,
    };
    Ok(tape.output([&gate, &up], value, move |dy| {
        let ([gate, up], scratch) =
            (&inputs, || try_map([(); 2], |()| Value::scratch(dy.device(), dy.shape())));
        let _timer = dy.device().time(Work::Rows, 0);
        match dy.device().backend_for(Operation::Activation) {
            Backend::Portable if gated => portable::backward([gate, up], &dy, reference),
            Backend::Portable => {
                portable::backward([gate], &dy, opened).map(|[d_gate]| [d_gate.clone(), d_gate])
            }
            Backend::Cpu { isa, .. } => {
                let [d_gate, d_up] = scratch()?;
                with_mats([&dy, gate, up], |[dy, gate, up]| {
                    let kernel = |d_gate: &mut [f32], d_up: &mut [f32]| {
                        cpu::activate_backward(
                            *isa,
                            [d_gate, d_up],
                            [dy, gate],
                            gated.then_some(up),
                            activation,
                        );
                    };
                    d_gate.write(|d_gate| d_up.write(|d_up| kernel(d_gate, d_up)))?
                })?;
                Ok([d_gate, d_up])
            }
            Backend::Gpu(gpu) => {
                let [d_gate, d_up] = scratch()?;
                let up = gated.then_some((d_up.tensor(), up.tensor()));
                gpu.activate_backward([&d_gate, &dy, gate].map(Value::tensor), up, activation)?;
                Ok([d_gate, d_up])
            }
        }
    }))
}
