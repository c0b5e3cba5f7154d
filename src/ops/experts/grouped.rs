//! Matmuls in which each expert's rows meet that expert's matrix.

use candle_core::Tensor;
use peft_kernels::cpu::matmul::{self, IntegerRows, Left, Right, Start, decoding};
use peft_kernels::cpu::routing::Choices;
use peft_kernels::cpu::{Isa, Mat, MatMut, share_jobs};
use peft_kernels::quant::{Matrix, Values};

use super::routing::{GpuChoices, HeldChoices, Routing};
use crate::backend::calls::{GroupedGradient, GroupedMatmul, Source};
use crate::backend::cpu::Locked;
use crate::backend::{Buffer, Operation};
use crate::error::Result;
use crate::ops::device::Backend;
use crate::ops::host;
use crate::ops::profile::Work;
use crate::ops::value::{Value, expect_shape, optional_buffer};
use crate::ops::weight::{LockedWeight, Weight};

/// A matrix for each expert.
#[derive(Clone, Copy)]
pub enum Stack<'a> {
    Frozen(&'a [Weight]),
    /// Matrices in f32, one below the other, and what they are multiplied by.
    Trained(&'a Value, f32),
}

#[derive(Clone, Copy)]
pub struct Term<'a> {
    left: &'a Value,
    right: Stack<'a>,
    transposed: bool,
}

impl<'a> Term<'a> {
    pub fn straight(left: &'a Value, right: Stack<'a>) -> Self {
        Self { left, right, transposed: false }
    }

    pub fn transposed(left: &'a Value, right: Stack<'a>) -> Self {
        Self { left, right, transposed: true }
    }

    /// The shape in which each expert's matrix is stored.
    fn stored_shape(&self, experts: usize) -> [usize; 2] {
        match self.right {
            Stack::Frozen(weights) => weights[0].shape(),
            Stack::Trained(all, _) => [all.shape()[0] / experts, all.shape()[1]],
        }
    }

    fn cols(&self, experts: usize) -> usize {
        self.stored_shape(experts)[usize::from(!self.transposed)]
    }

    /// Fails unless its factors are beside `first`, and their matmul has `cols` columns.
    fn check(&self, routing: &Routing, first: &Value, cols: usize) -> Result<()> {
        let [_, depth] = self.left.shape();
        first.expect_beside("the experts' matmul", self.left, [routing.places(), depth])?;
        let shape = if self.transposed { [cols, depth] } else { [depth, cols] };
        let weights = match self.right {
            Stack::Frozen(weights) => weights,
            Stack::Trained(all, _) => {
                return first.expect_beside(
                    "the experts' matmul",
                    all,
                    [routing.experts * shape[0], shape[1]],
                );
            }
        };
        for weight in weights {
            first.device().expect_same("the experts' matmul", weight.device())?;
            expect_shape("the experts' matmul", weight.shape(), shape)?;
        }
        expect_shape("the experts' matmul", [weights.len(), 1], [routing.experts, 1])
    }

    /// One expert's matrix as it enters the matmul, on the host.
    fn portable_right(&self, expert: usize, experts: usize) -> Result<Tensor> {
        let [rows, _] = self.stored_shape(experts);
        let matrix = match self.right {
            Stack::Frozen(weights) => weights[expert].expand()?,
            Stack::Trained(all, scale) => {
                (all.rows_in(expert * rows..(expert + 1) * rows)?.widened()? * f64::from(scale))?
            }
        };
        Ok(if self.transposed { matrix.t()? } else { matrix })
    }
}

/// The sum of `terms`, and of each expert's row of the `bias`. A frozen term comes first.
pub fn sum(routing: &Routing, terms: &[Term], bias: Option<&Value>) -> Result<Value> {
    let first = terms[0].left;
    let device = first.device();
    let cols = terms[0].cols(routing.experts);
    for term in terms {
        term.check(routing, first, cols)?;
    }
    if let Some(bias) = bias {
        first.expect_beside("the experts' matmul", bias, [routing.experts, cols])?;
    }
    let work = if matches!(terms[0].right, Stack::Frozen(_)) { Work::Frozen } else { Work::Adapters };
    let _timer = device.time(work, terms.iter().map(|term| 2 * term.left.len() * cols).sum());
    let shape = [routing.places(), cols];
    match (&*routing.choices, device.backend_for(Operation::Experts)) {
        (HeldChoices::OnGpu(choices), _) => {
            Value::launched(device, shape, |out| sum_on_gpu(choices, routing.experts, out, terms, bias))
        }
        (HeldChoices::OnHost(choices), Backend::Cpu { isa, integers }) => {
            let out = Value::scratch(device, shape)?;
            CpuSum { isa: *isa, integers: *integers, choices, routing }.write(&out, terms, bias)?;
            Ok(out)
        }
        (HeldChoices::OnHost(choices), _) => {
            Value::activations(device, &portable_sum(choices, routing.experts, terms, bias)?)
        }
    }
}

