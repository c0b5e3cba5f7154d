//! Sums of matrix products, from which the linear layers' passes are built.

use std::cell::OnceCell;

use candle_core::Tensor;

use crate::backend::cpu::Locked;
use super::profile::Timer;
use super::weight::LockedWeight;
use super::{Backend, Device, Operation, Value, Weight, Work};
use crate::backend::cuda::Gpu;
use crate::error::Result;
use peft_kernels::cpu::matmul::{self, IntegerRows, Start};
use peft_kernels::cpu::{Isa, Mat, MatMut};
use peft_kernels::quant::{Matrix, Values};

/// A left factor. It keeps its integer form, so that several products round it once.
pub struct Left<'a> {
    value: &'a Value,
    transposed: bool,
    rounded: OnceCell<IntegerRows>,
}

impl<'a> Left<'a> {
    pub fn new(value: &'a Value) -> Self {
        Self { value, transposed: false, rounded: OnceCell::new() }
    }

    pub fn transposed(value: &'a Value) -> Self {
        Self { transposed: true, ..Self::new(value) }
    }

    /// `self · right`
    pub fn times(&'a self, right: impl Into<Right<'a>>) -> Term<'a> {
        Term { left: self, right: right.into(), transposed: false, scale: 1.0 }
    }

    /// `self · rightᵀ`
    pub fn times_transposed(&'a self, right: impl Into<Right<'a>>) -> Term<'a> {
        Term { transposed: true, ..self.times(right) }
    }
}

#[derive(Clone, Copy)]
pub enum Right<'a> {
    Value(&'a Value),
    Frozen(&'a Weight),
}

impl<'a> From<&'a Value> for Right<'a> {
    fn from(value: &'a Value) -> Self {
        Self::Value(value)
    }
}

impl<'a> From<&'a Weight> for Right<'a> {
    fn from(weight: &'a Weight) -> Self {
        Self::Frozen(weight)
    }
}

impl Right<'_> {
    fn device_and_shape(&self) -> (&Device, [usize; 2]) {
        match self {
            Self::Value(value) => (value.device(), value.shape()),
            Self::Frozen(weight) => (weight.device(), weight.shape()),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Term<'a> {
    left: &'a Left<'a>,
    right: Right<'a>,
    transposed: bool,
    scale: f32,
}

impl Term<'_> {
    pub fn scaled(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    fn shape(&self) -> [usize; 2] {
        let rows = self.left.value.shape()[usize::from(self.left.transposed)];
        [rows, self.right.device_and_shape().1[usize::from(!self.transposed)]]
    }

    fn portable(&self) -> Result<Tensor> {
        let oriented = |tensor: Tensor, transposed| if transposed { tensor.t() } else { Ok(tensor) };
        let right = match self.right {
            Right::Value(value) => value.widened()?,
            Right::Frozen(weight) => weight.expand()?,
        };
        let left = oriented(self.left.value.widened()?, self.left.transposed)?;
        Ok((left.matmul(&oriented(right, self.transposed)?)? * f64::from(self.scale))?)
    }
}

/// `start + Σ terms`, of which there is at least one.
pub fn sum(start: Option<&Value>, terms: &[Term]) -> Result<Value> {
    sum_with_bias(start, None, terms)
}

/// `bias` is one row of f32, which is added to every row.
pub fn sum_with_bias(start: Option<&Value>, bias: Option<&Value>, terms: &[Term]) -> Result<Value> {
    let device = terms[0].left.value.device();
    check_devices(device, [start, bias], terms)?;
    let _timer = time(device, terms);
    match device.backend_for(Operation::Matmul) {
        Backend::Portable => Value::rounded(device, &portable_sum([start, bias], terms)?),
        Backend::Cpu { isa, integers } => {
            let out = Value::scratch(device, terms[0].shape())?;
            let start = start.map(|start| Locked::new(start.tensor())).transpose()?;
            let start = start.as_ref().map_or(Ok(Start::Zero), |start| start.mat().map(Start::Copy))?;
            on_cpu(*isa, *integers, &out, (start, bias), terms).map(|()| out)
        }
        Backend::Gpu(gpu) => {
            let (out, has_start) = (Value::scratch(device, terms[0].shape())?, start.or(bias).is_some());
            if has_start {
                gpu.add(out.tensor(), [start, None, bias].map(|addend| addend.map(Value::tensor)))?;
            }
            on_gpu(gpu, &out, has_start, terms).map(|()| out)
        }
    }
}

/// Adds `term` to `out`, which is f32, in place.
pub fn accumulate(out: &Value, term: Term) -> Result<()> {
    check_devices(out.device(), [None; 2], &[term])?;
    let _timer = time(out.device(), &[term]);
    match out.device().backend_for(Operation::Matmul) {
        Backend::Portable => out.assign(&portable_sum([Some(out), None], &[term])?),
        Backend::Cpu { isa, integers } => on_cpu(*isa, *integers, out, (Start::Kept, None), &[term]),
        Backend::Gpu(gpu) => on_gpu(gpu, out, true, &[term]),
    }
}

fn time<'p>(device: &'p Device, terms: &[Term]) -> Option<Timer<'p>> {
    let has_frozen = terms.iter().any(|term| matches!(term.right, Right::Frozen(_)));
    let operations = |term: &Term| 2 * term.left.value.tensor().elem_count() * term.shape()[1];
    device.time(if has_frozen { Work::Frozen } else { Work::Adapters }, terms.iter().map(operations).sum())
}

