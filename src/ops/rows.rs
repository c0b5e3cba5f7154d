//! Arithmetic on the rows of values, from which forward and backward passes are built.

use std::ops::Range;

use candle_core::{DType, Device::Cpu, Tensor};
use peft_kernels::cpu::{mixing, rowwise as cpu};
use peft_kernels::{Dropout, SparseRows};

use super::device::Backend;
use super::host;
use super::profile::Work;
use super::value::{Value, expect_below, expect_shape};
use crate::backend::calls::{Add, DotRows, DropOut, MixRows, ScaleRows, WeighRows};
use crate::backend::{Accelerator, Operation, portable};
use crate::error::{Error, Result};

pub fn add(a: &Value, b: &Value) -> Result<Value> {
    a.expect_beside("add", b, a.shape())?;
    let _timer = a.device().time(Work::Rows, 0);
    match a.device().backend_for(Operation::Rows) {
        Backend::Portable => host::forward([a, b], |[a, b]| a + b),
        Backend::Cpu { isa, .. } => host::compute([a, b], |out, [a, b]| cpu::add(*isa, out, a, b)),
        Backend::Gpu(gpu) => add_on_gpu(&**gpu, a, b, 1.0),
    }
}

pub fn subtract(a: &Value, b: &Value) -> Result<Value> {
    a.expect_beside("subtract", b, a.shape())?;
    match a.device().gpu_for(Operation::Rows) {
        Some(gpu) => add_on_gpu(gpu, a, b, -1.0),
        None => host::forward([a, b], |[a, b]| a - b),
    }
}

fn add_on_gpu(gpu: &dyn Accelerator, a: &Value, b: &Value, b_scale: f32) -> Result<Value> {
    Value::launched(a.device(), a.shape(), |out| {
        gpu.add(Add { out, a: a.buffer()?, b: Some(b.buffer()?), b_scale, bias: None })
    })
}

/// Dropout is its own backward pass.
pub fn drop_out(x: &Value, dropout: Option<Dropout>) -> Result<Value> {
    let Some(dropout) = dropout else { return Ok(x.clone()) };
    if dropout.token_keys.len() < x.shape()[0] {
        return Err(Error::failure("dropout got fewer keys than rows"));
    }
    let _timer = x.device().time(Work::Rows, 0);
    match x.device().backend_for(Operation::Rows) {
        Backend::Portable => host::forward([x], |[x]| portable::drop_out(x, dropout)),
        Backend::Cpu { isa, .. } => host::compute([x], |out, [x]| cpu::dropout(*isa, out, x, dropout)),
        Backend::Gpu(gpu) => Value::launched(x.device(), x.shape(), |out| {
            gpu.drop_out(DropOut { out, x: x.buffer()?, dropout })
        }),
    }
}

/// Multiplies each row by its factor.
pub fn scale_rows(x: &Value, factors: &[f32]) -> Result<Value> {
    expect_shape("scaling rows", [factors.len(), 1], [x.shape()[0], 1])?;
    let _timer = x.device().time(Work::Rows, 0);
    match backend_for_floats(x) {
        Backend::Portable => {
            host::forward([x], |[x]| x.broadcast_mul(&Tensor::new(factors, &Cpu)?.unsqueeze(1)?))
        }
        Backend::Cpu { isa, .. } => host::compute([x], |out, [x]| cpu::scale_rows(*isa, out, x, factors)),
        Backend::Gpu(gpu) => Value::launched(x.device(), x.shape(), |out| {
            gpu.scale_rows(ScaleRows { out, x: x.buffer()?, factors })
        }),
    }
}

/// A CPU's kernels read only f32, and a table may have the type of its file.
fn backend_for_floats(x: &Value) -> &Backend {
    match x.device().backend_for(Operation::Rows) {
        Backend::Cpu { .. } if x.dtype() != DType::F32 => &Backend::Portable,
        backend => backend,
    }
}

/// [`scale_rows`], with `factors` of [rows, 1] that are on the device.
pub fn weigh_rows(x: &Value, factors: &Value) -> Result<Value> {
    x.expect_beside("weighing rows", factors, [x.shape()[0], 1])?;
    let Some(gpu) = x.device().gpu_for(Operation::Rows) else { return scale_rows(x, &factors.to_vec()?) };
    let _timer = x.device().time(Work::Rows, 0);
    Value::launched(x.device(), x.shape(), |out| {
        gpu.weigh_rows(WeighRows { out, x: x.buffer()?, factors: factors.buffer()? })
    })
}

