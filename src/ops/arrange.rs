//! Small operations that plain candle operations serve on every device.

use std::ops::Range;

use candle_core::Tensor;

use super::portable::{self, try_map};
use super::{Tape, Value, Var, scale_rows};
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
        Value::adopt(x.value.device(), x.value.tensor().narrow(1, end - width, width)?.force_contiguous()?)
    })?;
    let slots: [_; N] = tape.push([x], false, |d_parts| {
        Ok([Some(Value::adopt(
            d_parts[0].device(),
            Tensor::cat(&d_parts.each_ref().map(Value::tensor), 1)?,
        )?)])
    });
    Ok(std::array::from_fn(|index| Var { value: parts[index].clone(), slot: slots[index] }))
}

/// Zeros in the rows that are not `kept`.
pub fn mask_rows(tape: &mut Tape, x: &Var, kept: &[bool]) -> Result<Var> {
    let factors: Vec<f32> = kept.iter().map(|is_kept| f32::from(*is_kept)).collect();
    Ok(tape.output([x], scale_rows(&x.value, &factors)?, move |dy| Ok([scale_rows(&dy, &factors)?])))
}

/// A row for each span: the mean of its rows, or zeros if it is empty.
pub fn mean_rows(tape: &mut Tape, x: &Var, spans: &[Range<usize>]) -> Result<Var> {
    let rows = x.value.shape()[0];
    let mut shares = vec![0.0; spans.len() * rows];
    for (shares, span) in shares.chunks_mut(rows).zip(spans) {
        shares[span.clone()].fill((span.len() as f32).recip());
    }
    let shares = Value::from_vec(x.value.device(), shares, [spans.len(), rows])?;
    let means = portable::forward([&shares, &x.value], |[shares, x]| shares.matmul(x))?;
    Ok(tape.output([x], means, move |dy| {
        Ok([portable::forward([&shares, &dy], |[shares, dy]| shares.t()?.matmul(dy))?])
    }))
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
