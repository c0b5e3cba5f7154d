//! [`Simd`] for AVX-512. With VNNI, it multiplies and adds 16-bit integers in one instruction, not two.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;
use std::sync::LazyLock;

use super::avx2;
use super::dots::{DOTS, Dots};
use super::lanes::LANES;
use super::simd::{Pair, Simd, Square};

/// Proof that the processor has all that `vectorize` enables: only `detect` makes one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Avx512<const VNNI: bool> {
    has_spare_adders: bool,
}

impl<const VNNI: bool> Avx512<VNNI> {
    pub fn detect() -> Option<Self> {
        let has_all = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        // AMD's cores have four vector pipes, of which two multiply. Intel's have two at this width.
        has_all.then(|| Self { has_spare_adders: VNNI && is_amd() })
    }

    /// The kernels that Intel's processors get, if they are not these.
    pub fn without_spare_adders(self) -> Option<Self> {
        self.has_spare_adders.then_some(Self { has_spare_adders: false })
    }
}

fn is_amd() -> bool {
    // A virtual machine takes microseconds to answer, and kernels are chosen often.
    static IS_AMD: LazyLock<bool> = LazyLock::new(|| {
        let vendor = __cpuid(0);
        [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"AuthenticAMD"
    });
    *IS_AMD
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type Floats = __m512;
    type Words = __m512i;
    /// Twenty-four sums, four operands, a broadcast and a product take 30 of the 32 registers.
    const TILE_PANELS: usize = 4;

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn with_vnni<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn without_vnni<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves the features.
        unsafe { if VNNI { with_vnni(work) } else { without_vnni(work) } }
    }

    #[inline(always)]
    fn has_spare_adders(self) -> bool {
        VNNI && self.has_spare_adders
    }

    #[inline(always)]
    fn floats(self, values: [f32; LANES]) -> __m512 {
        // SAFETY: any 64 bytes are valid for both types.
        unsafe { transmute(values) }
    }

    #[inline(always)]
    fn to_array(self, values: __m512) -> [f32; LANES] {
        // SAFETY: any 64 bytes are valid for both types.
        unsafe { transmute(values) }
    }

    #[inline(always)]
    fn add_scaled(self, sums: __m512, factor: __m512, values: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_fmadd_ps(factor, values, sums) }
    }

    #[inline(always)]
    fn raise_peaks(self, peaks: __m512, values: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe {
            let magnitudes = _mm512_castps_si512(_mm512_abs_ps(values));
            _mm512_castsi512_ps(_mm512_max_epu32(_mm512_castps_si512(peaks), magnitudes))
        }
    }

    #[inline(always)]
    fn pair_up(self, even: __m512, odd: __m512) -> [Pair; LANES] {
        // SAFETY: `self` proves the features, and any 64 bytes are valid for both types.
        unsafe {
            let high = _mm512_slli_epi32::<16>(_mm512_castps_si512(odd));
            transmute(_mm512_mask_blend_epi16(0xaaaa_aaaa, _mm512_castps_si512(even), high))
        }
    }

    #[inline(always)]
    fn pairs(self, pairs: [Pair; LANES]) -> __m512i {
        // SAFETY: any 64 bytes are valid for both types.
        unsafe { transmute(pairs) }
    }

    #[inline(always)]
    fn repeat_pair(self, pair: Pair) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_set1_epi32(bytemuck::cast(pair)) }
    }

    #[inline(always)]
    fn add_dots(self, sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe {
            if VNNI { add_dots_at_once(sums, a, b) } else { _mm512_add_epi32(sums, _mm512_madd_epi16(a, b)) }
        }
    }

    #[inline(always)]
    fn add_pairs(self, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_add_epi16(a, b) }
    }

    #[inline(always)]
    fn to_integers(self, sums: __m512i) -> [i32; LANES] {
        // SAFETY: any 64 bytes are valid for both types.
        unsafe { transmute(sums) }
    }

    #[inline(always)]
    fn to_floats(self, sums: __m512i) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_cvtepi32_ps(sums) }
    }

    #[inline(always)]
    fn transpose(self, rows: &Square) -> Square {
        // SAFETY: `self` proves the features, and any 1,024 bytes are valid for both types.
        unsafe {
            let mut rows = transmute::<Square, [__m512i; LANES]>(*rows);
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            // A perfect shuffle turns the eight bits of an element's index by one; four swap row and column.
            for _ in 0..4 {
                let before = rows;
                for row in 0..LANES / 2 {
                    rows[2 * row] = _mm512_permutex2var_epi32(before[row], low, before[row + LANES / 2]);
                    rows[2 * row + 1] = _mm512_permutex2var_epi32(before[row], high, before[row + LANES / 2]);
                }
            }
            transmute::<[__m512i; LANES], Square>(rows)
        }
    }

    #[inline(always)]
    fn look_up_nibbles(self, table: __m512, codes: [u8; LANES / 2]) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe {
            let bytes = _mm_cvtsi64_si128(i64::from_le_bytes(codes));
            let twice = _mm512_cvtepu8_epi32(_mm_unpacklo_epi8(bytes, bytes));
            // Even lanes are shifted by 4, and the permute reads only the low four bits.
            _mm512_permutexvar_ps(_mm512_srlv_epi32(twice, _mm512_set1_epi64(4)), table)
        }
    }
}

