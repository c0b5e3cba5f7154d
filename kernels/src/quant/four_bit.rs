//! NF4 and FP4: blocks of 64 values that run across rows, two codes a byte, the first in the high nibble.

use std::ops::Range;

use rayon::prelude::*;

use super::{MAX_INTEGER, dynamic, midpoints};
use crate::cpu::matmul::MAX_DEPTH;
use crate::cpu::{Isa, LANES, ROUNDER, Simd, abs_max, prefetch};

pub const BLOCK: usize = 64;

/// What each of the 16 codes stands for, as a share of its block's largest magnitude.
pub type Levels = [f32; 16];

#[rustfmt::skip]
pub const NF4: Levels = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

#[rustfmt::skip]
pub const FP4: Levels = [
    0.0, 0.0625 / 12.0, 8.0 / 12.0, 1.0, 4.0 / 12.0, 0.5, 2.0 / 12.0, 0.25,
    0.0, -0.0625 / 12.0, -8.0 / 12.0, -1.0, -4.0 / 12.0, -0.5, -2.0 / 12.0, -0.25,
];

/// The codes in the order of their levels, and the bounds between those levels.
pub fn ranking(levels: &Levels) -> ([u8; 16], Vec<f32>) {
    let mut by_level: [u8; 16] = std::array::from_fn(|code| code as u8);
    by_level.sort_by(|a, b| levels[usize::from(*a)].total_cmp(&levels[usize::from(*b)]));
    (by_level, midpoints(&by_level.map(|code| levels[usize::from(code)])).collect())
}

/// Returns the packed codes, and each block's largest magnitude.
pub fn quantize(isa: Isa, levels: &Levels, values: &[f32]) -> (Vec<u8>, Vec<f32>) {
    let (by_level, bounds) = ranking(levels);
    let mut codes = vec![0; values.len().div_ceil(2)];
    let blocks = values.par_chunks(BLOCK).zip(codes.par_chunks_mut(BLOCK / 2)).with_min_len(256);
    let peaks = blocks.map(|(values, codes)| {
        isa.vectorize(
            #[inline(always)]
            || {
                let peak = abs_max(values);
                let shrink = 1.0 / peak.max(1e-38);
                let mut scaled = [0.0; BLOCK];
                scaled.iter_mut().zip(values).for_each(|(scaled, value)| *scaled = value * shrink);
                // Counting the bounds below a value finds its level without a branch. Ties go down.
                let mut ranks = [0u32; BLOCK];
                for bound in &bounds {
                    ranks.iter_mut().zip(&scaled).for_each(|(rank, value)| *rank += u32::from(value > bound));
                }
                for (byte, [high, low]) in codes.iter_mut().zip(ranks.as_chunks().0) {
                    *byte = by_level[*high as usize % 16] << 4 | by_level[*low as usize % 16];
                }
                peak
            },
        )
    });
    let peaks = peaks.collect();
    (codes, peaks)
}

/// Double quantization: the blocks' magnitudes, less their mean, in 8 bits.
#[derive(Clone, Copy)]
pub struct Nested<Codes, Peaks> {
    pub codes: Codes,
    pub peaks: Peaks,
    pub offset: f32,
}

pub fn nest(block_peaks: &[f32]) -> Nested<Vec<u8>, Vec<f32>> {
    let offset = (block_peaks.iter().copied().map(f64::from).sum::<f64>() / block_peaks.len() as f64) as f32;
    let centred: Vec<f32> = block_peaks.iter().map(|peak| peak - offset).collect();
    let mut codes = vec![0; centred.len()];
    let groups = centred.chunks(dynamic::BLOCK).zip(codes.chunks_mut(dynamic::BLOCK));
    let peaks = groups.map(|(values, codes)| dynamic::SIGNED.encode(values, codes)).collect();
    Nested { codes, peaks, offset }
}

#[derive(Clone, Copy)]
pub enum Scales<'a> {
    Plain(&'a [f32]),
    Nested(Nested<&'a [u8], &'a [f32]>),
}