fn portable_sum(choices: &Choices, experts: usize, terms: &[Term], bias: Option<&Value>) -> Result<Tensor> {
    let mut parts = Vec::new();
    for expert in (0..experts).filter(|expert| !choices.places_of(*expert).is_empty()) {
        let product = |term: &Term| -> Result<Tensor> {
            let left = term.left.rows_in(choices.places_of(expert))?.widened()?;
            Ok(left.matmul(&term.portable_right(expert, experts)?)?)
        };
        let mut total = product(&terms[0])?;
        for term in &terms[1..] {
            total = (total + product(term)?)?;
        }
        if let Some(bias) = bias {
            total = total.broadcast_add(&bias.rows_in(expert..expert + 1)?.widened()?)?;
        }
        parts.push(total);
    }
    Ok(Tensor::cat(&parts, 0)?)
}

/// Each launch rounds to the storage type, so the adapter's term comes first, and the bias joins the frozen one.
fn sum_on_gpu(
    choices: &GpuChoices,
    experts: usize,
    out: &Buffer,
    terms: &[Term],
    bias: Option<&Value>,
) -> Result<()> {
    for (index, term) in terms.iter().enumerate().rev() {
        let mut parts = Vec::new();
        let rights: Vec<Source> = match term.right {
            Stack::Frozen(weights) => weights.iter().map(Weight::source).collect::<Result<_>>()?,
            Stack::Trained(all, scale) => {
                let [rows, _] = term.stored_shape(experts);
                for expert in 0..experts {
                    parts.push(all.buffer()?.rows_in(expert * rows..(expert + 1) * rows)?);
                }
                parts.iter().map(|values| Source::Floats { values, first_col: 0, scale }).collect()
            }
        };
        choices.gpu.grouped_matmul(GroupedMatmul {
            out,
            left: term.left.buffer()?,
            starts: choices.tables()?.starts,
            rights: &rights,
            transposed: term.transposed,
            bias: optional_buffer(bias.filter(|_| index == 0))?,
            accumulate: index + 1 < terms.len(),
        })?;
    }
    Ok(())
}

enum LockedStack<'a> {
    Frozen(Vec<LockedWeight<'a>>),
    Trained(Locked<'a>, [usize; 2]),
}

impl<'a> LockedStack<'a> {
    fn new(term: &Term<'a>, experts: usize) -> Result<Self> {
        Ok(match term.right {
            Stack::Frozen(weights) => Self::Frozen(weights.iter().map(Weight::lock).collect::<Result<_>>()?),
            Stack::Trained(all, _) => Self::Trained(Locked::new(all.tensor()?)?, term.stored_shape(experts)),
        })
    }

    fn matrices(&self) -> Result<Vec<Matrix<'_>>> {
        match self {
            Self::Frozen(weights) => weights.iter().map(LockedWeight::matrix).collect(),
            Self::Trained(all, shape) => {
                let parts = all.slice()?.chunks(shape[0] * shape[1]);
                Ok(parts.map(|values| Matrix { values: Values::F32(values), shape: *shape }).collect())
            }
        }
    }
}

/// One expert's part of a term.
struct Factors<'a> {
    term: &'a Term<'a>,
    rows: Mat<'a>,
    matrix: &'a Matrix<'a>,
}

struct CpuSum<'a> {
    isa: Isa,
    integers: bool,
    choices: &'a Choices,
    routing: &'a Routing,
}

