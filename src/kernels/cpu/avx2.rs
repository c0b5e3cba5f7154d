//! The few loops that the compiler cannot derive from plain Rust, for AVX2 with FMA.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::Mat;
use super::matmul::{Line, Pair, TILE_COLS, TILE_ROWS, Tile};

/// Proof that the processor has AVX2 and FMA: only `detect` makes one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(Self(()))
    }

    #[inline(always)]
    pub fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma")]
        fn compiled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves the features.
        unsafe { compiled(work) }
    }

    #[inline(always)]
    pub fn float_tile(self, left: Mat, right: &[Line<f32>]) -> Tile<f32> {
        // SAFETY: `self` proves the features.
        unsafe { float_tile(left, right) }
    }

    #[inline(always)]
    pub fn integer_tile(self, left: Mat<Pair>, right: &[Line<Pair>]) -> Tile<i32> {
        // SAFETY: `self` proves the features.
        unsafe { integer_tile(left, right) }
    }

    #[inline(always)]
    pub fn transpose(self, rows: [[f32; 8]; 8]) -> [[f32; 8]; 8] {
        // SAFETY: `self` proves the features.
        cast(unsafe { transpose(cast(rows)) })
    }

    #[inline(always)]
    pub fn look_up_nibbles(self, table: &[f32; 16], codes: [u8; 4]) -> [f32; 8] {
        // SAFETY: `self` proves the features.
        cast(unsafe { look_up_nibbles(cast(*table), i32::from_le_bytes(codes)) })
    }
}

/// A short tile repeats its last row, so that one loop serves all heights.
#[inline(always)]
fn row_starts<T: Copy>(left: &Mat<T>, depth: usize) -> ([*const T; TILE_ROWS], usize) {
    assert_eq!(left.cols(), depth);
    let (first, step) = left.row_start(0);
    let mut starts = [first; TILE_ROWS];
    for (row, start) in starts.iter_mut().enumerate() {
        *start = left.row_start(row.min(left.rows() - 1)).0;
    }
    (starts, step)
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn float_tile(left: Mat, right: &[Line<f32>]) -> Tile<f32> {
    let (starts, step) = row_starts(&left, right.len());
    let mut sums = [[_mm256_setzero_ps(); 2]; TILE_ROWS];
    for (k, line) in right.iter().enumerate() {
        let line: [__m256; 2] = cast(line.0);
        for (sums, start) in sums.iter_mut().zip(starts) {
            // SAFETY: `row_starts` checked that each row has `right.len()` elements, `step` apart.
            let factor = _mm256_set1_ps(unsafe { *start.add(k * step) });
            sums[0] = _mm256_fmadd_ps(factor, line[0], sums[0]);
            sums[1] = _mm256_fmadd_ps(factor, line[1], sums[1]);
        }
    }
    cast(sums)
}

/// Twelve sums, two operands, a broadcast and a product fill all sixteen registers.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn integer_tile(left: Mat<Pair>, right: &[Line<Pair>]) -> Tile<i32> {
    let (starts, step) = row_starts(&left, right.len());
    assert_eq!(step, 1);
    let mut sums = [[_mm256_setzero_si256(); 2]; TILE_ROWS];
    for (k, line) in right.iter().enumerate() {
        let line: [__m256i; 2] = cast::<[Pair; TILE_COLS], _>(line.0);
        for (sums, start) in sums.iter_mut().zip(starts) {
            // SAFETY: `row_starts` checked that each row has `right.len()` elements.
            let factor = _mm256_set1_epi32(cast(unsafe { *start.add(k) }));
            sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(factor, line[0]));
            sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(factor, line[1]));
        }
    }
    cast(sums)
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn transpose(rows: [__m256; 8]) -> [__m256; 8] {
    // Three rounds of interleaving move each element to its place: singly, in pairs, then in fours.
    let mut quads = rows;
    for half in [0, 4] {
        let [a, b, c, d] = [rows[half], rows[half + 1], rows[half + 2], rows[half + 3]];
        let (low_ab, low_cd) = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
        let (high_ab, high_cd) = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
        quads[half] = _mm256_shuffle_ps::<0x44>(low_ab, low_cd);
        quads[half + 1] = _mm256_shuffle_ps::<0xee>(low_ab, low_cd);
        quads[half + 2] = _mm256_shuffle_ps::<0x44>(high_ab, high_cd);
        quads[half + 3] = _mm256_shuffle_ps::<0xee>(high_ab, high_cd);
    }
    let mut columns = quads;
    for column in 0..4 {
        columns[column] = _mm256_permute2f128_ps::<0x20>(quads[column], quads[column + 4]);
        columns[column + 4] = _mm256_permute2f128_ps::<0x31>(quads[column], quads[column + 4]);
    }
    columns
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn look_up_nibbles(table: [__m256; 2], codes: i32) -> __m256 {
    // A byte's high nibble comes first. The permutes read bits 0 to 2; bit 3 picks the table's half.
    let indices = _mm256_srlv_epi32(_mm256_set1_epi32(codes), _mm256_setr_epi32(4, 0, 12, 8, 20, 16, 28, 24));
    let upper = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(indices));
    let halves = [_mm256_permutevar8x32_ps(table[0], indices), _mm256_permutevar8x32_ps(table[1], indices)];
    _mm256_blendv_ps(halves[0], halves[1], upper)
}
