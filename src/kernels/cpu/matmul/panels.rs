//! The right factor of a product, laid out for the tile kernels: 16 columns a panel, a line a step.

use std::ops::Range;

use super::integer::{Rounding, to_i16};
use super::{Line, MAX_DEPTH, MAX_PANELS, Pair, Right, Rows, TILE_COLS};
use crate::kernels::cpu::Isa;

/// Lines between the starts of panels. The odd one keeps them in different cache sets.
const PITCH: usize = MAX_DEPTH + 1;

pub struct Panels {
    count: usize,
    depth: usize,
    floats: Vec<Line<f32>>,
    pairs: Vec<Line<Pair>>,
    /// For each column, what one unit of its integers is worth.
    units: [[f32; TILE_COLS]; MAX_PANELS],
    /// Rows of a transposed factor, on their way into a panel.
    staged: Vec<[f32; MAX_DEPTH]>,
}

impl Default for Panels {
    fn default() -> Self {
        Self {
            count: 0,
            depth: 0,
            floats: vec![Line::default(); MAX_PANELS * PITCH],
            pairs: vec![Line::default(); MAX_PANELS * PITCH],
            units: Default::default(),
            staged: vec![[0.0; MAX_DEPTH]; 8],
        }
    }
}

impl Panels {
    #[inline(always)]
    pub fn floats(&self, panel: usize) -> &[Line<f32>] {
        &self.floats[panel * PITCH..][..self.depth]
    }

    #[inline(always)]
    pub fn integers(&self, panel: usize) -> (&[Line<Pair>], &[f32; TILE_COLS]) {
        (&self.pairs[panel * PITCH..][..self.depth.div_ceil(2)], &self.units[panel])
    }

    /// Columns that the last panel has too many are zero.
    pub fn pack(&mut self, isa: Isa, right: Right, depth: Range<usize>, cols: Range<usize>) {
        (self.count, self.depth) = (cols.len().div_ceil(TILE_COLS), depth.len());
        isa.vectorize(
            #[inline(always)]
            || match right {
                Right::Straight(source) => self.pack_straight(isa, source, depth, cols),
                Right::Transposed(source) => self.pack_transposed(isa, source, depth, cols),
            },
        );
    }

    #[inline(always)]
    fn pack_straight(&mut self, isa: Isa, source: &dyn Rows, depth: Range<usize>, cols: Range<usize>) {
        let mut lines = [[0.0; TILE_COLS]; MAX_PANELS];
        for (k, row) in depth.enumerate() {
            source.read(isa, row, cols.start, &mut lines.as_flattened_mut()[..cols.len()]);
            for (panel, line) in lines[..self.count].iter().enumerate() {
                self.floats[panel * PITCH + k].0 = *line;
            }
        }
    }

    #[inline(always)]
    fn pack_transposed(&mut self, isa: Isa, source: &dyn Rows, depth: Range<usize>, cols: Range<usize>) {
        for first in (0..self.count * TILE_COLS).step_by(8) {
            for (staged, col) in self.staged.iter_mut().zip(cols.start + first..) {
                if col < cols.end {
                    source.read(isa, col, depth.start, &mut staged[..depth.len()]);
                } else {
                    staged[..depth.len()].fill(0.0);
                }
            }
            // Lines past the depth get stale values, which nothing reads.
            let panel = &mut self.floats[first / TILE_COLS * PITCH..][..depth.len().next_multiple_of(8)];
            for (group, lines) in panel.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                let mut square = [[0.0; 8]; 8];
                for (row, staged) in square.iter_mut().zip(&self.staged[..8]) {
                    *row = staged.as_chunks().0[group];
                }
                for (line, half) in lines.iter_mut().zip(transpose(isa, square)) {
                    line.0.as_chunks_mut().0[first % TILE_COLS / 8] = half;
                }
            }
        }
    }

    /// Adds the packed panels' 16-bit form, with a unit for each column.
    pub fn round_to_integers(&mut self, isa: Isa) {
        for panel in 0..self.count {
            let floats = &self.floats[panel * PITCH..][..self.depth];
            let pairs = &mut self.pairs[panel * PITCH..];
            self.units[panel] = isa.vectorize(
                #[inline(always)]
                || round_panel(floats, pairs),
            );
        }
    }
}

#[inline(always)]
fn transpose(isa: Isa, square: [[f32; 8]; 8]) -> [[f32; 8]; 8] {
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(proof) => proof.transpose(square),
        Isa::Baseline => std::array::from_fn(|col| square.map(|row| row[col])),
    }
}

#[inline(always)]
fn round_panel(floats: &[Line<f32>], pairs: &mut [Line<Pair>]) -> [f32; TILE_COLS] {
    let mut peak_bits = [0; TILE_COLS];
    for line in floats {
        for (peak, value) in peak_bits.iter_mut().zip(line.0) {
            *peak = value.abs().to_bits().max(*peak);
        }
    }
    let peaks = peak_bits.map(f32::from_bits);
    let (shrink, mut energies) = (peaks.map(Rounding::shrink), [0.0; TILE_COLS]);
    for line in floats {
        for col in 0..TILE_COLS {
            energies[col] += (line.0[col] * shrink[col]).powi(2);
        }
    }
    let roundings: [_; TILE_COLS] = std::array::from_fn(|col| Rounding::new(peaks[col], energies[col]));
    let factors = std::hint::black_box(roundings.map(|rounding| rounding.factor));
    for (pair, lines) in pairs.iter_mut().zip(floats.chunks(2)) {
        let (even, odd) = (lines[0].0, lines.get(1).map_or([0.0; TILE_COLS], |line| line.0));
        // Whole words vectorize; pairs of halves do not.
        let mut words = [0u32; TILE_COLS];
        for col in 0..TILE_COLS {
            let [low, high] =
                [even[col], odd[col]].map(|value| u32::from(to_i16(value * factors[col]) as u16));
            words[col] = (low | high << 16).to_le();
        }
        pair.0 = bytemuck::cast(words);
    }
    roundings.map(|rounding| rounding.unit)
}
