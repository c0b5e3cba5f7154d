//! The one blocked matmul: `out = start + Σ scale × left · right`.
//!
//! A task owns some columns of `out`. It expands its part of `right` into panels that stay in the L2
//! cache, and sweeps strips of `left` over them. Sums run along the depth in an order that the shapes
//! alone fix, so threads change nothing.

mod block;
mod integer;
mod panels;
mod peak;
mod target;
#[cfg(test)]
mod tests;
#[allow(unsafe_code)]
mod tile;

use std::ops::Range;

use self::block::Block;
pub use self::integer::IntegerRows;
pub use self::peak::measure_peak;
use super::lanes::LANES;
use super::matrix::Line;
use super::threads::share;
use super::{Isa, Mat, MatMut};

/// The largest tile whose sums fit AVX2's registers beside its operands.
pub const TILE_ROWS: usize = 6;
/// The width of a panel. A tile has up to [`super::Simd::TILE_PANELS`] of them.
const TILE_COLS: usize = LANES;
/// With these two, a task's f32 panels take 288 KiB of L2.
const MAX_DEPTH: usize = 768;
const MAX_PANELS: usize = 6;

/// With fewer rows than this, rounding the weights costs more than integers save.
pub const MIN_INTEGER_ROWS: usize = 2 * TILE_ROWS;

/// A matrix in any storage that can give parts of its rows as f32.
pub trait Rows: Sync {
    fn shape(&self) -> [usize; 2];
    /// Fills `out` with the part whose first value is at a row and a column.
    fn read(&self, isa: Isa, corner: [usize; 2], out: MatMut);

    /// Itself, if it is stored as f32.
    fn as_mat(&self) -> Option<Mat<'_>> {
        None
    }

    fn read_row(&self, isa: Isa, row: usize, first_col: usize, out: &mut [f32]) {
        let cols = out.len();
        self.read(isa, [row, first_col], MatMut::new(out, 1, cols));
    }
}

impl Rows for Mat<'_> {
    fn shape(&self) -> [usize; 2] {
        [self.rows(), self.cols()]
    }

    fn as_mat(&self) -> Option<Mat<'_>> {
        Some(*self)
    }

    fn read(&self, _: Isa, [first_row, first_col]: [usize; 2], mut out: MatMut) {
        let cols = first_col..first_col + out.cols();
        (0..out.rows())
            .for_each(|row| out.row(row).copy_from_slice(&self.row(first_row + row)[cols.clone()]));
    }
}

#[derive(Clone, Copy)]
pub enum Left<'a> {
    Float(Mat<'a>),
    /// Makes the matmul one of 16-bit integers.
    Integer(&'a IntegerRows),
}

#[derive(Clone, Copy)]
pub enum Right<'a> {
    /// Stored as [depth, columns].
    Straight(&'a dyn Rows),
    /// Stored as [columns, depth].
    Transposed(&'a dyn Rows),
}

#[derive(Clone, Copy)]
pub struct Term<'a> {
    pub left: Left<'a>,
    pub right: Right<'a>,
    pub scale: f32,
}

impl<'a> Term<'a> {
    pub fn float(left: Mat<'a>, right: Right<'a>, scale: f32) -> Self {
        Self { left: Left::Float(left), right, scale }
    }

    /// The length of its sums, after checking that it yields `shape`.
    fn depth(&self, shape: [usize; 2]) -> usize {
        let [rows, depth] = match self.left {
            Left::Float(left) => left.shape(),
            Left::Integer(left) => left.shape(),
        };
        let right = match self.right {
            Right::Straight(right) => right.shape(),
            Right::Transposed(right) => [right.shape()[1], right.shape()[0]],
        };
        assert_eq!([rows, depth, shape[1]], [shape[0], right[0], right[1]], "the factors do not fit");
        depth
    }
}

/// What the matmuls are added to.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    Zero,
    /// What `out` holds.
    Kept,
    Copy(Mat<'a>),
}

impl Start<'_> {
    #[inline(always)]
    fn slice(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        if let Self::Copy(source) = self { Self::Copy(source.slice(rows, cols)) } else { self }
    }

    /// Makes `out` its `row`.
    fn write(self, row: usize, out: &mut [f32]) {
        match self {
            Self::Zero => out.fill(0.0),
            Self::Kept => {}
            Self::Copy(source) => out.copy_from_slice(source.row(row)),
        }
    }
}

/// Multiplies on all threads of the pool.
pub fn multiply(isa: Isa, mut out: MatMut, start: Start, terms: &[Term]) {
    let (shape, threads) = ([out.rows(), out.cols()], rayon::current_num_threads());
    let panels = shape[1].div_ceil(TILE_COLS);
    // Each band of rows packs `right` again, so rows are split only when the columns run out.
    let bands = threads.div_ceil(panels.max(1));
    let groups = panels.div_ceil(MAX_PANELS).next_multiple_of(threads);
    let mut tasks = Vec::new();
    for rows in even_parts(shape[0], TILE_ROWS, bands) {
        let mut band = out.take_rows(rows.len());
        for cols in even_parts(shape[1], TILE_COLS, groups) {
            tasks.push(Block { out: band.take_cols(cols.len()), rows: rows.clone(), cols, shape });
        }
    }
    share(tasks.into_iter(), |block| block.compute(isa, start, terms));
}

/// Multiplies on this thread, for callers that are parallel themselves.
pub fn multiply_here(isa: Isa, mut out: MatMut, start: Start, terms: &[Term]) {
    let shape = [out.rows(), out.cols()];
    for cols in even_parts(shape[1], TILE_COLS, shape[1].div_ceil(TILE_COLS * MAX_PANELS)) {
        Block { out: out.take_cols(cols.len()), rows: 0..shape[0], cols, shape }.compute(isa, start, terms);
    }
}

/// Cuts `0..len` at multiples of `unit` into at most `parts` ranges of about equal length.
fn even_parts(len: usize, unit: usize, parts: usize) -> impl Iterator<Item = Range<usize>> {
    let units = len.div_ceil(unit);
    let parts = parts.min(units);
    let edge = move |part: usize| (units * part / parts * unit).min(len);
    (0..parts).map(move |part| edge(part)..edge(part + 1))
}

/// The stretches of the depth that are summed at a time. They start on whole 4-bit blocks.
fn stretches(depth: usize) -> impl Iterator<Item = Range<usize>> {
    even_parts(depth, 64, depth.div_ceil(MAX_DEPTH))
}
