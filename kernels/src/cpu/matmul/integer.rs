//! Matmuls of 16-bit integers: faster than f32, and ten times as exact as bf16.

use std::ops::Range;

use super::rounding::{Rounding, Spread, shrink};
use super::tile::Tile;
use super::{MAX_DEPTH, TILE_ROWS, stretches, winograd};
use crate::cpu::lanes::{LANES, sum_by};
use crate::cpu::simd::Pair;
use crate::cpu::threads::share_map;
use crate::cpu::{Isa, Mat, Simd, prefetch, with_simd};

/// A value with more than this share of a vector's energy may be an outlier.
const OUTLIER_SHARE: f32 = 1.0 / 64.0;
/// Outliers are set apart when the rest has less than this share, and so gains two bits or more.
const REST_SHARE: f32 = 1.0 / 16.0;

/// A value that would leave the others in its row too few levels, and so stays f32.
pub struct Outlier {
    pub row: usize,
    /// Within the stretch.
    pub channel: usize,
    pub value: f32,
}

/// The rows of one tile, along one stretch. Each strip has memory of its own, which the thread that fills it
/// also clears.
pub struct Strip {
    shape: [usize; 2],
    pairs: Vec<Pair>,
    units: [f32; TILE_ROWS],
    outliers: Vec<Outlier>,
    /// They are computed only where [`winograd`]'s tile is used.
    cross_sums: [i32; TILE_ROWS],
}

impl Strip {
    #[inline(always)]
    fn new(simd: impl Simd, source: Mat) -> Self {
        let rows = source.rows();
        let width = source.cols().div_ceil(2);
        let mut pairs = vec![Pair::default(); rows * width];
        let mut units = [0.0; TILE_ROWS];
        let mut outliers = Vec::new();
        let mut cross_sums = [0; TILE_ROWS];
        for (row, pairs) in pairs.chunks_mut(width).enumerate() {
            prefetch(source.row((row + 1).min(rows - 1)));
            let set_apart = |channel, value| outliers.push(Outlier { row, channel, value });
            units[row] = round(simd, source.row(row), pairs.as_flattened_mut(), set_apart);
            if simd.has_spare_adders() {
                cross_sums[row] = winograd::row_cross_sum(simd, pairs);
            }
        }
        Self { shape: [rows, width], pairs, units, outliers, cross_sums }
    }

    #[inline(always)]
    pub fn pairs(&self) -> &[Pair] {
        &self.pairs
    }

    #[inline(always)]
    pub fn integers(&self) -> Mat<'_, Pair> {
        Mat::new(&self.pairs, self.shape[0], self.shape[1])
    }

    #[inline(always)]
    pub fn with_cross_sums(&self) -> winograd::Rows<'_> {
        winograd::Rows { pairs: self.integers(), cross_sums: &self.cross_sums }
    }

    #[inline(always)]
    pub fn outliers(&self) -> &[Outlier] {
        &self.outliers
    }

    /// What its `sums` with columns of these `units` are worth, without the outliers.
    #[inline(always)]
    pub fn restore<S: Simd, const PANELS: usize>(
        &self,
        simd: S,
        sums: Tile<S::Words, PANELS>,
        units: &[[f32; LANES]],
    ) -> Tile<S::Floats, PANELS> {
        let zero = simd.floats([0.0; LANES]);
        let mut lines = [[zero; PANELS]; TILE_ROWS];
        for (row, lines) in lines.iter_mut().enumerate() {
            for (panel, line) in lines.iter_mut().enumerate() {
                // One unit at a time: the product of the two could vanish.
                *line = simd.add_scaled(zero, simd.floats(units[panel]), simd.to_floats(sums[row][panel]));
                *line = simd.add_scaled(zero, simd.floats([self.units[row]; LANES]), *line);
            }
        }
        lines
    }
}

/// The left factor of a matmul, rounded once for all the matmuls that it enters.
pub struct IntegerRows {
    shape: [usize; 2],
    /// [tiles, stretches]
    strips: Vec<Vec<Strip>>,
    /// For each stretch, the places where any row has an outlier.
    outlier_channels: Vec<Vec<usize>>,
}

impl IntegerRows {
    pub fn new(isa: Isa, source: Mat) -> Self {
        let tiles = (0..source.rows()).step_by(TILE_ROWS);
        let strips = share_map(tiles, |top| strips_of(isa, source, top..source.rows().min(top + TILE_ROWS)));
        Self::from_strips([source.rows(), source.cols()], strips.into_iter().flatten().collect())
    }

    pub(super) fn from_strips([rows, depth]: [usize; 2], strips: Vec<Vec<Strip>>) -> Self {
        let channels = |stretch: usize| {
            let mut is_outlier = [false; MAX_DEPTH];
            for outlier in strips.iter().flat_map(|strips| &strips[stretch].outliers) {
                is_outlier[outlier.channel] = true;
            }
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

    /// The strip at `top`, a multiple of [`TILE_ROWS`], and the one below it, or itself if it is the last.
    #[inline(always)]
    pub(super) fn strips(&self, top: usize, stretch: usize) -> [&Strip; 2] {
        let tile = top / TILE_ROWS;
        [&self.strips[tile][stretch], &self.strips[(tile + 1).min(self.strips.len() - 1)][stretch]]
    }
}

/// The strips of some `rows`, which start at a tile: [tiles, stretches].
pub fn strips_of(isa: Isa, source: Mat, rows: Range<usize>) -> Vec<Vec<Strip>> {
    let of_tile = |top: usize| {
        let rows = top..rows.end.min(top + TILE_ROWS);
        let strip = |stretch| with_simd!(isa, |simd| Strip::new(simd, source.slice(rows.clone(), stretch)));
        stretches(source.cols()).map(strip).collect()
    };
    rows.clone().step_by(TILE_ROWS).map(of_tile).collect()
}

/// Returns the unit. Outliers go to `set_apart`, with their channels.
#[inline(always)]
pub(super) fn round(
    simd: impl Simd,
    source: &[f32],
    out: &mut [i16],
    mut set_apart: impl FnMut(usize, f32),
) -> f32 {
    let mut outliers = 0;
    let mut rest = Vec::new();
    loop {
        let values = if rest.is_empty() { source } else { &rest };
        let spread @ Spread { peak, energy } = Spread::of(simd, values);
        let shrink = shrink(peak);
        let square = |value: f32| (value * shrink).powi(2);
        let limit = energy * OUTLIER_SHARE;
        let small = |value: f32| if square(value) > limit { 0.0 } else { square(value) };
        if limit < 1.0 && outliers < 64 && sum_by(values, small) < energy * REST_SHARE {
            if rest.is_empty() {
                rest = source.to_vec();
            }
            for (k, value) in rest.iter_mut().enumerate().filter(|(_, value)| square(**value) > limit) {
                set_apart(k, std::mem::take(value));
                outliers += 1;
            }
            continue;
        }
        let rounding = Rounding::new(spread);
        rounding.apply(values, out);
        return rounding.unit;
    }
}
