//! Operations on a tape that add, select and rearrange rows, and have no weights.

use std::ops::Range;

use candle_core::Tensor;
use peft_kernels::Dropout;
use peft_kernels::cpu::rowwise as cpu;

use super::device::Backend;
use super::host::{self, try_map};
use super::profile::Work;
use super::rows::{self, Averages};
use super::tape::{Tape, Var};
use super::value::{Value, expect_shape};
use crate::backend::Operation;
use crate::backend::calls::CopyColumns;
use crate::backend::cpu::Locked;
use crate::error::Result;

pub fn add(tape: &mut Tape, a: &Var, b: &Var) -> Result<Var> {
    let sum = rows::add(&a.value, &b.value)?;
    Ok(tape.output([a, b], sum, |dy| Ok([dy.clone(), dy])))
}

pub fn dropout<'a>(tape: &mut Tape<'a>, x: Var, dropout: Option<Dropout<'a>>) -> Result<Var> {
    if dropout.is_none() {
        return Ok(x);
    }
    let dropped = rows::drop_out(&x.value, dropout)?;
    Ok(tape.output([&x], dropped, move |dy| Ok([rows::drop_out(&dy, dropout)?])))
}

/// The rows of `x` numbered `selected`.
pub fn select_rows<'a>(tape: &mut Tape<'a>, x: &Var, selected: &'a [u32]) -> Result<Var> {
    let [count, _] = x.value.shape();
    let value = rows::gather(&x.value, selected)?;
    Ok(tape.output([x], value, move |dy| Ok([rows::scatter(&dy, selected, count)?])))
}

/// Puts zeros in the rows that are not `kept`.
pub fn mask_rows(tape: &mut Tape, x: &Var, kept: &[bool]) -> Result<Var> {
    scale(tape, x, kept.iter().map(|is_kept| f32::from(*is_kept)).collect())
}

/// Multiplies each row by its factor.
pub fn scale(tape: &mut Tape, x: &Var, factors: Vec<f32>) -> Result<Var> {
    let scaled = rows::scale_rows(&x.value, &factors)?;
    Ok(tape.output([x], scaled, move |dy| Ok([rows::scale_rows(&dy, &factors)?])))
}

/// [`scale`], with `factors` of [rows, 1] that have a gradient.
pub fn weigh_rows(tape: &mut Tape, x: &Var, factors: &Var) -> Result<Var> {
    let weighed = rows::weigh_rows(&x.value, &factors.value)?;
    let inputs = [x.value.clone(), factors.value.clone()];
    Ok(tape.output([x, factors], weighed, move |dy| {
        let [x, factors] = inputs;
        Ok([rows::weigh_rows(&dy, &factors)?, rows::dot_rows(&dy, &x)?])
    }))
}

/// A row for each span: the mean of its rows, or zeros if it is empty.
pub fn mean_rows(tape: &mut Tape, x: &Var, spans: &[Range<usize>]) -> Result<Var> {
    let averages = Averages::new(spans, x.value.shape()[0])?;
    let means = averages.forward(&x.value)?;
    Ok(tape.output([x], means, move |dy| Ok([averages.backward(&dy)?])))
}

/// The same values, row after row, in another shape.
pub fn reshape(tape: &mut Tape, x: &Var, shape: [usize; 2]) -> Result<Var> {
    expect_shape("reshaping", [1, x.value.len()], [1, shape[0] * shape[1]])?;
    let before = x.value.shape();
    Ok(tape.output([x], x.value.view(0, shape)?, move |dy| Ok([dy.view(0, before)?])))
}

/// `widths` add up to the number of columns.
pub fn split_columns<const N: usize>(tape: &mut Tape, x: &Var, widths: [usize; N]) -> Result<[Var; N]> {
    let [rows, _] = x.value.shape();
    expect_shape("splitting columns", x.value.shape(), [rows, widths.iter().sum()])?;
    let mut end = 0;
    let parts = try_map(widths, |width| {
        end += width;
        columns(&x.value, end - width..end)
    })?;
    let slots: [_; N] = tape.push([x], false, |d_parts| Ok([Some(side_by_side(&d_parts)?)]));
    Ok(std::array::from_fn(|index| Var { value: parts[index].clone(), slot: slots[index] }))
}

pub(super) fn columns(x: &Value, range: Range<usize>) -> Result<Value> {
    let shape = [x.shape()[0], range.len()];
    let _timer = x.device().time(Work::Rows, 0);
    match x.device().backend_for(Operation::Rows) {
        // It is always a copy, because a view could outlive its buffer.
        Backend::Portable => {
            Value::adopt(x.device(), x.to_host()?.narrow(1, range.start, range.len())?.force_contiguous()?)
        }
        Backend::Cpu { isa, .. } => host::compute_as(shape, [x], |out, [x]| {
            cpu::join_columns(*isa, out, &[x.slice(0..shape[0], range)])
        }),
        Backend::Gpu(gpu) => Value::launched(x.device(), shape, |out| {
            let x = x.buffer()?;
            gpu.copy_columns(CopyColumns { out, out_first: 0, x, x_first: range.start, count: range.len() })
        }),
    }
}

pub(super) fn side_by_side(parts: &[Value]) -> Result<Value> {
    if let [only] = parts {
        return Ok(only.clone());
    }
    let device = parts[0].device();
    let shape = [parts[0].shape()[0], parts.iter().map(|part| part.shape()[1]).sum()];
    let _timer = device.time(Work::Rows, 0);
    match device.backend_for(Operation::Rows) {
        Backend::Portable => {
            let tensors = parts.iter().map(Value::to_host).collect::<Result<Vec<_>>>()?;
            Value::adopt(device, Tensor::cat(&tensors, 1)?)
        }
        Backend::Cpu { isa, .. } => {
            let locks = parts.iter().map(|part| Locked::new(part.tensor()?)).collect::<Result<Vec<_>>>()?;
            let mats = locks.iter().map(Locked::mat).collect::<Result<Vec<_>>>()?;
            let out = Value::scratch(device, shape)?;
            out.write(|out| cpu::join_columns(*isa, out, &mats))?;
            Ok(out)
        }
        Backend::Gpu(gpu) => Value::launched(device, shape, |out| {
            let mut out_first = 0;
            for part in parts {
                let [_, count] = part.shape();
                gpu.copy_columns(CopyColumns { out, out_first, x: part.buffer()?, x_first: 0, count })?;
                out_first += count;
            }
            Ok(())
        }),
    }
}
