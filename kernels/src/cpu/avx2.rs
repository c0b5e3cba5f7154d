//! [`Simd`] for AVX2 with FMA: two registers make 16 lanes. AVX-VNNI is what Intel's laptops and desktops have in
//! place of AVX-512. With it, 16-bit integers are multiplied and added in one instruction, not two.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use super::dots::{DOTS, Dots};
use super::lanes::LANES;
use super::simd::{Pair, Simd, Square};

/// Proof that the processor has all that `vectorize` enables: only `detect` makes one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let has_all = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        has_all.then_some(Self(()))
    }

    /// Transposes the 8 × 8 words that lie `down` and `across` halves into `rows`.
    #[inline(always)]
    fn transpose_quarter(
        self,
        rows: &Square,
        down: usize,
        across: usize,
        columns: &mut [[__m256; 2]; LANES],
    ) {
        let mut quarter = [cast([0_u32; 8]); 8];
        for (line, row) in quarter.iter_mut().zip(&rows[8 * down..]) {
            let halves: [__m256; 2] = cast(*row);
            *line = halves[across];
        }
        // SAFETY: `self` proves the features.
        let transposed = unsafe { transpose(quarter) };
        for (column, line) in columns[8 * across..].iter_mut().zip(transposed) {
            column[down] = line;
        }
    }
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type Floats = [__m256; 2];
    type Words = [__m256i; 2];
    /// Twelve sums, two operands, a broadcast and a product fill all sixteen registers.
    const TILE_PANELS: usize = 1;

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,avxvnni")]
        fn with_vnni<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx2,fma")]
        fn without_vnni<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves the features.
        unsafe { if VNNI { with_vnni(work) } else { without_vnni(work) } }
    }

    #[inline(always)]
    fn floats(self, values: [f32; LANES]) -> Self::Floats {
        cast(values)
    }

    #[inline(always)]
    fn to_array(self, values: Self::Floats) -> [f32; LANES] {
        cast(values)
    }

    #[inline(always)]
    fn add_scaled(self, sums: Self::Floats, factor: Self::Floats, values: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe {
            [_mm256_fmadd_ps(factor[0], values[0], sums[0]), _mm256_fmadd_ps(factor[1], values[1], sums[1])]
        }
    }

    #[inline(always)]
    fn raise_peaks(self, peaks: Self::Floats, values: Self::Floats) -> Self::Floats {
        let (mut peaks, values): (Self::Words, Self::Words) = (cast(peaks), cast(values));
        for half in 0..2 {
            // SAFETY: `self` proves the features.
            peaks[half] = unsafe {
                _mm256_max_epu32(peaks[half], _mm256_and_si256(values[half], _mm256_set1_epi32(i32::MAX)))
            };
        }
        cast(peaks)
    }

    #[inline(always)]
    fn pair_up(self, even: Self::Floats, odd: Self::Floats) -> [Pair; LANES] {
        let (mut pairs, odd): (Self::Words, Self::Words) = (cast(even), cast(odd));
        for half in 0..2 {
            // SAFETY: `self` proves the features.
            pairs[half] =
                unsafe { _mm256_blend_epi16::<0xaa>(pairs[half], _mm256_slli_epi32::<16>(odd[half])) };
        }
        cast(pairs)
    }

    #[inline(always)]
    fn pairs(self, pairs: [Pair; LANES]) -> Self::Words {
        cast(pairs)
    }

    #[inline(always)]
    fn repeat_pair(self, pair: Pair) -> Self::Words {
        // SAFETY: `self` proves the features.
        [unsafe { _mm256_set1_epi32(cast(pair)) }; 2]
    }

    #[inline(always)]
    fn add_dots(self, mut sums: Self::Words, a: Self::Words, b: Self::Words) -> Self::Words {
        for half in 0..2 {
            // SAFETY: `self` proves the features.
            sums[half] = unsafe {
                if VNNI {
                    add_dots_at_once(sums[half], a[half], b[half])
                } else {
                    _mm256_add_epi32(sums[half], _mm256_madd_epi16(a[half], b[half]))
                }
            };
        }
        sums
    }

    #[inline(always)]
    fn add_pairs(self, a: Self::Words, b: Self::Words) -> Self::Words {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_add_epi16(a[0], b[0]), _mm256_add_epi16(a[1], b[1])] }
    }

    #[inline(always)]
    fn to_integers(self, sums: Self::Words) -> [i32; LANES] {
        cast(sums)
    }

    #[inline(always)]
    fn to_floats(self, sums: Self::Words) -> Self::Floats {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_cvtepi32_ps(sums[0]), _mm256_cvtepi32_ps(sums[1])] }
    }

    #[inline(always)]
    fn transpose(self, rows: &Square) -> Square {
        let mut columns = [[cast([0_u32; 8]); 2]; LANES];
        // As a loop, this is not unrolled, and the whole square is then copied three times.
        self.transpose_quarter(rows, 0, 0, &mut columns);
        self.transpose_quarter(rows, 1, 0, &mut columns);
        self.transpose_quarter(rows, 0, 1, &mut columns);
        self.transpose_quarter(rows, 1, 1, &mut columns);
        cast(columns)
    }

    #[inline(always)]
    fn look_up_nibbles(self, table: Self::Floats, codes: [u8; LANES / 2]) -> Self::Floats {
        let [low, high]: [i32; 2] = cast(codes);
        // SAFETY: `self` proves the features.
        unsafe { [look_up_nibbles(table, low), look_up_nibbles(table, high)] }
    }
}

