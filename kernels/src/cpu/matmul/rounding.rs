//! The scale by which a vector becomes 16-bit integers.
//!
//! Along each stretch of the depth, every vector of both factors is scaled to a norm of at most
//! `MAX_NORM`. By Cauchy–Schwarz no dot product, nor any part of one, can then overflow an i32.

use std::ops::RangeInclusive;

use super::MAX_DEPTH;
use super::winograd::MAX_LEVEL;
use crate::cpu::Simd;
use crate::cpu::lanes::{LANES, ROUNDER, abs_max, sum_by, sum_lanes};

pub const MAX_NORM: f32 = 46_200.0;
// Rounding adds at most half the root of the depth to a norm.
const _: () = assert!((MAX_NORM as usize + MAX_DEPTH.isqrt() / 2 + 2).pow(2) < i32::MAX as usize);

/// With a peak in this range, the squares that matter neither vanish nor overflow.
const SQUARABLE: RangeInclusive<f32> = 1e-14..=1e17;

/// How large a vector is.
#[derive(Clone, Copy)]
pub struct Spread {
    /// The largest magnitude.
    pub peak: f32,
    /// The sum of the squares of the values, each divided by the peak.
    pub energy: f32,
}

/// What brings the largest magnitude to 1. A vector too small for its factor to be finite counts as zero.
#[inline(always)]
pub fn shrink(peak: f32) -> f32 {
    if peak < 1e-32 { 0.0 } else { 1.0 / peak }
}

/// Each lane's largest magnitude, and its sum of squares after multiplying by `factors`.
#[inline(always)]
fn measure_lanes<S: Simd>(
    simd: S,
    lines: &[[f32; LANES]],
    factors: Option<[f32; LANES]>,
) -> [[f32; LANES]; 2] {
    let zero = simd.floats([0.0; LANES]);
    let absorb = |[peaks, squares]: &mut [S::Floats; 2], line: &[f32; LANES]| {
        let mut values = simd.floats(*line);
        *peaks = simd.raise_peaks(*peaks, values);
        if let Some(factors) = factors {
            values = simd.add_scaled(zero, simd.floats(factors), values);
        }
        *squares = simd.add_scaled(*squares, values, values);
    };
    // There are three sums, so that one addition need not wait for the last.
    let mut parts = [[zero; 2]; 3];
    let (triples, rest) = lines.as_chunks::<3>();
    for triple in triples {
        for (part, line) in parts.iter_mut().zip(triple) {
            absorb(part, line);
        }
    }
    for line in rest {
        absorb(&mut parts[0], line);
    }
    let [[mut peaks, mut squares], others @ ..] = parts;
    for [more_peaks, more_squares] in others {
        peaks = simd.raise_peaks(peaks, more_peaks);
        squares = simd.add_scaled(squares, simd.floats([1.0; LANES]), more_squares);
    }
    [simd.to_array(peaks), simd.to_array(squares)]
}

impl Spread {
    #[inline(always)]
    pub fn of(simd: impl Simd, values: &[f32]) -> Self {
        let (lines, rest) = values.as_chunks();
        if rest.is_empty() {
            let [peaks, squares] = measure_lanes(simd, lines, None);
            let peak = abs_max(&peaks);
            if SQUARABLE.contains(&peak) {
                return Self { peak, energy: sum_lanes(squares) / (peak * peak) };
            }
        }
        let peak = abs_max(values);
        let shrink = shrink(peak);
        Self { peak, energy: sum_by(values, |value| (value * shrink).powi(2)) }
    }

    #[inline(always)]
    pub fn of_columns(simd: impl Simd, lines: &[[f32; LANES]]) -> [Self; LANES] {
        let [peaks, mut energies] = measure_lanes(simd, lines, None);
        let shrinks = peaks.map(shrink);
        for (energy, shrink) in energies.iter_mut().zip(shrinks) {
            *energy *= shrink * shrink;
        }
        if !peaks.iter().all(|peak| SQUARABLE.contains(peak)) {
            // A column's result must not depend on its neighbours, which may be stale.
            let [_, shrunk] = measure_lanes(simd, lines, Some(shrinks));
            for lane in (0..LANES).filter(|lane| !SQUARABLE.contains(&peaks[*lane])) {
                energies[lane] = shrunk[lane];
            }
        }
        std::array::from_fn(|lane| Self { peak: peaks[lane], energy: energies[lane] })
    }
}

/// How one vector becomes integers.
#[derive(Clone, Copy)]
pub struct Rounding {
    pub factor: f32,
    /// What an integer's 1 is worth. It is NaN if the vector is not finite, and so spoils the product.
    pub unit: f32,
}

impl Rounding {
    #[inline(always)]
    pub fn new(Spread { peak, energy }: Spread) -> Self {
        let levels = (MAX_NORM / energy.sqrt()).clamp(0.0, f32::from(MAX_LEVEL));
        Self { factor: shrink(peak) * levels, unit: peak / levels }
    }

    #[inline(always)]
    pub fn apply(self, values: &[f32], out: &mut [i16]) {
        for (out, value) in out.iter_mut().zip(values) {
            *out = (value * self.factor + ROUNDER).to_bits() as i16;
        }
    }
}
