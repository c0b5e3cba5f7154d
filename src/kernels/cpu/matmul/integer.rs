//! Products of 16-bit integers: faster than f32, and ten times as exact as bf16.
//!
//! Along each stretch of the depth, every vector of both factors is scaled to a norm of at most
//! `MAX_NORM`. By Cauchy–Schwarz no dot product, nor any part of one, can then overflow an i32.

use std::ops::Range;

use rayon::prelude::*;

use super::panels::Panels;
use super::{MAX_DEPTH, TILE_ROWS, stretches};
use crate::kernels::cpu::lanes::{LANES, ROUNDER, abs_max, sum_by};
use crate::kernels::cpu::simd::Pair;
use crate::kernels::cpu::{Isa, Mat, Simd};

const MAX_NORM: f32 = 46_200.0;
// Rounding adds at most half the root of the depth to a norm.
const _: () = assert!((MAX_NORM as usize + MAX_DEPTH.isqrt() / 2 + 2).pow(2) < i32::MAX as usize);

/// A value with more than this share of a vector's energy may be an outlier.
const OUTLIER_SHARE: f32 = 1.0 / 64.0;
/// Outliers are set apart when the rest has less than this share, and so gains two bits or more.
const REST_SHARE: f32 = 1.0 / 16.0;

/// How one vector becomes integers.
#[derive(Clone, Copy)]
pub struct Rounding {
    pub factor: f32,
    /// What an integer's 1 is worth. It is NaN if the vector is not finite, and so spoils the product.
    pub unit: f32,
}

impl Rounding {
    /// What brings the largest magnitude to 1, so that squares neither vanish nor overflow.
    /// A vector too small for its factor to be finite counts as zero.
    #[inline(always)]
    pub fn shrink(peak: f32) -> f32 {
        if peak < 1e-32 { 0.0 } else { 1.0 / peak }
    }

    /// `energy` is the sum of the squares of the shrunk values.
    #[inline(always)]
    pub fn new(peak: f32, energy: f32) -> Self {
        let levels = (MAX_NORM / energy.sqrt()).clamp(0.0, f32::from(i16::MAX));
        Self { factor: Self::shrink(peak) * levels, unit: peak / levels }
    }

    #[inline(always)]
    pub fn of(values: &[f32]) -> Self {
        let peak = abs_max(values);
        let shrink = Self::shrink(peak);
        Self::new(peak, sum_by(values, |value| (value * shrink).powi(2)))
    }

    #[inline(always)]
    pub fn apply(self, values: &[f32], out: &mut [i16]) {
        for (out, value) in out.iter_mut().zip(values) {
            *out = (value * self.factor + ROUNDER).to_bits() as i16;
        }
    }
}

/// What a row's stretch needs besides its integers.
pub struct Remainder {
    unit: f32,
    /// Values that would leave the others too few levels, by their place in the stretch. They stay f32.
    outliers: Vec<(usize, f32)>,
}

impl Remainder {
    /// What a row's integer `sums` with the panels from `first` on are worth.
    #[inline(always)]
    pub fn restore<S: Simd, const PANELS: usize>(
        &self,
        simd: S,
        sums: &[S::Words; PANELS],
        panels: &Panels,
        first: usize,
    ) -> [S::Floats; PANELS] {
        let zero = simd.floats([0.0; LANES]);
        let mut lines = [zero; PANELS];
        for (panel, line) in lines.iter_mut().enumerate() {
            // One unit at a time: the product of the two could vanish.
            *line =
                simd.add_scaled(zero, simd.floats(panels.units[first + panel]), simd.to_floats(sums[panel]));
            *line = simd.add_scaled(zero, simd.floats([self.unit; LANES]), *line);
        }
        for &(k, outlier) in &self.outliers {
            for (line, exact) in lines.iter_mut().zip(panels.floats::<PANELS>(first)) {
                *line = simd.add_scaled(
                    *line,
                    simd.floats([outlier; LANES]),
                    simd.floats(exact.row(k).as_chunks().0[0]),
                );
            }
        }
        lines
    }
}

