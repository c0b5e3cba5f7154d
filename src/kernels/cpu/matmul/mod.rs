//! The one blocked matrix product: `out = start + Σ scale × left · right`.
//!
//! A task owns some columns of `out`. It expands its part of `right` into panels that stay in the L2
//! cache, and sweeps strips of `left` over them. Sums run along the depth in an order that the shapes
//! alone fix, so threads change nothing.

mod integer;
mod panels;
mod peak;
#[cfg(test)]
mod tests;
#[allow(unsafe_code)]
mod tile;

use std::cell::RefCell;
use std::ops::Range;

use rayon::prelude::*;

pub use self::integer::IntegerRows;
use self::panels::Panels;
pub use self::peak::measure_peak;
use self::tile::{Tile, tile};
use super::lanes::LANES;
use super::matrix::Line;
use super::{Isa, Mat, MatMut, Simd, with_simd};

/// The largest tile whose sums fit AVX2's registers beside its operands.
pub const TILE_ROWS: usize = 6;
/// The width of a panel. A tile has [`Simd::TILE_PANELS`] of them.
const TILE_COLS: usize = LANES;
/// With these two, a task's f32 panels take 288 KiB of L2, and a strip of `left` 18 KiB of L1.
const MAX_DEPTH: usize = 768;
const MAX_PANELS: usize = 6;

const MAX_UNPACKED_ROWS: usize = 8 * TILE_ROWS;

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
    /// Makes the product one of 16-bit integers.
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

/// What the products are added to.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    Zero,
    /// What `out` holds.
    Kept,
    Copy(Mat<'a>),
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
    tasks.into_par_iter().with_max_len(1).for_each(|block| block.compute(isa, start, terms));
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

/// One task: `out` is the part `rows` × `cols` of a result of `shape`.
struct Block<'a> {
    out: MatMut<'a>,
    rows: Range<usize>,
    cols: Range<usize>,
    shape: [usize; 2],
}

impl Block<'_> {
    fn compute(mut self, isa: Isa, mut start: Start, terms: &[Term]) {
        thread_local!(static PANELS: RefCell<Panels> = RefCell::default());
        PANELS.with_borrow_mut(|panels| {
            for term in terms {
                for (index, depth) in stretches(term.depth(self.shape)).enumerate() {
                    let part = [depth.clone(), self.cols.clone()];
                    let unpacked =
                        self.unpacked(term).map(|right| right.slice(depth.clone(), self.cols.clone()));
                    match term.left {
                        _ if unpacked.is_some() => {}
                        Left::Float(_) => panels.pack_floats(isa, term.right, part),
                        Left::Integer(left) => {
                            panels.pack_integers(isa, term.right, part, left.outlier_channels(index))
                        }
                    }
                    let start = std::mem::replace(&mut start, Start::Kept);
                    with_simd!(isa, |simd| self.sweep(
                        simd,
                        start,
                        &Sweep { term, stretch: (index, depth), panels, unpacked }
                    ));
                }
            }
        });
        // Products of no depth have not written the start.
        self.begin(start, 0..self.rows.len());
    }

    /// The right factor, where the tiles can read it as it lies, and do so too seldom for packing to pay.
    fn unpacked<'t>(&self, term: &Term<'t>) -> Option<Mat<'t>> {
        let (Left::Float(_), Right::Straight(right)) = (term.left, term.right) else { return None };
        let is_short = self.rows.len() <= MAX_UNPACKED_ROWS || self.shape[1] <= MAX_PANELS * TILE_COLS;
        right.as_mat().filter(|_| is_short && self.cols.len().is_multiple_of(TILE_COLS))
    }

    #[inline(always)]
    fn begin(&mut self, start: Start, strip: Range<usize>) {
        match start {
            Start::Kept => {}
            Start::Zero => strip.for_each(|row| self.out.row(row).fill(0.0)),
            Start::Copy(source) => strip.for_each(|row| {
                self.out.row(row).copy_from_slice(&source.row(self.rows.start + row)[self.cols.clone()]);
            }),
        }
    }

    #[inline(always)]
    fn sweep<S: Simd>(&mut self, simd: S, start: Start, sweep: &Sweep) {
        let (height, width) = (self.rows.len(), self.cols.len());
        for top in (0..height).step_by(TILE_ROWS) {
            let strip = top..height.min(top + TILE_ROWS);
            self.begin(start, strip.clone());
            let (first_row, count) = (self.rows.start + top, width.div_ceil(TILE_COLS));
            for first in (0..count).step_by(S::TILE_PANELS) {
                let (out, corner) =
                    (self.out.slice(strip.clone(), first * TILE_COLS..width), [first_row, first]);
                match S::TILE_PANELS.min(count - first) {
                    1 => sweep.add_tile::<S, 1>(simd, out, corner),
                    2 => sweep.add_tile::<S, 2>(simd, out, corner),
                    _ => sweep.add_tile::<S, 3>(simd, out, corner),
                }
            }
        }
    }
}

/// One term along one of its stretches, which is given by its number and its range.
struct Sweep<'a> {
    term: &'a Term<'a>,
    stretch: (usize, Range<usize>),
    panels: &'a Panels,
    /// What stands in for `panels`.
    unpacked: Option<Mat<'a>>,
}

impl Sweep<'_> {
    /// Adds to the first columns of `out`, which starts at a row of `left` and at a panel.
    #[inline(always)]
    fn add_tile<S: Simd, const PANELS: usize>(
        &self,
        simd: S,
        mut out: MatMut,
        [first_row, first]: [usize; 2],
    ) {
        let (rows, scale) = (first_row..first_row + out.rows(), simd.floats([self.term.scale; LANES]));
        let sums: Tile<S::Floats, PANELS> = match self.term.left {
            Left::Float(left) => {
                let mut right = self.panels.floats(first);
                if let Some(all) = self.unpacked {
                    for (panel, index) in right.iter_mut().zip(first..) {
                        *panel = all.slice(0..all.rows(), index * TILE_COLS..(index + 1) * TILE_COLS);
                    }
                }
                tile(simd, left.slice(rows, self.stretch.1.clone()), right)
            }
            Left::Integer(left) => left.tile(simd, rows, self.stretch.clone(), self.panels, first),
        };
        for (row, sums) in sums.iter().enumerate().take(out.rows()) {
            let (whole, edge) = out.row(row).as_chunks_mut::<TILE_COLS>();
            for (panel, sums) in sums.iter().enumerate() {
                if let Some(line) = whole.get_mut(panel) {
                    *line = simd.to_array(simd.add_scaled(simd.floats(*line), scale, *sums));
                } else {
                    let mut line = [0.0; TILE_COLS];
                    line[..edge.len()].copy_from_slice(edge);
                    line = simd.to_array(simd.add_scaled(simd.floats(line), scale, *sums));
                    edge.copy_from_slice(&line[..edge.len()]);
                }
            }
        }
    }
}
