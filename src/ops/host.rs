//! Runs an operation on the host: a CPU's kernel on slices, or a portable form on tensors.
//!
//! Portable forms compute in f32, and their results are rounded to the device's storage type.

use candle_core::{Tensor, Var};
use peft_kernels::cpu::{Mat, MatMut};

use super::value::Value;
use crate::backend::cpu::Locked;
use crate::error::{Error, Result};

/// Gives a CPU's kernel its inputs.
pub fn with_mats<const N: usize, R>(
    values: [&Value; N],
    kernel: impl FnOnce([Mat; N]) -> Result<R>,
) -> Result<R> {
    let locks = values.iter().map(|value| Locked::new(value.tensor()?)).collect::<Result<Vec<_>>>()?;
    let mats = locks.iter().map(Locked::mat).collect::<Result<Vec<_>>>()?;
    kernel(std::array::from_fn(|index| mats[index]))
}

/// Gives a CPU's kernel its outputs, which must be different values.
pub fn with_outputs(values: &[&Value], kernel: impl FnOnce(Vec<MatMut>) -> Result<()>) -> Result<()> {
    // Each value is open only within a closure, so the calls nest.
    fn open(
        rest: &[&Value],
        opened: Vec<MatMut>,
        kernel: impl FnOnce(Vec<MatMut>) -> Result<()>,
    ) -> Result<()> {
        let Some((next, rest)) = rest.split_first() else { return kernel(opened) };
        let [rows, cols] = next.shape();
        next.write(|values| {
            let mut opened = opened;
            opened.push(MatMut::new(values, rows, cols));
            open(rest, opened, kernel)
        })?
    }
    open(values, Vec::new(), kernel)
}

/// Runs a CPU's kernel whose one output has the shape of its first input.
pub fn compute<const N: usize>(
    inputs: [&Value; N],
    kernel: impl FnOnce(&mut [f32], [Mat; N]),
) -> Result<Value> {
    compute_as(inputs[0].shape(), inputs, kernel)
}

/// Runs a CPU's kernel whose one output has `shape`.
pub fn compute_as<const N: usize>(
    shape: [usize; 2],
    inputs: [&Value; N],
    kernel: impl FnOnce(&mut [f32], [Mat; N]),
) -> Result<Value> {
    let out = Value::scratch(inputs[0].device(), shape)?;
    with_mats(inputs, |mats| out.write(|out| kernel(out, mats)))?;
    Ok(out)
}

/// Runs a portable form.
pub fn forward<const N: usize>(
    inputs: [&Value; N],
    form: impl FnOnce([&Tensor; N]) -> candle_core::Result<Tensor>,
) -> Result<Value> {
    let tensors = try_map(inputs, Value::widened)?;
    Value::activations(inputs[0].device(), &form(tensors.each_ref())?)
}

/// The gradients of a portable form's inputs, given that of its output, by candle's autograd.
pub fn backward<const N: usize>(
    inputs: [&Value; N],
    d_out: &Value,
    form: impl FnOnce([&Tensor; N]) -> candle_core::Result<Tensor>,
) -> Result<[Value; N]> {
    let variables = try_map(inputs, |input| Ok(Var::from_tensor(&input.widened()?)?))?;
    let variables = variables.each_ref().map(Var::as_tensor);
    let mut gradients = (form(variables)? * d_out.widened()?)?.sum_all()?.backward()?;
    try_map(variables, |variable| match gradients.remove(variable) {
        Some(gradient) => Value::activations(d_out.device(), &gradient),
        None => Err(Error::failure("a portable form dropped a gradient")),
    })
}

/// `array::try_map`, which is not yet stable.
pub fn try_map<T, U, const N: usize>(items: [T; N], change: impl FnMut(T) -> Result<U>) -> Result<[U; N]> {
    to_array(items.into_iter().map(change).collect::<Result<_>>()?)
}

pub fn to_array<T, const N: usize>(items: Vec<T>) -> Result<[T; N]> {
    items.try_into().map_err(|_| Error::failure("an array changed its length"))
}