/// The rows of one tile. Each strip has memory of its own, which the thread that fills it also clears.
pub struct Strip {
    rows: usize,
    width: usize,
    pairs: Vec<Pair>,
    /// [stretches, rows]
    remainders: Vec<Remainder>,
}

impl Strip {
    fn new(isa: Isa, source: Mat) -> Self {
        let (rows, width) = (source.rows(), source.cols().div_ceil(2));
        let (mut pairs, mut remainders) = (vec![Pair::default(); rows * width], Vec::with_capacity(rows));
        for range in stretches(source.cols()) {
            for (row, pairs) in pairs.chunks_mut(width).enumerate() {
                let (values, out) =
                    (&source.row(row)[range.clone()], &mut pairs.as_flattened_mut()[range.clone()]);
                remainders.push(isa.vectorize(
                    #[inline(always)]
                    || round(values, out),
                ));
            }
        }
        Self { rows, width, pairs, remainders }
    }

    #[inline(always)]
    pub fn integers(&self, depth: &Range<usize>) -> Mat<'_, Pair> {
        Mat::new(&self.pairs, self.rows, self.width)
            .slice(0..self.rows, depth.start / 2..depth.end.div_ceil(2))
    }

    #[inline(always)]
    pub fn remainder(&self, stretch: usize, row: usize) -> &Remainder {
        &self.remainders[stretch * self.rows + row]
    }
}

/// The left factor of a product, rounded once for all the products that it enters.
pub struct IntegerRows {
    shape: [usize; 2],
    strips: Vec<Strip>,
    /// For each stretch, the places where any row has an outlier.
    outlier_channels: Vec<Vec<usize>>,
}

impl IntegerRows {
    pub fn new(isa: Isa, source: Mat) -> Self {
        let (rows, depth) = (source.rows(), source.cols());
        let tops = (0..rows).into_par_iter().step_by(TILE_ROWS).with_min_len(2);
        let strips: Vec<_> =
            tops.map(|top| Strip::new(isa, source.slice(top..rows.min(top + TILE_ROWS), 0..depth))).collect();
        let channels = |stretch: usize| {
            let remainders =
                strips.iter().flat_map(|strip| &strip.remainders[stretch * strip.rows..][..strip.rows]);
            let mut is_outlier = [false; MAX_DEPTH];
            remainders.flat_map(|one| &one.outliers).for_each(|(k, _)| is_outlier[*k] = true);
            (0..MAX_DEPTH).filter(|k| is_outlier[*k]).collect()
        };
        let outlier_channels = (0..stretches(depth).count()).map(channels).collect();
        Self { shape: [rows, depth], strips, outlier_channels }
    }

    pub(super) fn outlier_channels(&self, stretch: usize) -> &[usize] {
        &self.outlier_channels[stretch]
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// `top` is a multiple of [`TILE_ROWS`].
    #[inline(always)]
    pub(super) fn strip(&self, top: usize) -> &Strip {
        &self.strips[top / TILE_ROWS]
    }
}

#[inline(always)]
fn round(source: &[f32], out: &mut [i16]) -> Remainder {
    let mut outliers = Vec::new();
    let mut rest = Vec::new();
    loop {
        let values = if rest.is_empty() { source } else { &rest };
        let peak = abs_max(values);
        let shrink = Rounding::shrink(peak);
        let square = |value: f32| (value * shrink).powi(2);
        let energy = sum_by(values, square);
        let limit = energy * OUTLIER_SHARE;
        let small = |value: f32| if square(value) > limit { 0.0 } else { square(value) };
        if limit < 1.0 && outliers.len() < 64 && sum_by(values, small) < energy * REST_SHARE {
            if rest.is_empty() {
                rest = source.to_vec();
            }
            for (k, value) in rest.iter_mut().enumerate().filter(|(_, value)| square(**value) > limit) {
                outliers.push((k, std::mem::take(value)));
            }
            continue;
        }
        let rounding = Rounding::new(peak, energy);
        rounding.apply(values, out);
        return Remainder { unit: rounding.unit, outliers };
    }
}
