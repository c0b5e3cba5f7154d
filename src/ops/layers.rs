//! Norms, RoPE and activations: the layers that treat each token's row by itself.

use candle_core::Tensor;
use peft_kernels::cpu::{activation as cpu_activation, rowwise as cpu};
use peft_kernels::{Activation, Norm};

use super::device::Backend;
use super::host;
use super::profile::Work;
use super::tape::{Tape, Var};
use super::value::{Value, optional_buffer};
use crate::backend::calls::{
    Activate, ActivateBackward, Normalize, NormalizeBackward, Rotate, Squash, SquashRows,
};
use crate::backend::{Operation, portable};
use crate::error::{Error, Result};

/// A frozen RMSNorm or LayerNorm. Its weight and bias are [1, channels].
pub struct Normalizer {
    pub norm: Norm,
    pub weight: Value,
    pub bias: Option<Value>,
}

impl Normalizer {
    fn portable_form(&self) -> Result<impl FnOnce([&Tensor; 1]) -> candle_core::Result<Tensor>> {
        let weight = self.weight.widened()?;
        let bias = self.bias.as_ref().map(Value::widened).transpose()?;
        Ok(move |[x]: [&Tensor; 1]| portable::normalize(x, self.norm, &weight, bias.as_ref()))
    }

    /// Fails unless it can take `x`.
    pub(super) fn check(&self, x: &Value) -> Result<()> {
        for row in [&self.weight].into_iter().chain(&self.bias) {
            x.expect_beside("a norm", row, [1, x.shape()[1]])?;
        }
        Ok(())
    }

    fn forward(&self, x: &Value) -> Result<Value> {
        let Self { norm, weight, bias } = self;
        self.check(x)?;
        let _timer = x.device().time(Work::Rows, 0);
        match x.device().backend_for(Operation::Norm) {
            Backend::Portable => host::forward([x], self.portable_form()?),
            Backend::Cpu { isa, .. } => {
                // Without a bias, the weight stands in for it, and is not read as such.
                host::compute([x, weight, bias.as_ref().unwrap_or(weight)], |out, [x, weight, shift]| {
                    let shift = bias.is_some().then(|| shift.row(0));
                    cpu::normalize(*isa, out, x, weight.row(0), shift, *norm);
                })
            }
            Backend::Gpu(gpu) => Value::launched(x.device(), x.shape(), |out| {
                let bias = optional_buffer(bias.as_ref())?;
                gpu.normalize(Normalize { out, x: x.buffer()?, weight: weight.buffer()?, bias, norm: *norm })
            }),
        }
    }

    fn backward(&self, x: &Value, dy: &Value) -> Result<Value> {
        let _timer = x.device().time(Work::Rows, 0);
        match x.device().backend_for(Operation::Norm) {
            Backend::Portable => host::backward([x], dy, self.portable_form()?).map(|[dx]| dx),
            Backend::Cpu { isa, .. } => host::compute([dy, x, &self.weight], |dx, [dy, x, weight]| {
                cpu::normalize_backward(*isa, dx, dy, x, weight.row(0), self.norm);
            }),
            Backend::Gpu(gpu) => Value::launched(x.device(), x.shape(), |dx| {
                gpu.normalize_backward(NormalizeBackward {
                    dx,
                    dy: dy.buffer()?,
                    x: x.buffer()?,
                    weight: self.weight.buffer()?,
                    norm: self.norm,
                    d_residual: None,
                })
            }),
        }
    }
}

pub fn normalize<'a>(tape: &mut Tape<'a>, x: &Var, layer: &'a Normalizer) -> Result<Var> {
    let input = x.value.clone();
    let value = layer.forward(&input)?;
    Ok(tape.output([x], value, move |dy| Ok([layer.backward(&input, &dy)?])))
}

/// RoPE's angles for the tokens of a batch. Both tables are [tokens, pairs], and turn a head's first channels.
pub struct RopeTables {
    pub cos: Value,
    pub sin: Value,
    pub head_dim: usize,
}

impl RopeTables {
    pub fn turns_whole_heads(&self) -> bool {
        self.head_dim == 2 * self.cos.shape()[1]
    }

    fn apply(&self, x: &Value, direction: f32) -> Result<Value> {
        let Self { cos, sin, .. } = self;
        let head_dim = self.head_dim;
        let [tokens, channels] = x.shape();
        let [_, half] = cos.shape();
        x.expect_beside("RoPE", cos, [tokens, half])?;
        x.expect_beside("RoPE", sin, [tokens, half])?;
        if !channels.is_multiple_of(head_dim) || 2 * half > head_dim {
            return Err(Error::failure(format!("RoPE got {channels} channels for heads of {head_dim}")));
        }
        let _timer = x.device().time(Work::Rows, 0);
        match x.device().backend_for(Operation::Rope) {
            Backend::Portable => {
                host::forward([x, cos, sin], |inputs| portable::rotate(inputs, head_dim, direction))
            }
            Backend::Cpu { isa, .. } => host::compute([x, cos, sin], |out, [x, cos, sin]| {
                cpu::rotate(*isa, out, x, [cos, sin], head_dim, direction)
            }),
            Backend::Gpu(gpu) => Value::launched(x.device(), x.shape(), |out| {
                gpu.rotate(Rotate {
                    out,
                    x: x.buffer()?,
                    cos: cos.buffer()?,
                    sin: sin.buffer()?,
                    head_dim,
                    direction,
                })
            }),
        }
    }
}

