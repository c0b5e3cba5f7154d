//! A small matrix that owns its values.

use crate::cpu::matmul::{self, Right, Start, Term};
use crate::cpu::{Isa, Mat, MatMut};

#[derive(Clone)]
pub struct Matrix {
    values: Vec<f32>,
    rows: usize,
    cols: usize,
}

impl Matrix {
    pub fn zeros(rows: usize, cols: usize) -> Self {
        Self { values: vec![0.0; rows * cols], rows, cols }
    }

    /// `source`, with each row times its factor.
    #[inline(always)]
    pub fn scaled(source: Mat, factor_of: impl Fn(usize) -> f32) -> Self {
        let mut scaled = Self::zeros(source.rows(), source.cols());
        for row in 0..source.rows() {
            let factor = factor_of(row);
            for (out, value) in scaled.row_mut(row).iter_mut().zip(source.row(row)) {
                *out = value * factor;
            }
        }
        scaled
    }

    /// `left · rightᵀ`
    pub fn of_dots(isa: Isa, left: Mat, right: Mat) -> Self {
        let mut dots = Self::zeros(left.rows(), right.rows());
        matmul::multiply(
            isa,
            dots.as_mut(),
            Start::Zero,
            &[Term::float(left, Right::Transposed(&right), 1.0)],
        );
        dots
    }

    pub fn values(&self) -> &[f32] {
        &self.values
    }

    pub fn values_mut(&mut self) -> &mut [f32] {
        &mut self.values
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.cols..][..self.cols]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.cols..][..self.cols]
    }

    pub fn as_mat(&self) -> Mat<'_> {
        Mat::new(&self.values, self.rows, self.cols)
    }

    pub fn as_mut(&mut self) -> MatMut<'_> {
        MatMut::new(&mut self.values, self.rows, self.cols)
    }

    /// Multiplies each value by that of `other`.
    #[inline(always)]
    pub fn times(mut self, other: &Self) -> Self {
        for (value, factor) in self.values.iter_mut().zip(&other.values) {
            *value *= factor;
        }
        self
    }

    #[inline(always)]
    pub fn without_diagonal(mut self) -> Self {
        for row in 0..self.rows {
            self.row_mut(row)[row] = 0.0;
        }
        self
    }
}

/// `out = start + Σ left · right`
pub fn multiply<const N: usize>(isa: Isa, out: MatMut, start: Start, factors: [[Mat; 2]; N]) {
    let terms = factors.each_ref().map(|[left, right]| Term::float(*left, Right::Straight(right), 1.0));
    matmul::multiply(isa, out, start, &terms);
}

/// `sums += factor × values`
#[inline(always)]
pub fn add_scaled(sums: &mut [f32], factor: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += factor * value;
    }
}
