//! The one blocked matrix product: `out = start + Σ scale × left · right`.
//!
//! A task owns some columns of `out`. It expands its part of `right` into panels that stay in the L2
//! cache, and sweeps strips of `left` over them. Sums run along the depth in an order that the shapes
//! alone fix, so threads change nothing.

mod integer;
mod panels;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::ops::Range;

use rayon::prelude::*;

pub use self::integer::IntegerRows;
use self::panels::Panels;
use super::{Isa, Mat, MatMut};

/// The largest tile whose sums fit AVX2's registers beside its operands.
pub const TILE_ROWS: usize = 6;
pub const TILE_COLS: usize = 16;
/// With these two, a task's f32 panels take 288 KiB of L2, and a strip of `left` 18 KiB of L1.
const MAX_DEPTH: usize = 768;
const MAX_PANELS: usize = 6;

/// With fewer rows than this, rounding the weights costs more than integers save.
pub const MIN_INTEGER_ROWS: usize = 2 * TILE_ROWS;

pub type Tile<T> = [[T; TILE_COLS]; TILE_ROWS];
/// Two neighbours along the depth, as `vpmaddwd` takes them.
pub type Pair = [i16; 2];

/// One step of a panel along the depth: a cache line.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Line<T>(pub [T; TILE_COLS]);

/// A matrix in any storage that can give parts of its rows as f32.
pub trait Rows: Sync {
    fn shape(&self) -> [usize; 2];
    /// Fills `out` with a row's values from `first_col` on.
    fn read(&self, isa: Isa, row: usize, first_col: usize, out: &mut [f32]);
}

impl Rows for Mat<'_> {
    fn shape(&self) -> [usize; 2] {
        [self.rows(), self.cols()]
    }

    fn read(&self, _: Isa, row: usize, first_col: usize, out: &mut [f32]) {
        out.copy_from_slice(&self.row(row)[first_col..][..out.len()]);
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
                    panels.pack(isa, term.right, depth.clone(), self.cols.clone());
                    if let Left::Integer(_) = term.left {
                        panels.round_to_integers(isa);
                    }
                    let start = std::mem::replace(&mut start, Start::Kept);
                    isa.vectorize(
                        #[inline(always)]
                        || self.sweep(isa, start, term, (index, depth), panels),
                    );
                }
            }
        });
        // Products of no depth have not written the start.
        self.begin(start, 0..self.rows.len());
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
    fn sweep(
        &mut self,
        isa: Isa,
        start: Start,
        term: &Term,
        stretch: (usize, Range<usize>),
        panels: &Panels,
    ) {
        let (height, width) = (self.rows.len(), self.cols.len());
        for top in (0..height).step_by(TILE_ROWS) {
            let strip = top..height.min(top + TILE_ROWS);
            let rows = self.rows.start + strip.start..self.rows.start + strip.end;
            self.begin(start, strip.clone());
            for (index, first) in (0..width).step_by(TILE_COLS).enumerate() {
                let tile = match term.left {
                    Left::Float(left) => {
                        float_tile(isa, left.slice(rows.clone(), stretch.1.clone()), panels.floats(index))
                    }
                    Left::Integer(left) => left.tile(isa, rows.clone(), stretch.clone(), panels, index),
                };
                add_tile(
                    self.out.slice(strip.clone(), first..width.min(first + TILE_COLS)),
                    &tile,
                    term.scale,
                );
            }
        }
    }
}

#[inline(always)]
fn float_tile(isa: Isa, left: Mat, right: &[Line<f32>]) -> Tile<f32> {
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(proof) => proof.float_tile(left, right),
        Isa::Baseline => {
            let mut tile = Tile::default();
            for (row, out) in tile.iter_mut().enumerate().take(left.rows()) {
                let mut sums = [0.0; TILE_COLS];
                for (k, line) in right.iter().enumerate() {
                    add_scaled(&mut sums, &line.0, left.at(row, k));
                }
                *out = sums;
            }
            tile
        }
    }
}

#[inline(always)]
fn add_tile(mut out: MatMut, tile: &Tile<f32>, scale: f32) {
    for (row, sums) in tile.iter().enumerate().take(out.rows()) {
        match out.row(row).as_chunks_mut::<TILE_COLS>() {
            ([whole], _) => {
                // Through a copy, the compiler need not fear that `out` overlaps the tile.
                let mut line = *whole;
                add_scaled(&mut line, sums, scale);
                *whole = line;
            }
            (_, edge) => add_scaled(edge, sums, scale),
        }
    }
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], values: &[f32; TILE_COLS], scale: f32) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += value * scale;
    }
}
