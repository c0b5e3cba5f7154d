//! Runs portable forms, and differentiates them with candle's autograd.
//!
//! They compute in f32, and round their results to the device's storage type.

use candle_core::Tensor;

use super::Value;
use crate::error::{Error, Result};

pub fn forward<const N: usize>(
    inputs: [&Value; N],
    form: impl FnOnce([&Tensor; N]) -> candle_core::Result<Tensor>,
) -> Result<Value> {
    Value::rounded(inputs[0].device(), &form(try_map(inputs, Value::widened)?.each_ref())?)
}

/// The gradients of `form`'s inputs, given that of its output.
pub fn backward<const N: usize>(
    inputs: [&Value; N],
    d_out: &Value,
    form: impl FnOnce([&Tensor; N]) -> candle_core::Result<Tensor>,
) -> Result<[Value; N]> {
    let variables = try_map(inputs, |input| Ok(candle_core::Var::from_tensor(&input.widened()?)?))?;
    let variables = variables.each_ref().map(candle_core::Var::as_tensor);
    let mut gradients = (form(variables)? * d_out.widened()?)?.sum_all()?.backward()?;
    try_map(variables, |variable| match gradients.remove(variable) {
        Some(gradient) => Value::rounded(d_out.device(), &gradient),
        None => Err(Error::failure("a portable form dropped a gradient")),
    })
}

/// `array::try_map`, which is not yet stable.
pub fn try_map<T, U, const N: usize>(items: [T; N], change: impl FnMut(T) -> Result<U>) -> Result<[U; N]> {
    let changed: Vec<U> = items.into_iter().map(change).collect::<Result<_>>()?;
    changed.try_into().map_err(|_| Error::failure("an array changed its length"))
}
