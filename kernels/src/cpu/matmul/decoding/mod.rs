//! The matmul of generation: `out = start + bias + Σ scale × left · rightᵀ + an adapter's term`, for few rows.
//!
//! It reads each weight once, in the order of memory. A row's result has the same bits whatever other rows there are.

mod left;
mod panel;
#[cfg(test)]
mod tests;
mod thin;
#[allow(unsafe_code)]
mod tile;

use std::ops::Range;

pub use self::left::Left;
use self::left::Row;
use self::panel::Panel;
use super::{Start, even_parts};
use crate::cpu::dots::DOTS;
use crate::cpu::threads::{self, share};
use crate::cpu::{Isa, LANES, Mat, MatMut, with_simd};
use crate::quant::Matrix;

/// More tasks even out the threads' ends.
const MAX_TASKS_A_THREAD: usize = 8;
/// Each new run of memory starts slowly, so a thread's share is not cut into tasks of fewer products than this.
const MIN_TASK_PRODUCTS: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct Term<'a> {
    pub left: &'a Left<'a>,
    /// [columns, depth]
    pub right: Matrix<'a>,
    pub scale: f32,
}

/// `scale × reduced · bᵀ`
#[derive(Clone, Copy)]
pub struct Adapter<'a> {
    pub reduced: Reduced<'a>,
    pub b: Mat<'a>,
    pub scale: f32,
}

/// `x·Aᵀ`
#[derive(Clone, Copy)]
pub enum Reduced<'a> {
    Known(Mat<'a>),
    /// Each task works it out for itself. For a small A, that is quicker than a matmul that the threads share.
    Product(Term<'a>),
}

pub struct Sum<'a> {
    pub out: MatMut<'a>,
    pub start: Start<'a>,
    pub bias: Option<&'a [f32]>,
    pub terms: &'a [Term<'a>],
    pub adapter: Option<Adapter<'a>>,
}

/// A term whose left factor is ready.
struct Factors<'a> {
    rows: &'a [Row],
    right: Matrix<'a>,
    scale: f32,
    is_integer: bool,
}

impl<'a> Factors<'a> {
    fn new(isa: Isa, integers: bool, term: &Term<'a>, [rows, cols]: [usize; 2]) -> Self {
        let Term { left, right, scale } = *term;
        assert_eq!([rows, right.shape[1], cols], [left.source.rows(), left.source.cols(), right.shape[0]]);
        let is_integer = integers && right.has_integers();
        Self { rows: left.rows(isa, is_integer), right, scale, is_integer }
    }
}

/// Some columns of one sum.
struct Task<'a> {
    out: MatMut<'a>,
    cols: Range<usize>,
    start: Start<'a>,
    bias: Option<&'a [f32]>,
    terms: &'a [Factors<'a>],
    adapter: Option<Adapter<'a>>,
}

/// Computes all `sums` at once, on all threads. With `integers`, int8 and four-bit weights meet 16-bit integers.
pub fn multiply(isa: Isa, integers: bool, sums: Vec<Sum>) {
    let mut factors = Vec::new();
    let mut products = 0;
    for sum in &sums {
        let shape = [sum.out.rows(), sum.out.cols()];
        let depth: usize = sum.terms.iter().map(|term| term.right.shape[1]).sum();
        products += shape[0] * shape[1] * depth;
        factors.push(Vec::from_iter(sum.terms.iter().map(|term| Factors::new(isa, integers, term, shape))));
        if let Some(Adapter { reduced: Reduced::Product(term), .. }) = sum.adapter {
            // Otherwise one task would prepare this, while the others waited.
            term.left.rows(isa, false);
        }
    }
    let all_cols: usize = sums.iter().map(|sum| sum.out.cols()).sum();
    let tasks_a_thread = products.div_ceil(threads::count() * MIN_TASK_PRODUCTS).clamp(1, MAX_TASKS_A_THREAD);
    let task_cols = all_cols.div_ceil(threads::count() * tasks_a_thread).max(1);
    // Two threads should not write to one cache line, unless there would be nothing to share.
    let unit = if task_cols < LANES { DOTS } else { LANES };
    let mut tasks = Vec::new();
    for (Sum { mut out, start, bias, adapter, .. }, terms) in sums.into_iter().zip(&factors) {
        for cols in even_parts(out.cols(), unit, out.cols().div_ceil(task_cols)) {
            tasks.push(Task { out: out.take_cols(cols.len()), cols, start, bias, terms, adapter });
        }
    }
    share(tasks.into_iter(), |task| task.compute(isa));
}

impl Task<'_> {
    fn compute(mut self, isa: Isa) {
        let rows = self.out.rows();
        let start = self.start.slice(0..rows, self.cols.clone());
        for row in 0..rows {
            let out = self.out.row(row);
            start.write(row, out);
            if let Some(bias) = self.bias {
                out.iter_mut().zip(&bias[self.cols.clone()]).for_each(|(out, bias)| *out += bias);
            }
        }
        Panel::with(|panel| {
            panel.add_terms(isa, self.out.slice(0..rows, 0..self.cols.len()), self.cols.start, self.terms)
        });
        if let Some(adapter) = self.adapter {
            self.add_adapter(isa, adapter);
        }
    }

    fn add_adapter(self, isa: Isa, Adapter { reduced, b, scale }: Adapter) {
        let rows = self.out.rows();
        let rank = b.cols();
        let mut own;
        let reduced = match reduced {
            Reduced::Known(reduced) => reduced,
            Reduced::Product(term) => {
                own = vec![0.0; rows * rank];
                let terms = &[Factors::new(isa, false, &term, [rows, rank])];
                Panel::with(|panel| panel.add_terms(isa, MatMut::new(&mut own, rows, rank), 0, terms));
                Mat::new(&own, rows, rank)
            }
        };
        assert_eq!([reduced.rows(), reduced.cols()], [rows, rank]);
        let b = b.slice(self.cols, 0..rank);
        with_simd!(isa, |simd| thin::add_product(simd, self.out, reduced, b, scale));
    }
}