impl Scales<'_> {
    #[inline(always)]
    fn of_block(&self, block: usize, nested_levels: &[f32; 256]) -> f32 {
        match self {
            Self::Plain(peaks) => peaks[block],
            Self::Nested(Nested { codes, peaks, offset }) => {
                nested_levels[usize::from(codes[block])] * peaks[block / dynamic::BLOCK] + offset
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub levels: &'a Levels,
    pub codes: &'a [u8],
    pub scales: Scales<'a>,
}

impl View<'_> {
    #[inline(always)]
    pub(super) fn prefetch(&self, values: Range<usize>) {
        prefetch(&self.codes[values.start / 2..values.end.div_ceil(2)]);
        let blocks = values.start / BLOCK..values.end.div_ceil(BLOCK);
        match self.scales {
            Scales::Plain(peaks) => prefetch(&peaks[blocks]),
            Scales::Nested(nested) => prefetch(&nested.codes[blocks]),
        }
    }

    /// Fills `out` with whole blocks from the value `first` on, as integers, and returns what a 1 is worth.
    #[inline(always)]
    pub(super) fn round(&self, simd: impl Simd, first: usize, out: &mut [i16]) -> f32 {
        const ONE: f32 = i16::MAX as f32;
        let blocks = out.as_chunks_mut::<BLOCK>().0;
        let nested_levels = &dynamic::SIGNED.levels;
        let mut scales = [0.0; MAX_DEPTH / BLOCK];
        for (scale, block) in scales[..blocks.len()].iter_mut().zip(first / BLOCK..) {
            *scale = self.scales.of_block(block, nested_levels);
        }
        let peak = abs_max(&scales);
        let factor = if peak > 1e-30 { MAX_INTEGER / peak } else { 0.0 };
        let rounded = |value: f32| (value + ROUNDER).to_bits() as i16;
        let mut levels = [0; 16];
        for (level, exact) in levels.iter_mut().zip(self.levels) {
            *level = rounded(exact * ONE);
        }
        let codes = self.codes[first / 2..].as_chunks().0;
        for ((out, codes), scale) in blocks.iter_mut().zip(codes).zip(scales) {
            *out = simd.scaled_levels(&levels, rounded(scale * factor), codes);
        }
        peak * ((ONE + 1.0) / ONE / MAX_INTEGER)
    }

    /// Fills `out` with the values from number `first` on.
    #[inline(always)]
    pub(super) fn expand(&self, simd: impl Simd, first: usize, out: &mut [f32]) {
        // Whole lines start at a multiple of their length, and so lie within one block.
        let (before, out) = out.split_at_mut(out.len().min(first.next_multiple_of(LANES) - first));
        let (lines, after) = out.as_chunks_mut::<LANES>();
        let first_line = first.div_ceil(LANES);
        let end_line = first_line + lines.len();
        let codes: &[[u8; LANES / 2]] =
            self.codes.as_chunks().0.get(first_line..end_line).unwrap_or_default();
        let levels = simd.floats(*self.levels);
        // Adding minus zero keeps the sign of every product.
        let zero = simd.floats([-0.0; LANES]);
        let nested_levels = &dynamic::SIGNED.levels;
        let mut line = 0;
        while line < lines.len() {
            let at = (first_line + line) * LANES;
            let scaled = simd.add_scaled(
                zero,
                levels,
                simd.floats([self.scales.of_block(at / BLOCK, nested_levels); LANES]),
            );
            let count = (lines.len() - line).min((BLOCK - at % BLOCK) / LANES);
            let outs = &mut lines[line..line + count];
            let codes = &codes[line..line + count];
            // A loop of fixed length is unrolled.
            for index in 0..BLOCK / LANES {
                if index < count {
                    outs[index] = simd.to_array(simd.look_up_nibbles(scaled, codes[index]));
                }
            }
            line += count;
        }
        let loose = before.iter_mut().zip(first..).chain(after.iter_mut().zip(end_line * LANES..));
        for (out, at) in loose {
            let code = if at % 2 == 0 { self.codes[at / 2] >> 4 } else { self.codes[at / 2] & 15 };
            *out = self.levels[usize::from(code)] * self.scales.of_block(at / BLOCK, nested_levels);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::with_simd;
    use crate::random::Key;

    #[test]
    fn expansion_matches_a_plain_look_up_at_every_offset() {
        let peaks = [0.5, 3.0, 0.25];
        let len = peaks.len() * BLOCK;
        let indices = Vec::from_iter(Key::new(0).permutation(len).iter().map(|index| index % 16));
        let codes = Vec::from_iter(indices.chunks(2).map(|pair| (pair[0] * 16 + pair[1]) as u8));
        let want = Vec::from_iter((0..len).map(|at| NF4[indices[at]] * peaks[at / BLOCK]));
        let view = View { levels: &NF4, codes: &codes, scales: Scales::Plain(&peaks) };
        for isa in Isa::available() {
            for first in 0..=len {
                for count in [0, 1, LANES - 1, LANES, LANES + 1, len].map(|count| count.min(len - first)) {
                    let mut got = vec![f32::NAN; count];
                    with_simd!(isa, |simd| view.expand(simd, first, &mut got));
                    assert_eq!(got, want[first..][..count], "{isa:?} from {first}");
                }
            }
        }
    }
}
