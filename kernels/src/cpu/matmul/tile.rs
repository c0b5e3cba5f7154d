//! The inner kernel of all matmuls: the sums of a few rows with a few panels, held in registers.

use super::TILE_ROWS;
use crate::cpu::cache::prefetch_line;
use crate::cpu::lanes::LANES;
use crate::cpu::simd::Pair;
use crate::cpu::{Mat, Simd};

pub type Tile<V, const PANELS: usize> = [[V; PANELS]; TILE_ROWS];

/// What a matmul's factors consist of.
pub trait Factor<S: Simd>: Copy {
    type Vector: Copy;
    const ZERO: Self;

    fn repeat(self, simd: S) -> Self::Vector;
    fn load(simd: S, line: [Self; LANES]) -> Self::Vector;
    fn add_product(simd: S, sums: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
}

impl<S: Simd> Factor<S> for f32 {
    type Vector = S::Floats;
    const ZERO: Self = 0.0;

    #[inline(always)]
    fn repeat(self, simd: S) -> S::Floats {
        simd.floats([self; LANES])
    }

    #[inline(always)]
    fn load(simd: S, line: [Self; LANES]) -> S::Floats {
        simd.floats(line)
    }

    #[inline(always)]
    fn add_product(simd: S, sums: S::Floats, a: S::Floats, b: S::Floats) -> S::Floats {
        simd.add_scaled(sums, a, b)
    }
}

impl<S: Simd> Factor<S> for Pair {
    type Vector = S::Words;
    const ZERO: Self = [0; 2];

    #[inline(always)]
    fn repeat(self, simd: S) -> S::Words {
        simd.repeat_pair(self)
    }

    #[inline(always)]
    fn load(simd: S, line: [Self; LANES]) -> S::Words {
        simd.pairs(line)
    }

    #[inline(always)]
    fn add_product(simd: S, sums: S::Words, a: S::Words, b: S::Words) -> S::Words {
        simd.add_dots(sums, a, b)
    }
}

/// The right factor of a tile: `PANELS` lines for each step of the depth.
#[derive(Clone, Copy)]
pub struct Columns<'a, T, const PANELS: usize> {
    /// Holds a line at `step × pitches[0] + panel × pitches[1]`, for all steps within `depth`.
    values: &'a [T],
    depth: usize,
    pitches: [usize; 2],
}

impl<'a, T: Copy, const PANELS: usize> Columns<'a, T, PANELS> {
    #[inline(always)]
    pub fn new(values: &'a [T], depth: usize, pitches: [usize; 2]) -> Self {
        assert!(depth > 0 && (depth - 1) * pitches[0] + (PANELS - 1) * pitches[1] + LANES <= values.len());
        Self { values, depth, pitches }
    }

    /// Of a matrix as it lies, from the panel `first` on.
    #[inline(always)]
    pub fn of(matrix: Mat<'a, T>, first: usize) -> Self {
        let (values, pitch) =
            matrix.slice(0..matrix.rows(), first * LANES..(first + PANELS) * LANES).strided();
        Self::new(values, matrix.rows(), [pitch, LANES])
    }

    #[inline(always)]
    pub fn lines(&self, step: usize) -> [[T; LANES]; PANELS] {
        assert!(step < self.depth);
        let mut lines = [[self.values[0]; LANES]; PANELS];
        for (panel, line) in lines.iter_mut().enumerate() {
            let start = step * self.pitches[0] + panel * self.pitches[1];
            // SAFETY: `new` checked that the last line of the last step lies within `values`.
            *line = unsafe { *self.values.as_ptr().add(start).cast() };
        }
        lines
    }
}

/// `left · right`. A short tile repeats its last row, so that one loop serves all heights.
/// Meanwhile it fetches `upcoming`, the next strip of `left`.
#[inline(always)]
pub fn tile<S: Simd, T: Factor<S>, const PANELS: usize>(
    simd: S,
    left: Mat<T>,
    right: Columns<T, PANELS>,
    upcoming: Option<&[T]>,
) -> Tile<T::Vector, PANELS> {
    assert!(left.cols() == right.depth);
    let ((first, step), zero) = (left.row_start(0), T::ZERO.repeat(simd));
    let mut starts = [first; TILE_ROWS];
    for (row, start) in starts.iter_mut().enumerate() {
        *start = left.row_start(row.min(left.rows() - 1)).0;
    }
    let (mut sums, mut lines) = ([[zero; PANELS]; TILE_ROWS], [zero; PANELS]);
    for k in 0..right.depth {
        if let Some(upcoming) = upcoming {
            prefetch_line(upcoming.as_ptr().wrapping_add(k * TILE_ROWS));
        }
        for (line, values) in lines.iter_mut().zip(&right.lines(k)) {
            *line = T::load(simd, *values);
        }
        for row in 0..TILE_ROWS {
            // SAFETY: each row of a `Mat` has `cols()` elements, `step` apart.
            let factor = unsafe { *starts[row].add(k * step) }.repeat(simd);
            for panel in 0..PANELS {
                sums[row][panel] = T::add_product(simd, sums[row][panel], factor, lines[panel]);
            }
        }
    }
    sums
}
