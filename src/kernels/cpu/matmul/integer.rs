//! Products of 16-bit integers: faster than f32, and ten times as exact as bf16.
//!
//! Along each stretch of the depth, every vector of both factors is scaled to a norm of at most
//! `MAX_NORM`. By Cauchy–Schwarz no dot product, nor any part of one, can then overflow an i32.

use std::ops::Range;

use rayon::prelude::*;

use super::panels::Panels;
use super::tile::{Tile, tile};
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
#[derive(Default)]
struct Remainder {
    unit: f32,
    /// Values that would leave the others too few levels, by their place in the stretch. They stay f32.
    outliers: Vec<(usize, f32)>,
}

/// The left factor of a product, rounded once for all the products that it enters.
pub struct IntegerRows {
    shape: [usize; 2],
    pairs: Vec<Pair>,
    /// [rows, stretches]
    remainders: Vec<Remainder>,
    /// For each stretch, the places where any row has an outlier.
    outlier_channels: Vec<Vec<usize>>,
}

impl IntegerRows {
    pub fn new(isa: Isa, source: Mat) -> Self {
        let (rows, depth) = (source.rows(), source.cols());
        let count = stretches(depth).count();
        let mut pairs = vec![Pair::default(); rows * depth.div_ceil(2)];
        let mut remainders: Vec<Remainder> = (0..rows * count).map(|_| Remainder::default()).collect();
        let work =
            pairs.par_chunks_mut(depth.div_ceil(2).max(1)).zip(remainders.par_chunks_mut(count.max(1)));
        work.enumerate().with_min_len(16).for_each(|(row, (pairs, remainders))| {
            for (range, remainder) in stretches(depth).zip(remainders) {
                let (values, out) = (&source.row(row)[range.clone()], &mut pairs.as_flattened_mut()[range]);
                *remainder = isa.vectorize(
                    #[inline(always)]
                    || round(values, out),
                );
            }
        });
        let channels = |stretch: usize| {
            let outliers = remainders.iter().skip(stretch).step_by(count).flat_map(|one| &one.outliers);
            let mut is_outlier = [false; MAX_DEPTH];
            outliers.for_each(|(k, _)| is_outlier[*k] = true);
            (0..MAX_DEPTH).filter(|k| is_outlier[*k]).collect()
        };
        Self { shape: [rows, depth], pairs, outlier_channels: (0..count).map(channels).collect(), remainders }
    }

    pub(super) fn outlier_channels(&self, stretch: usize) -> &[usize] {
        &self.outlier_channels[stretch]
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The product of some rows, along one stretch, with the panels from `first` on.
    #[inline(always)]
    pub(super) fn tile<S: Simd, const PANELS: usize>(
        &self,
        simd: S,
        rows: Range<usize>,
        (stretch, depth): (usize, Range<usize>),
        panels: &Panels,
        first: usize,
    ) -> Tile<S::Floats, PANELS> {
        let left = Mat::new(&self.pairs, self.shape[0], self.shape[1].div_ceil(2));
        let sums = tile::<S, Pair, PANELS>(
            simd,
            left.slice(rows.clone(), depth.start / 2..depth.end.div_ceil(2)),
            panels.integers(first),
        );
        let zero = simd.floats([0.0; LANES]);
        let mut scaled = [[zero; PANELS]; TILE_ROWS];
        for ((lines, sums), row) in scaled.iter_mut().zip(&sums).zip(rows) {
            let remainder = &self.remainders[row * self.outlier_channels.len() + stretch];
            for (panel, line) in lines.iter_mut().enumerate() {
                // One unit at a time: the product of the two could vanish.
                *line = simd.add_scaled(
                    zero,
                    simd.floats(panels.units[first + panel]),
                    simd.to_floats(sums[panel]),
                );
                *line = simd.add_scaled(zero, simd.floats([remainder.unit; LANES]), *line);
            }
            for &(k, outlier) in &remainder.outliers {
                for (line, exact) in lines.iter_mut().zip(panels.floats::<PANELS>(first)) {
                    *line = simd.add_scaled(
                        *line,
                        simd.floats([outlier; LANES]),
                        simd.floats(exact.row(k).as_chunks().0[0]),
                    );
                }
            }
        }
        scaled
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
