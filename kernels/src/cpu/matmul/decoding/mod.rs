//! The matmul of generation: `out = start + bias + Σ scale × left · rightᵀ`, for few rows.
//!
//! It reads each weight once, in the order of memory, and transposes nothing. A row's result has the same bits
//! whatever other rows there are.

mod left;
mod panel;
#[cfg(test)]
mod tests;
#[allow(unsafe_code)]
mod tile;

use std::ops::Range;

pub use self::left::Left;
use self::left::Row;
use self::panel::Panel;
use super::{Start, even_parts};
use crate::cpu::dots::DOTS;
use crate::cpu::threads::{self, share};
use crate::cpu::{Isa, LANES, MatMut};
use crate::quant::Matrix;

/// More tasks even out the threads' ends.
const MAX_TASKS_A_THREAD: usize = 8;
/// Each new run of memory starts slowly, so a thread's share is not cut into tasks of fewer products than this.
const MIN_TASK_PRODUCTS: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct Term<'a> {
    pub left: &'a Left<'a>,
    /// With this, the left factor is `left · throughᵀ`. Each task works that out for itself, which for a small
    /// matrix is quicker than a matmul that the threads share.
    pub through: Option<Matrix<'a>>,
    /// [columns, depth]
    pub right: Matrix<'a>,
    pub scale: f32,
}

pub struct Sum<'a> {
    pub out: MatMut<'a>,
    pub start: Start<'a>,
    pub bias: Option<&'a [f32]>,
    pub terms: &'a [Term<'a>],
}

/// Two factors, of which the left is ready.
#[derive(Clone, Copy)]
struct Factors<'a> {
    rows: &'a [Row],
    right: Matrix<'a>,
    scale: f32,
    is_integer: bool,
}

impl<'a> Factors<'a> {
    /// Those of a term's first product.
    fn new(isa: Isa, integers: bool, term: &Term<'a>, [rows, cols]: [usize; 2]) -> Self {
        let Term { left, through, right, scale } = *term;
        let first = through.unwrap_or(right);
        assert_eq!([rows, first.shape[1], cols], [left.source.rows(), left.source.cols(), right.shape[0]]);
        assert!(through.is_none_or(|through| through.shape[0] == right.shape[1]));
        let is_integer = integers && first.has_integers();
        let scale = if through.is_some() { 1.0 } else { scale };
        Self { rows: left.rows(isa, is_integer), right: first, scale, is_integer }
    }

    /// On this thread alone.
    fn product(self, isa: Isa, panel: &mut Panel) -> Vec<Row> {
        let rows = self.rows.len();
        let cols = self.right.shape[0];
        let mut values = vec![0.0; rows * cols];
        panel.add_terms(isa, MatMut::new(&mut values, rows, cols), 0, &[self]);
        (0..rows).map(|row| Row::copied(&values[row * cols..][..cols])).collect()
    }
}

/// Some columns of one sum.
struct Task<'a> {
    out: MatMut<'a>,
    cols: Range<usize>,
    start: Start<'a>,
    bias: Option<&'a [f32]>,
    terms: &'a [Term<'a>],
    /// Those of each term's first product.
    factors: &'a [Factors<'a>],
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
    }
    let all_cols: usize = sums.iter().map(|sum| sum.out.cols()).sum();
    let tasks_a_thread = products.div_ceil(threads::count() * MIN_TASK_PRODUCTS).clamp(1, MAX_TASKS_A_THREAD);
    let task_cols = all_cols.div_ceil(threads::count() * tasks_a_thread).max(1);
    // Two threads should not write to one cache line, unless there would be nothing to share.
    let unit = if task_cols < LANES { DOTS } else { LANES };
    let mut tasks = Vec::new();
    for (Sum { mut out, start, bias, terms }, factors) in sums.into_iter().zip(&factors) {
        for cols in even_parts(out.cols(), unit, out.cols().div_ceil(task_cols)) {
            tasks.push(Task { out: out.take_cols(cols.len()), cols, start, bias, terms, factors });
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
            let pairs = self.terms.iter().zip(self.factors);
            let products =
                Vec::from_iter(pairs.map(|(term, first)| term.through.map(|_| first.product(isa, panel))));
            let mut factors = self.factors.to_vec();
            for ((factors, term), product) in factors.iter_mut().zip(self.terms).zip(&products) {
                if let Some(rows) = product {
                    *factors = Factors { rows, right: term.right, scale: term.scale, is_integer: false };
                }
            }
            panel.add_terms(isa, self.out, self.cols.start, &factors);
        });
    }
}