impl<const VNNI: bool> Dots for Avx2<VNNI> {
    type Chunk = [u32; 8];
    type Half = [u16; 8];
    type Sums = __m256;

    #[inline(always)]
    fn widen_i8(self, values: Self::Half) -> Self::Chunk {
        // SAFETY: `self` proves the features.
        cast(unsafe { _mm256_cvtepi8_epi16(cast(values)) })
    }

    #[inline(always)]
    fn widen_bf16(self, values: Self::Half) -> Self::Chunk {
        // SAFETY: `self` proves the features.
        cast(unsafe { _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(cast(values))) })
    }

    #[inline(always)]
    fn zero_sums(self) -> __m256 {
        cast([0_u32; 8])
    }

    #[inline(always)]
    fn add_float_products(self, sums: __m256, a: Self::Chunk, b: Self::Chunk) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_fmadd_ps(cast(a), cast(b), sums) }
    }

    #[inline(always)]
    fn add_integer_products(self, sums: __m256, a: Self::Chunk, b: Self::Chunk) -> __m256 {
        // SAFETY: `self` proves the features.
        cast(unsafe {
            if VNNI {
                add_dots_at_once(cast(sums), cast(a), cast(b))
            } else {
                _mm256_add_epi32(cast(sums), _mm256_madd_epi16(cast(a), cast(b)))
            }
        })
    }

    #[inline(always)]
    fn sums_to_floats(self, sums: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_cvtepi32_ps(cast(sums)) }
    }

    #[inline(always)]
    fn totals(self, sums: [__m256; DOTS]) -> [f32; DOTS] {
        // SAFETY: `self` proves the features.
        unsafe { totals(sums) }
    }

    #[inline(always)]
    fn scaled_levels(self, levels: &[i16; 16], factor: i16, codes: &[u8; 32]) -> [i16; 64] {
        // SAFETY: `self` proves the features.
        unsafe { scaled_levels(levels, factor, codes) }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
pub fn totals([a, b, c, d, e, f, g, h]: [__m256; DOTS]) -> [f32; DOTS] {
    // Each round halves the lanes of two sums, and lays what is left of both in one register.
    let singles = |a, b| _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
    let pairs = |a, b| _mm256_add_ps(_mm256_shuffle_ps::<0x44>(a, b), _mm256_shuffle_ps::<0xee>(a, b));
    let first = pairs(singles(a, b), singles(c, d));
    let second = pairs(singles(e, f), singles(g, h));
    cast(_mm256_add_ps(_mm256_blend_ps::<0xf0>(first, second), _mm256_permute2f128_ps::<0x21>(first, second)))
}

#[inline]
#[target_feature(enable = "avx2")]
pub fn scaled_levels(levels: &[i16; 16], factor: i16, codes: &[u8; 32]) -> [i16; 64] {
    // A shuffle looks up bytes, so the levels' low and high bytes each get a table.
    let apart = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    let halves = _mm256_shuffle_epi8(cast(*levels), _mm256_broadcastsi128_si256(apart));
    let low_table = _mm256_permute4x64_epi64::<0x88>(halves);
    let high_table = _mm256_permute4x64_epi64::<0xdd>(halves);

    // Unpacking stays within each half of a register. This order makes up for two rounds of it.
    let bytes = _mm256_permutevar8x32_epi32(cast(*codes), _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
    let firsts = _mm256_and_si256(_mm256_srli_epi16::<4>(bytes), _mm256_set1_epi8(15));
    let seconds = _mm256_and_si256(bytes, _mm256_set1_epi8(15));
    let look_up = |indices| {
        let low = _mm256_shuffle_epi8(low_table, indices);
        let high = _mm256_shuffle_epi8(high_table, indices);
        let scaled = |levels| _mm256_mulhrs_epi16(levels, _mm256_set1_epi16(factor));
        [scaled(_mm256_unpacklo_epi8(low, high)), scaled(_mm256_unpackhi_epi8(low, high))]
    };
    cast([look_up(_mm256_unpacklo_epi8(firsts, seconds)), look_up(_mm256_unpackhi_epi8(firsts, seconds))])
}

/// The compiler would split the intrinsic into two instructions, to shorten a chain that a tile's other sums hide.
#[inline]
#[target_feature(enable = "avx2,avxvnni")]
fn add_dots_at_once(mut sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        // Without the prefix, it would be encoded as AVX-512's.
        asm!(
            "{{vex}} vpdpwssd {}, {}, {}",
            inout(ymm_reg) sums,
            in(ymm_reg) a,
            in(ymm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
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
