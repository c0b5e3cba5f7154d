//! Arithmetic on the rows of values, from which forward and backward passes are built.

use std::ops::Range;

use candle_core::{Device::Cpu, Tensor};
use peft_kernels::Dropout;
use peft_kernels::cpu::rowwise as cpu;

use super::device::Backend;
use super::host;
use super::profile::Work;
use super::value::{Value, expect_below, expect_shape};
use crate::backend::calls::{Add, DropOut, MixRows, ScaleRows, SparseRows};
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
    match x.device().gpu_for(Operation::Rows) {
        Some(gpu) => Value::launched(x.device(), x.shape(), |out| {
            gpu.scale_rows(ScaleRows { out, x: x.buffer()?, factors })
        }),
        None => host::forward([x], |[x]| x.broadcast_mul(&Tensor::new(factors, &Cpu)?.unsqueeze(1)?)),
    }
}

/// The rows of `x` numbered `rows`, as activations.
pub fn gather(x: &Value, rows: &[u32]) -> Result<Value> {
    expect_below("selecting rows", rows, x.shape()[0])?;
    let Some(gpu) = x.device().gpu_for(Operation::Rows) else {
        return Value::activations(x.device(), &x.to_host()?.index_select(&Tensor::new(rows, &Cpu)?, 0)?);
    };
    let starts = (0..=rows.len() as u32).collect();
    mix_on_gpu(gpu, x, &SparseRows { starts, sources: rows.to_vec(), weights: None })
}

/// The backward pass of [`gather`]: adds row `i` of `x` to row `rows[i]` of `count` rows of zeros, in order.
pub fn scatter(x: &Value, rows: &[u32], count: usize) -> Result<Value> {
    expect_shape("scattering rows", [rows.len(), 1], [x.shape()[0], 1])?;
    expect_below("scattering rows", rows, count)?;
    let Some(gpu) = x.device().gpu_for(Operation::Rows) else {
        return host::forward([x], |[x]| {
            Tensor::zeros((count, x.dim(1)?), x.dtype(), &Cpu)?.index_add(&Tensor::new(rows, &Cpu)?, x, 0)
        });
    };
    let entries =
        rows.iter().enumerate().map(|(source, row)| Entry { row: *row as usize, source, weight: 1.0 });
    mix_on_gpu(gpu, x, &SparseRows { weights: None, ..sparse(count, entries.collect()) })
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
        match x.device().gpu_for(Operation::Rows) {
            Some(gpu) => mix_on_gpu(gpu, x, &sparse(self.spans.len(), self.entries().collect())),
            None => host::forward([x], |[x]| self.dense()?.matmul(x)),
        }
    }

    pub fn backward(&self, dy: &Value) -> Result<Value> {
        let Some(gpu) = dy.device().gpu_for(Operation::Rows) else {
            return host::forward([dy], |[dy]| self.dense()?.t()?.matmul(dy));
        };
        let transposed = self.entries().map(|entry| Entry { row: entry.source, source: entry.row, ..entry });
        mix_on_gpu(gpu, dy, &sparse(self.rows, transposed.collect()))
    }

    fn entries(&self) -> impl Iterator<Item = Entry> {
        self.spans.iter().enumerate().flat_map(|(row, span)| {
            let weight = (span.len() as f32).recip();
            span.clone().map(move |source| Entry { row, source, weight })
        })
    }

    fn dense(&self) -> candle_core::Result<Tensor> {
        let mut weights = vec![0.0; self.spans.len() * self.rows];
        for entry in self.entries() {
            weights[entry.row * self.rows + entry.source] = entry.weight;
        }
        Tensor::from_vec(weights, (self.spans.len(), self.rows), &Cpu)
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

fn mix_on_gpu(gpu: &dyn Accelerator, x: &Value, mixing: &SparseRows) -> Result<Value> {
    let shape = [mixing.starts.len() - 1, x.shape()[1]];
    Value::launched(x.device(), shape, |out| gpu.mix_rows(MixRows { out, x: x.buffer()?, mixing }))
}