impl<const VNNI: bool> Dots for Avx512<VNNI> {
    type Chunk = [u32; LANES];
    type Half = [u16; LANES];
    type Sums = __m512;

    #[inline(always)]
    fn widen_i8(self, values: Self::Half) -> Self::Chunk {
        // SAFETY: `self` proves the features, and any 64 bytes are valid for both types.
        unsafe { transmute(_mm512_cvtepi8_epi16(bytemuck::cast(values))) }
    }

    #[inline(always)]
    fn widen_bf16(self, values: Self::Half) -> Self::Chunk {
        // SAFETY: `self` proves the features, and any 64 bytes are valid for both types.
        unsafe { transmute(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(bytemuck::cast(values)))) }
    }

    #[inline(always)]
    fn zero_sums(self) -> __m512 {
        self.floats([0.0; LANES])
    }

    #[inline(always)]
    fn add_float_products(self, sums: __m512, a: Self::Chunk, b: Self::Chunk) -> __m512 {
        self.add_scaled(sums, self.floats(bytemuck::cast(a)), self.floats(bytemuck::cast(b)))
    }

    #[inline(always)]
    fn add_integer_products(self, sums: __m512, a: Self::Chunk, b: Self::Chunk) -> __m512 {
        let a = self.pairs(bytemuck::cast(a));
        let b = self.pairs(bytemuck::cast(b));
        // SAFETY: `self` proves the features.
        unsafe { _mm512_castsi512_ps(self.add_dots(_mm512_castps_si512(sums), a, b)) }
    }

    #[inline(always)]
    fn sums_to_floats(self, sums: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_cvtepi32_ps(_mm512_castps_si512(sums)) }
    }

    #[inline(always)]
    fn totals(self, sums: [__m512; DOTS]) -> [f32; DOTS] {
        // SAFETY: `self` proves the features, which include AVX2.
        unsafe {
            let mut folded = [_mm256_setzero_ps(); DOTS];
            for (folded, sums) in folded.iter_mut().zip(sums) {
                *folded = _mm256_add_ps(_mm512_castps512_ps256(sums), _mm512_extractf32x8_ps::<1>(sums));
            }
            avx2::totals(folded)
        }
    }

    #[inline(always)]
    fn scaled_levels(self, levels: &[i16; 16], factor: i16, codes: &[u8; 32]) -> [i16; 64] {
        // SAFETY: `self` proves the features, which include AVX2.
        unsafe { avx2::scaled_levels(levels, factor, codes) }
    }
}

/// The compiler would split the intrinsic into two instructions, to shorten a chain that a tile's other sums hide.
/// It is not marked `pure`, or a tile's loads would all be moved before it, and no longer fit the registers.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn add_dots_at_once(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) sums,
            in(zmm_reg) a,
            in(zmm_reg) b,
            options(nomem, nostack, preserves_flags),
        );
    }
    sums
}
