//! The few operations on 16 lanes that the compiler cannot derive from plain Rust.

use super::dots::Dots;
use super::lanes::LANES;

/// Two neighbours along the depth of a matmul, as `vpmaddwd` takes them.
pub type Pair = [i16; 2];
/// Any 32-bit values, to be transposed.
pub type Square = [[u32; LANES]; LANES];

/// A value of this type proves that the processor has the instructions. Call the methods inside
/// [`Self::vectorize`], or each is a function call.
pub trait Simd: Dots {
    type Floats: Copy;
    /// A [`Pair`] or an i32 in each lane.
    type Words: Copy;
    /// How many vectors wide a tile's sums can be, and still fit the registers beside their operands.
    const TILE_PANELS: usize;

    /// Runs plain Rust compiled for this instruction set. Only what is inlined into `work` gains, so mark it
    /// and its callees `#[inline(always)]`.
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R;

    /// Whether the processor adds integers twice as fast as it multiplies them, and does both at once.
    #[inline(always)]
    fn has_spare_adders(self) -> bool {
        false
    }

    /// `a × b + c`, for loops that the compiler vectorizes. It rounds once, if the processor can.
    #[inline(always)]
    fn mul_add(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    fn floats(self, values: [f32; LANES]) -> Self::Floats;
    fn to_array(self, values: Self::Floats) -> [f32; LANES];
    /// `sums + factor × values`
    fn add_scaled(self, sums: Self::Floats, factor: Self::Floats, values: Self::Floats) -> Self::Floats;
    /// The larger of each peak and the value's magnitude. NaN is the largest.
    fn raise_peaks(self, peaks: Self::Floats, values: Self::Floats) -> Self::Floats;

    /// The low halves of each lane of the two, as pairs.
    fn pair_up(self, even: Self::Floats, odd: Self::Floats) -> [Pair; LANES];
    fn pairs(self, pairs: [Pair; LANES]) -> Self::Words;
    fn repeat_pair(self, pair: Pair) -> Self::Words;
    /// Adds each lane's `a[0] × b[0] + a[1] × b[1]`, wrapping.
    fn add_dots(self, sums: Self::Words, a: Self::Words, b: Self::Words) -> Self::Words;
    /// `[a[0] + b[0], a[1] + b[1]]` in each lane, wrapping.
    fn add_pairs(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn to_integers(self, sums: Self::Words) -> [i32; LANES];
    fn to_floats(self, sums: Self::Words) -> Self::Floats;

    fn transpose(self, rows: &Square) -> Square;
    /// A byte's high nibble comes first.
    fn look_up_nibbles(self, table: Self::Floats, codes: [u8; LANES / 2]) -> Self::Floats;
}

/// Plain Rust, vectorized by the compiler for the build's target.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Baseline;

impl Simd for Baseline {
    type Floats = [f32; LANES];
    type Words = [i32; LANES];
    const TILE_PANELS: usize = 1;

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn mul_add(self, a: f32, b: f32, c: f32) -> f32 {
        a * b + c
    }

    #[inline(always)]
    fn floats(self, values: [f32; LANES]) -> Self::Floats {
        values
    }

    #[inline(always)]
    fn to_array(self, values: Self::Floats) -> [f32; LANES] {
        values
    }

    #[inline(always)]
    fn add_scaled(self, mut sums: Self::Floats, factor: Self::Floats, values: Self::Floats) -> Self::Floats {
        for lane in 0..LANES {
            sums[lane] += factor[lane] * values[lane];
        }
        sums
    }

    #[inline(always)]
    fn raise_peaks(self, peaks: Self::Floats, values: Self::Floats) -> Self::Floats {
        std::array::from_fn(|lane| f32::from_bits(peaks[lane].to_bits().max(values[lane].abs().to_bits())))
    }

    #[inline(always)]
    fn pair_up(self, even: Self::Floats, odd: Self::Floats) -> [Pair; LANES] {
        std::array::from_fn(|lane| [even[lane].to_bits() as i16, odd[lane].to_bits() as i16])
    }

    #[inline(always)]
    fn pairs(self, pairs: [Pair; LANES]) -> Self::Words {
        bytemuck::cast(pairs)
    }

    #[inline(always)]
    fn repeat_pair(self, pair: Pair) -> Self::Words {
        self.pairs([pair; LANES])
    }

    #[inline(always)]
    fn add_dots(self, mut sums: Self::Words, a: Self::Words, b: Self::Words) -> Self::Words {
        for lane in 0..LANES {
            let [a, b] = [a[lane], b[lane]].map(|word| bytemuck::cast::<_, Pair>(word).map(i32::from));
            sums[lane] = sums[lane].wrapping_add(a[0] * b[0]).wrapping_add(a[1] * b[1]);
        }
        sums
    }

    #[inline(always)]
    fn add_pairs(self, a: Self::Words, b: Self::Words) -> Self::Words {
        let [a, b]: [[i16; 2 * LANES]; 2] = bytemuck::cast([a, b]);
        let sums: [i16; 2 * LANES] = std::array::from_fn(|at| a[at].wrapping_add(b[at]));
        bytemuck::cast(sums)
    }

    #[inline(always)]
    fn to_integers(self, sums: Self::Words) -> [i32; LANES] {
        sums
    }

    #[inline(always)]
    fn to_floats(self, sums: Self::Words) -> Self::Floats {
        sums.map(|sum| sum as f32)
    }

    #[inline(always)]
    fn transpose(self, rows: &Square) -> Square {
        std::array::from_fn(|col| std::array::from_fn(|row| rows[row][col]))
    }

    #[inline(always)]
    fn look_up_nibbles(self, table: Self::Floats, codes: [u8; LANES / 2]) -> Self::Floats {
        std::array::from_fn(|at| table[usize::from(codes[at / 2] >> (4 - at % 2 * 4) & 15)])
    }
}
