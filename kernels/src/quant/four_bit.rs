//! NF4 and FP4: blocks of 64 values that run across rows, two codes a byte, the first in the high nibble.

use std::ops::Range;

use rayon::prelude::*;

use super::{dynamic, midpoints};
use crate::cpu::{Isa, Simd, abs_max, expand, prefetch};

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
    fn of_block(&self, block: usize) -> f32 {
        match self {
            Self::Plain(peaks) => peaks[block],
            Self::Nested(Nested { codes, peaks, offset }) => {
                dynamic::SIGNED.levels[usize::from(codes[block])] * peaks[block / dynamic::BLOCK] + offset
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

    /// Fills `out` with the values from number `first` on.
    #[inline(always)]
    pub(super) fn expand(&self, simd: impl Simd, mut first: usize, mut out: &mut [f32]) {
        while !out.is_empty() {
            let (part, rest) = out.split_at_mut(out.len().min(BLOCK - first % BLOCK));
            expand::nibbles(simd, self.levels, self.scales.of_block(first / BLOCK), self.codes, first, part);
            first += part.len();
            out = rest;
        }
    }
}