fn check_devices(device: &Device, addends: [Option<&Value>; 2], terms: &[Term]) -> Result<()> {
    let factors = terms.iter().flat_map(|term| [term.left.value.device(), term.right.device_and_shape().0]);
    let mut devices = factors.chain(addends.into_iter().flatten().map(Value::device));
    devices.try_for_each(|other| device.expect_same("a product", other))
}

fn portable_sum(addends: [Option<&Value>; 2], terms: &[Term]) -> Result<Tensor> {
    let mut parts =
        terms[1..].iter().map(Term::portable).chain(addends.into_iter().flatten().map(Value::widened));
    parts.try_fold(terms[0].portable()?, |total, part| Ok(total.broadcast_add(&part?)?))
}

fn on_gpu(gpu: &Gpu, out: &Value, has_start: bool, terms: &[Term]) -> Result<()> {
    // The adapters' terms are last in the list. Done first, they are not rounded at the size of the whole
    // sum, and reading them back is hidden behind the large product.
    for (done, term) in terms.iter().rev().enumerate() {
        let right = match term.right {
            Right::Value(value) => value.clone(),
            Right::Frozen(weight) => weight.expanded()?,
        };
        let factors = [(term.left.value.tensor(), term.left.transposed), (right.tensor(), term.transposed)];
        gpu.multiply(out.tensor(), has_start || done > 0, factors, term.scale)?;
    }
    Ok(())
}

enum LockedRight<'a> {
    Value(Locked<'a>, [usize; 2]),
    Frozen(LockedWeight<'a>),
}

impl<'a> LockedRight<'a> {
    fn new(right: Right<'a>) -> Result<Self> {
        match right {
            Right::Value(value) => Ok(Self::Value(Locked::new(value.tensor())?, value.shape())),
            Right::Frozen(weight) => weight.lock().map(Self::Frozen),
        }
    }

    fn matrix(&self) -> Result<Matrix<'_>> {
        match self {
            Self::Value(locked, shape) => Ok(Matrix { values: Values::F32(locked.slice()?), shape: *shape }),
            Self::Frozen(locked) => locked.matrix(),
        }
    }
}

fn on_cpu(
    isa: Isa,
    integers: bool,
    out: &Value,
    (start, bias): (Start, Option<&Value>),
    terms: &[Term],
) -> Result<()> {
    let lefts = terms.iter().map(|term| Locked::new(term.left.value.tensor())).collect::<Result<Vec<_>>>()?;
    let rights = terms.iter().map(|term| LockedRight::new(term.right)).collect::<Result<Vec<_>>>()?;
    let rights = rights.iter().map(LockedRight::matrix).collect::<Result<Vec<_>>>()?;
    let mut kernel_terms = Vec::new();
    for ((term, left), right) in terms.iter().zip(&lefts).zip(&rights) {
        let mat = left.mat()?;
        let left = match term.right {
            _ if term.left.transposed => matmul::Left::Float(mat.transposed()),
            // The adapters' thin products stay in f32: rounding would cost more than it saves.
            Right::Frozen(_) if integers && mat.rows() >= matmul::MIN_INTEGER_ROWS => {
                matmul::Left::Integer(term.left.rounded.get_or_init(|| IntegerRows::new(isa, mat)))
            }
            _ => matmul::Left::Float(mat),
        };
        let right =
            if term.transposed { matmul::Right::Transposed(right) } else { matmul::Right::Straight(right) };
        kernel_terms.push(matmul::Term { left, right, scale: term.scale });
    }
    let [rows, cols] = out.shape();
    // A bias is one more term: a column of ones times its row.
    let (ones, bias) =
        (vec![1.0; bias.map_or(0, |_| rows)], bias.map(|bias| Locked::new(bias.tensor())).transpose()?);
    let bias = bias.as_ref().map(Locked::mat).transpose()?;
    let biased = |bias| matmul::Term::float(Mat::new(&ones, rows, 1), matmul::Right::Straight(bias), 1.0);
    kernel_terms.extend(bias.as_ref().map(|bias| biased(bias)));
    out.write(|out| matmul::multiply(isa, MatMut::new(out, rows, cols), start, &kernel_terms))
}
