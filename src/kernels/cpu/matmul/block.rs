//! One task's part of a product: it packs the right factor, and sweeps tiles over the result.

use std::cell::RefCell;
use std::ops::Range;

use super::panels::Panels;
use super::tile::{prefetch, tile};
use super::{LANES, Left, MAX_PANELS, Right, Start, TILE_COLS, TILE_ROWS, Term, stretches};
use crate::kernels::cpu::{Isa, Mat, MatMut, Simd, with_simd};

const MAX_UNPACKED_ROWS: usize = 8 * TILE_ROWS;

/// One task: `out` is the part `rows` × `cols` of a result of `shape`.
pub struct Block<'a> {
    pub out: MatMut<'a>,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    pub shape: [usize; 2],
}

impl Block<'_> {
    pub fn compute(mut self, isa: Isa, start: Start, terms: &[Term]) {
        thread_local!(static PANELS: RefCell<Panels> = RefCell::default());
        let mut start = start.slice(self.rows.clone(), self.cols.clone());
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
                    let sweep = Sweep { term, stretch: (index, depth), panels, unpacked };
                    with_simd!(isa, |simd| self.sweep(simd, start, &sweep));
                    start = Start::Kept;
                }
            }
        });
        // Products of no depth have not written the start.
        if !matches!(start, Start::Kept) {
            (0..self.rows.len()).for_each(|row| start.write(row, 0, self.out.row(row)));
        }
    }

    /// The right factor, where the tiles can read it as it lies, and do so too seldom for packing to pay.
    fn unpacked<'t>(&self, term: &Term<'t>) -> Option<Mat<'t>> {
        let (Left::Float(_), Right::Straight(right)) = (term.left, term.right) else { return None };
        let is_short = self.rows.len() <= MAX_UNPACKED_ROWS || self.shape[1] <= MAX_PANELS * TILE_COLS;
        right.as_mat().filter(|_| is_short && self.cols.len().is_multiple_of(TILE_COLS))
    }

    #[inline(always)]
    fn sweep<S: Simd>(&mut self, simd: S, start: Start, sweep: &Sweep) {
        let (height, width) = (self.rows.len(), self.cols.len());
        let count = width.div_ceil(TILE_COLS);
        for top in (0..height).step_by(TILE_ROWS) {
            for first in (0..count).step_by(S::TILE_PANELS) {
                let strip = top..height.min(top + TILE_ROWS);
                let cols = first * TILE_COLS..width.min((first + S::TILE_PANELS) * TILE_COLS);
                let target = Target {
                    start: start.slice(strip.clone(), cols.clone()),
                    out: self.out.slice(strip, cols),
                };
                let corner = [self.rows.start + top, first];
                match S::TILE_PANELS.min(count - first) {
                    1 => sweep.add_tile::<S, 1>(simd, target, corner),
                    2 => sweep.add_tile::<S, 2>(simd, target, corner),
                    _ => sweep.add_tile::<S, 3>(simd, target, corner),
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
    /// `target` starts at a row of `left` and at a panel.
    #[inline(always)]
    fn add_tile<S: Simd, const PANELS: usize>(
        &self,
        simd: S,
        mut target: Target,
        [first_row, first]: [usize; 2],
    ) {
        let (height, scale) = (target.out.rows(), simd.floats([self.term.scale; LANES]));
        target.prefetch::<PANELS>();
        match self.term.left {
            Left::Float(left) => {
                let mut right = self.panels.floats::<PANELS>(first);
                if let Some(all) = self.unpacked {
                    for (panel, index) in right.iter_mut().zip(first..) {
                        *panel = all.slice(0..all.rows(), index * TILE_COLS..(index + 1) * TILE_COLS);
                    }
                }
                let sums =
                    tile(simd, left.slice(first_row..first_row + height, self.stretch.1.clone()), right);
                for (row, sums) in sums[..height].iter().enumerate() {
                    target.add(simd, row, scale, sums);
                }
            }
            Left::Integer(left) => {
                let (strip, (stretch, depth)) = (left.strip(first_row), &self.stretch);
                let sums = tile(simd, strip.integers(depth), self.panels.integers::<PANELS>(first));
                for (row, sums) in sums[..height].iter().enumerate() {
                    let sums = strip.remainder(*stretch, row).restore(simd, sums, self.panels, first);
                    target.add(simd, row, scale, &sums);
                }
            }
        }
    }
}

/// A tile of the result, and what its sums are added to.
struct Target<'a> {
    out: MatMut<'a>,
    start: Start<'a>,
}

impl Target<'_> {
    /// Its rows are too short for the processor to foresee. They arrive while the sums are made.
    #[inline(always)]
    fn prefetch<const PANELS: usize>(&mut self) {
        for row in 0..self.out.rows() {
            prefetch::<PANELS>(self.out.row(row));
            if let Start::Copy(source) = self.start {
                prefetch::<PANELS>(source.row(row));
            }
        }
    }

    #[inline(always)]
    fn add<S: Simd, const PANELS: usize>(
        &mut self,
        simd: S,
        row: usize,
        scale: S::Floats,
        sums: &[S::Floats; PANELS],
    ) {
        let (whole, edge) = self.out.row(row).as_chunks_mut::<TILE_COLS>();
        for (panel, sums) in sums.iter().enumerate() {
            if let Some(line) = whole.get_mut(panel) {
                let before = match self.start {
                    Start::Zero => [0.0; TILE_COLS],
                    Start::Kept => *line,
                    Start::Copy(source) => source.row(row).as_chunks().0[panel],
                };
                *line = simd.to_array(simd.add_scaled(simd.floats(before), scale, *sums));
            } else {
                let mut line = [0.0; TILE_COLS];
                self.start.write(row, panel * TILE_COLS, edge);
                line[..edge.len()].copy_from_slice(edge);
                line = simd.to_array(simd.add_scaled(simd.floats(line), scale, *sums));
                edge.copy_from_slice(&line[..edge.len()]);
            }
        }
    }
}