pub fn rotate<'a>(tape: &mut Tape<'a>, x: Var, tables: &'a RopeTables) -> Result<Var> {
    let value = tables.apply(&x.value, 1.0)?;
    Ok(tape.output([&x], value, |dy| Ok([tables.apply(&dy, -1.0)?])))
}

/// `activation(gate)`, times `up` if there is one.
pub fn activate(tape: &mut Tape, activation: Activation, gate: Var, up: Option<Var>) -> Result<Var> {
    let layer = Gate { activation, gate: gate.value.clone(), up: up.as_ref().map(|up| up.value.clone()) };
    let value = layer.forward()?;
    // A constant takes the place of a missing `up`, so that the tape ignores that gradient.
    let up = up.unwrap_or_else(|| Var::constant(gate.value.clone()));
    Ok(tape.output([&gate, &up], value, move |dy| layer.backward(&dy)))
}

struct Gate {
    activation: Activation,
    gate: Value,
    up: Option<Value>,
}

impl Gate {
    /// Without an `up`, the gate stands in for it, and is not read as such.
    fn inputs(&self) -> [&Value; 2] {
        [&self.gate, self.up.as_ref().unwrap_or(&self.gate)]
    }

    fn portable_alone(&self, [gate]: [&Tensor; 1]) -> candle_core::Result<Tensor> {
        portable::activation(gate, self.activation)
    }

    fn portable_gated(&self, [gate, up]: [&Tensor; 2]) -> candle_core::Result<Tensor> {
        portable::gated(gate, up, self.activation)
    }

    fn forward(&self) -> Result<Value> {
        let [gate, up] = self.inputs();
        gate.expect_beside("an activation", up, gate.shape())?;
        let is_gated = self.up.is_some();
        let _timer = gate.device().time(Work::Rows, 0);
        match gate.device().backend_for(Operation::Activation) {
            Backend::Portable if is_gated => host::forward([gate, up], |inputs| self.portable_gated(inputs)),
            Backend::Portable => host::forward([gate], |inputs| self.portable_alone(inputs)),
            Backend::Cpu { isa, .. } => host::compute([gate, up], |out, [gate, up]| {
                cpu_activation::activate(*isa, out, gate, is_gated.then_some(up), self.activation);
            }),
            Backend::Gpu(gpu) => Value::launched(gate.device(), gate.shape(), |out| {
                let up = optional_buffer(self.up.as_ref())?;
                gpu.activate(Activate { out, gate: gate.buffer()?, up, activation: self.activation })
            }),
        }
    }

    /// The gradients of the gate and of `up`.
    fn backward(&self, dy: &Value) -> Result<[Value; 2]> {
        let [gate, up] = self.inputs();
        let is_gated = self.up.is_some();
        let scratch = || Value::scratch(dy.device(), dy.shape());
        let _timer = dy.device().time(Work::Rows, 0);
        match dy.device().backend_for(Operation::Activation) {
            Backend::Portable if is_gated => {
                host::backward([gate, up], dy, |inputs| self.portable_gated(inputs))
            }
            Backend::Portable => {
                let [d_gate] = host::backward([gate], dy, |inputs| self.portable_alone(inputs))?;
                Ok([d_gate.clone(), d_gate])
            }
            Backend::Cpu { isa, .. } => {
                let d_gate = scratch()?;
                let d_up = scratch()?;
                host::with_mats([dy, gate, up], |[dy, gate, up]| {
                    let up = is_gated.then_some(up);
                    let kernel = |d_gate: &mut [f32], d_up: &mut [f32]| {
                        cpu_activation::activate_backward(
                            *isa,
                            [d_gate, d_up],
                            [dy, gate],
                            up,
                            self.activation,
                        );
                    };
                    d_gate.write(|d_gate| d_up.write(|d_up| kernel(d_gate, d_up)))?
                })?;
                Ok([d_gate, d_up])
            }
            Backend::Gpu(gpu) => {
                let d_gate = scratch()?;
                let d_up = scratch()?;
                gpu.activate_backward(ActivateBackward {
                    d_gate: d_gate.buffer()?,
                    d_up: d_up.buffer()?,
                    dy: dy.buffer()?,
                    gate: gate.buffer()?,
                    up: optional_buffer(self.up.as_ref())?,
                    activation: self.activation,
                })?;
                Ok([d_gate, d_up])
            }
        }
    }
}

pub fn squash(tape: &mut Tape, x: Var, kind: Squash) -> Result<Var> {
    let input = x.value.clone();
    let value = squash_pass(&input, None, kind)?;
    Ok(tape.output([&x], value, move |dy| Ok([squash_pass(&input, Some(&dy), kind)?])))
}

/// The forward pass, or with `dy` the backward pass.
fn squash_pass(x: &Value, dy: Option<&Value>, kind: Squash) -> Result<Value> {
    let form = |[x]: [&Tensor; 1]| portable::squash(x, kind);
    match (x.device().gpu_for(Operation::Activation), dy) {
        (Some(gpu), _) => Value::launched(x.device(), x.shape(), |out| {
            gpu.squash(SquashRows { out, x: x.buffer()?, dy: optional_buffer(dy)?, kind })
        }),
        (None, None) => host::forward([x], form),
        (None, Some(dy)) => host::backward([x], dy, form).map(|[dx]| dx),
    }
}