/// [rows, 1]: the dot product of each row of `a` with that of `b`.
pub fn dot_rows(a: &Value, b: &Value) -> Result<Value> {
    a.expect_beside("multiplying rows", b, a.shape())?;
    let shape = [a.shape()[0], 1];
    let _timer = a.device().time(Work::Rows, 0);
    match a.device().backend_for(Operation::Rows) {
        Backend::Portable => host::forward([a, b], |[a, b]| (a * b)?.sum_keepdim(1)),
        Backend::Cpu { isa, .. } => {
            host::compute_as(shape, [a, b], |out, [a, b]| cpu::dot_rows(*isa, out, a, b))
        }
        Backend::Gpu(gpu) => Value::launched(a.device(), shape, |out| {
            gpu.dot_rows(DotRows { out, a: a.buffer()?, b: b.buffer()? })
        }),
    }
}

/// `matrix · x`, as activations. Each row is summed in the order of its entries.
pub fn mix(x: &Value, matrix: &SparseRows) -> Result<Value> {
    let [rows, cols] = x.shape();
    expect_below("selecting rows", &matrix.sources, rows)?;
    let shape = [matrix.rows(), cols];
    let _timer = x.device().time(Work::Rows, 0);
    match backend_for_floats(x) {
        Backend::Portable => host::forward([x], |[x]| portable::mix_rows(x, matrix)),
        Backend::Cpu { isa, .. } => {
            host::compute_as(shape, [x], |out, [x]| mixing::mix_rows(*isa, out, x, matrix))
        }
        Backend::Gpu(gpu) => Value::launched(x.device(), shape, |out| {
            gpu.mix_rows(MixRows { out, x: x.buffer()?, mixing: matrix })
        }),
    }
}

/// The rows of `x` numbered `rows`, as activations.
pub fn gather(x: &Value, rows: &[u32]) -> Result<Value> {
    if let Backend::Portable = backend_for_floats(x) {
        // This widens only the rows that it takes.
        expect_below("selecting rows", rows, x.shape()[0])?;
        return Value::activations(x.device(), &x.to_host()?.index_select(&Tensor::new(rows, &Cpu)?, 0)?);
    }
    mix(x, &SparseRows::even(rows.to_vec(), 1))
}

/// The backward pass of [`gather`]: adds row `i` of `x` to row `rows[i]` of `count` rows of zeros, in order.
pub fn scatter(x: &Value, rows: &[u32], count: usize) -> Result<Value> {
    expect_shape("scattering rows", [rows.len(), 1], [x.shape()[0], 1])?;
    expect_below("scattering rows", rows, count)?;
    let entries =
        rows.iter().enumerate().map(|(source, row)| Entry { row: *row as usize, source, weight: 1.0 });
    mix(x, &SparseRows { weights: None, ..sparse(count, entries.collect()) })
}

/// The matrix that averages spans of rows: it has a row for each span, and a column for each row.
pub struct Averages {
    spans: Vec<Range<usize>>,
    rows: usize,
}

impl Averages {
    pub fn new(spans: &[Range<usize>], rows: usize) -> Result<Self> {
        if spans.iter().any(|span| span.end > rows) {
            return Err(Error::failure(format!("a span reaches past the {rows} rows that are averaged")));
        }
        Ok(Self { spans: spans.to_vec(), rows })
    }

    /// The mean of each span of `x`, or zeros for an empty span.
    pub fn forward(&self, x: &Value) -> Result<Value> {
        mix(x, &sparse(self.spans.len(), self.entries().collect()))
    }

    pub fn backward(&self, dy: &Value) -> Result<Value> {
        let transposed = self.entries().map(|entry| Entry { row: entry.source, source: entry.row, ..entry });
        mix(dy, &sparse(self.rows, transposed.collect()))
    }

    fn entries(&self) -> impl Iterator<Item = Entry> {
        self.spans.iter().enumerate().flat_map(|(row, span)| {
            let weight = (span.len() as f32).recip();
            span.clone().map(move |source| Entry { row, source, weight })
        })
    }
}

/// The share that a row of the input has in a row of the output.
struct Entry {
    row: usize,
    source: usize,
    weight: f32,
}

/// The entries of one row keep their order.
fn sparse(rows: usize, mut entries: Vec<Entry>) -> SparseRows {
    entries.sort_by_key(|entry| entry.row);
    SparseRows {
        starts: (0..=rows).map(|row| entries.partition_point(|entry| entry.row < row) as u32).collect(),
        sources: entries.iter().map(|entry| entry.source as u32).collect(),
        weights: Some(entries.iter().map(|entry| entry.weight).collect()),
    }
}