impl CpuSum<'_> {
    fn write(&self, out: &Value, terms: &[Term], bias: Option<&Value>) -> Result<()> {
        let lefts = terms.iter().map(|term| Locked::new(term.left.tensor()?)).collect::<Result<Vec<_>>>()?;
        let lefts = lefts.iter().map(Locked::mat).collect::<Result<Vec<_>>>()?;
        let stacks = terms
            .iter()
            .map(|term| LockedStack::new(term, self.routing.experts))
            .collect::<Result<Vec<_>>>()?;
        let stacks = stacks.iter().map(LockedStack::matrices).collect::<Result<Vec<_>>>()?;
        let bias = bias.map(|bias| Locked::new(bias.tensor()?)).transpose()?;
        let bias = bias.as_ref().map(Locked::mat).transpose()?;
        let [rows, cols] = out.shape();
        out.write(|out| {
            let jobs = jobs(self.choices, self.routing.experts, MatMut::new(out, rows, cols), None);
            share_jobs(jobs.into_iter(), |(expert, out)| {
                let rights = stacks.iter().map(|stack| &stack[expert]);
                let start =
                    bias.map_or(Start::Zero, |bias| Start::Copy(Mat::repeated(bias.row(expert), out.rows())));
                let factors =
                    terms.iter().zip(&lefts).zip(rights).map(|((term, all_rows), matrix)| Factors {
                        term,
                        rows: all_rows.slice(self.choices.places_of(expert), 0..all_rows.cols()),
                        matrix,
                    });
                if self.routing.is_decoding {
                    self.decode(out, start, &Vec::from_iter(factors));
                } else {
                    self.multiply(out, start, factors);
                }
            });
        })
    }

    /// Generation has only transposed terms.
    fn decode(&self, out: MatMut, start: Start, factors: &[Factors]) {
        let lefts = Vec::from_iter(factors.iter().map(|factors| decoding::Left::new(factors.rows)));
        let terms = factors.iter().zip(&lefts).map(|(factors, left)| {
            let scale = if let Stack::Trained(_, scale) = factors.term.right { scale } else { 1.0 };
            decoding::Term { left, right: *factors.matrix, scale }
        });
        let sum = decoding::Sum { out, start, bias: None, terms: &Vec::from_iter(terms), adapter: None };
        decoding::multiply(self.isa, self.integers, vec![sum]);
    }

    fn multiply<'t>(&self, out: MatMut, start: Start, factors: impl Iterator<Item = Factors<'t>>) {
        let rounded = std::cell::OnceCell::new();
        let mut kernel_terms = Vec::new();
        for Factors { term, rows: own_rows, matrix } in factors {
            let right = if term.transposed { Right::Transposed(matrix) } else { Right::Straight(matrix) };
            kernel_terms.push(match term.right {
                Stack::Frozen(_) if self.integers && own_rows.rows() >= matmul::MIN_INTEGER_ROWS => {
                    let left = Left::Integer(rounded.get_or_init(|| IntegerRows::new(self.isa, own_rows)));
                    matmul::Term { left, right, scale: 1.0 }
                }
                Stack::Frozen(_) => matmul::Term::float(own_rows, right, 1.0),
                Stack::Trained(_, scale) => matmul::Term::float(own_rows, right, scale),
            });
        }
        matmul::multiply(self.isa, out, start, &kernel_terms);
    }
}

/// Each expert that has places, with its rows of `out`: those places, or else `rows_each` rows.
fn jobs<'a>(
    choices: &Choices,
    experts: usize,
    mut out: MatMut<'a>,
    rows_each: Option<usize>,
) -> Vec<(usize, MatMut<'a>)> {
    let parts = (0..experts)
        .map(|expert| (expert, out.take_rows(rows_each.unwrap_or(choices.places_of(expert).len()))));
    parts.filter(|(expert, _)| !choices.places_of(*expert).is_empty()).collect()
}

/// Adds `scale × leftᵀ · right`, over each expert's rows, to that expert's matrix in `out`, which is f32.
pub fn accumulate(routing: &Routing, out: &Value, [left, right]: [&Value; 2], scale: f32) -> Result<()> {
    let device = out.device();
    let experts = routing.experts;
    let [rows, cols] = [left.shape()[1], right.shape()[1]];
    out.expect_beside("the experts' gradient", left, [routing.places(), rows])?;
    out.expect_beside("the experts' gradient", right, [routing.places(), cols])?;
    expect_shape("the experts' gradient", out.shape(), [experts * rows, cols])?;
    let _timer = device.time(Work::Adapters, 2 * left.len() * cols);
    match (&*routing.choices, device.backend_for(Operation::Experts)) {
        (HeldChoices::OnGpu(choices), _) => choices.gpu.grouped_gradient(GroupedGradient {
            out: out.buffer()?,
            left: left.buffer()?,
            right: right.buffer()?,
            starts: choices.tables()?.starts,
            scale,
        }),
        (HeldChoices::OnHost(choices), Backend::Cpu { isa, .. }) => {
            host::with_mats([left, right], |factors| {
                out.write(|out| {
                    let jobs = jobs(choices, experts, MatMut::new(out, experts * rows, cols), Some(rows));
                    share_jobs(jobs.into_iter(), |(expert, out)| {
                        let [left, right] =
                            factors.map(|all| all.slice(choices.places_of(expert), 0..all.cols()));
                        let term = matmul::Term::float(left.transposed(), Right::Straight(&right), scale);
                        matmul::multiply(*isa, out, Start::Kept, &[term]);
                    });
                })
            })
        }
        (HeldChoices::OnHost(choices), _) => {
            for expert in (0..experts).filter(|expert| !choices.places_of(*expert).is_empty()) {
                let own = |all: &Value| all.rows_in(choices.places_of(expert))?.widened();
                let sums = out.rows_in(expert * rows..(expert + 1) * rows)?;
                let product = (own(left)?.t()?.matmul(&own(right)?)? * f64::from(scale))?;
                sums.assign(&(sums.widened()? + product)?)?;
            }
            Ok(())
        }
    }
}
