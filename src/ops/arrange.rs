//! Small operations that plain candle operations serve on every device.

use candle_core::Tensor;

use super::portable::{self, try_map};
use super::{Tape, Value, Var};
use crate::error::Result;

/// The same values, row after row, in another shape.
pub fn reshape(tape: &mut Tape, x: &Var, shape: [usize; 2]) -> Result<Var> {
    let before = x.value.shape();
    Ok(tape.output([x], x.value.reshaped(shape)?, move |dy| Ok([dy.reshaped(before)?])))
}

/// `widths` add up to the number of columns.
pub fn split_columns<const N: usize>(tape: &mut Tape, x: &Var, widths: [usize; N]) -> Result<[Var; N]> {
    let mut end = 0;
    let parts = try_map(widths, |width| {
        end += width;
        // Always a copy: a view would outlive its buffer.
        Value::adopt(x.value.place(), x.value.tensor().narrow(1, end - width, width)?.force_contiguous()?)
    })?;
    let slots: [_; N] = tape.push([x], false, |d_parts| {
        Ok([Some(Value::adopt(d_parts[0].place(), Tensor::cat(&d_parts.each_ref().map(Value::tensor), 1)?)?)])
    });
    Ok(std::array::from_fn(|index| Var { value: parts[index].clone(), slot: slots[index] }))
}

#[derive(Debug, Clone, Copy)]
pub enum Squash {
    Tanh,
    Relu,
}

pub fn squash(tape: &mut Tape, x: Var, kind: Squash) -> Result<Var> {
    let form = move |[x]: [&Tensor; 1]| match kind {
        Squash::Tanh => x.tanh(),
        Squash::Relu => x.relu(),
    };
    let input = x.value.clone();
    Ok(tape
        .output([&x], portable::forward([&input], form)?, move |dy| portable::backward([&input], &dy, form)))
}
