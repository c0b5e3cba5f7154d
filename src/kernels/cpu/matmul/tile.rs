//! The inner kernel of all products: the sums of a few rows with a few panels, held in registers.

use super::TILE_ROWS;
use crate::kernels::cpu::lanes::LANES;
use crate::kernels::cpu::simd::Pair;
use crate::kernels::cpu::{Mat, Simd};

pub type Tile<V, const PANELS: usize> = [[V; PANELS]; TILE_ROWS];

/// What a product's factors consist of.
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

/// `left · right`. A short tile repeats its last row, so that one loop serves all heights.
#[inline(always)]
pub fn tile<S: Simd, T: Factor<S>, const PANELS: usize>(
    simd: S,
    left: Mat<T>,
    right: [Mat<T>; PANELS],
) -> Tile<T::Vector, PANELS> {
    let (depth, (first, step), zero) = (left.cols(), left.row_start(0), T::ZERO.repeat(simd));
    let (mut tops, pitch) = ([first; PANELS], right[0].pitch());
    for (top, panel) in tops.iter_mut().zip(right) {
        assert!((panel.rows(), panel.row(0).len(), panel.pitch()) == (depth, LANES, pitch));
        *top = panel.row_start(0).0;
    }
    let mut starts = [first; TILE_ROWS];
    for (row, start) in starts.iter_mut().enumerate() {
        *start = left.row_start(row.min(left.rows() - 1)).0;
    }
    let (mut sums, mut lines) = ([[zero; PANELS]; TILE_ROWS], [zero; PANELS]);
    for k in 0..depth {
        for panel in 0..PANELS {
            // SAFETY: the panel has `depth` rows of `LANES` neighbours, `pitch` apart, as was just asserted.
            lines[panel] = T::load(simd, unsafe { *tops[panel].add(k * pitch).cast() });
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

/// Asks for the first `LINES` cache lines of `row`, without waiting for them.
#[inline(always)]
pub fn prefetch<const LINES: usize>(row: &[f32]) {
    for _address in (0..LINES).map(|line| row.as_ptr().wrapping_add(line * LANES)) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has SSE, and a prefetch of any address is harmless.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
        }
    }
}
