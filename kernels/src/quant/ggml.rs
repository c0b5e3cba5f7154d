//! The quantized types of GGUF files, and gpt-oss's MXFP4. They are only read.
//!
//! A row is a whole number of blocks. In every type, a group of 16 values is `scale × code − offset`.

use std::ops::Range;

use half::f16;

use crate::cpu::{Baseline, LANES, Simd, prefetch};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(non_camel_case_types, reason = "these are the names that users know")]
pub enum Type {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
}

const IQ4_LEVELS: [f32; 16] = [
    -127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0, 89.0, 113.0,
];
/// Twice the values of a float with two bits of exponent and one of fraction.
const MXFP4_LEVELS: [f32; 16] =
    [0.0, 1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0, 0.0, -1.0, -2.0, -3.0, -4.0, -6.0, -8.0, -12.0];

impl Type {
    pub const ALL: [Self; 13] = [
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q8_0,
        Self::Q2_K,
        Self::Q3_K,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
        Self::IQ4_NL,
        Self::IQ4_XS,
        Self::MXFP4,
    ];

    /// The values in a block.
    #[inline(always)]
    pub const fn block_len(self) -> usize {
        match self {
            Self::Q2_K | Self::Q3_K | Self::Q4_K | Self::Q5_K | Self::Q6_K | Self::IQ4_XS => 256,
            _ => 32,
        }
    }

    #[inline(always)]
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::Q4_0 | Self::IQ4_NL => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q8_0 => 34,
            Self::Q2_K => 84,
            Self::Q3_K => 110,
            Self::Q4_K => 144,
            Self::Q5_K => 176,
            Self::Q6_K => 210,
            Self::IQ4_XS => 136,
            Self::MXFP4 => 17,
        }
    }

    /// What `len` values take, which fill whole blocks.
    pub fn bytes(self, len: usize) -> usize {
        len / self.block_len() * self.block_bytes()
    }

    /// What its four-bit codes stand for, if not for themselves.
    pub fn levels(self) -> Option<&'static [f32; 16]> {
        match self {
            Self::IQ4_NL | Self::IQ4_XS => Some(&IQ4_LEVELS),
            Self::MXFP4 => Some(&MXFP4_LEVELS),
            _ => None,
        }
    }

    /// Where a block has its scales of f16.
    pub fn scale_places(self) -> &'static [usize] {
        match self {
            Self::MXFP4 => &[],
            Self::Q4_1 | Self::Q5_1 | Self::Q4_K | Self::Q5_K => &[0, 2],
            Self::Q2_K => &[80, 82],
            Self::Q3_K => &[108],
            Self::Q6_K => &[208],
            _ => &[0],
        }
    }

    /// Whether every value in these blocks is finite, as far as their scales tell.
    pub fn is_finite(self, blocks: &[u8]) -> bool {
        if self == Self::MXFP4 {
            // A larger exponent overflows with the largest level.
            return blocks.iter().step_by(self.block_bytes()).all(|exponent| *exponent <= 252);
        }
        let places = self.scale_places();
        let is_finite = |block: &[u8], at: usize| f16::from_le_bytes([block[at], block[at + 1]]).is_finite();
        blocks.chunks_exact(self.block_bytes()).all(|block| places.iter().all(|at| is_finite(block, *at)))
    }
}

/// A finite f16. The crate `half` would call a function that is not inlined.
#[inline(always)]
fn half_at(block: &[u8], at: usize) -> f32 {
    let bits = u32::from(u16::from_le_bytes([block[at], block[at + 1]]));
    let magnitude = if bits & 0x7c00 == 0 {
        // Multiplying a subnormal f32 would be slow.
        (bits & 0x3ff) as f32 / (1 << 24) as f32
    } else {
        f32::from_bits(((bits & 0x7fff) << 13) + (112 << 23))
    };
    f32::from_bits(magnitude.to_bits() | (bits & 0x8000) << 16)
}

type Codes = [i32; LANES];

/// The field of `width` bits at `shift` in each of the 16 bytes from `at` on.
#[inline(always)]
fn fields(block: &[u8], at: usize, shift: usize, width: usize) -> Codes {
    let mut codes = [0; LANES];
    for (code, byte) in codes.iter_mut().zip(&block[at..][..LANES]) {
        *code = i32::from(*byte) >> shift & ((1 << width) - 1);
    }
    codes
}

/// Puts the bits of `high` above the `width` bits of `low`.
#[inline(always)]
fn stacked(mut low: Codes, high: Codes, width: usize) -> Codes {
    for (low, high) in low.iter_mut().zip(high) {
        *low |= high << width;
    }
    low
}

/// Each of the 16 bits from the byte `at` on.
#[inline(always)]
fn bits(block: &[u8], at: usize) -> Codes {
    let word = i32::from(u16::from_le_bytes([block[at], block[at + 1]]));
    let mut codes = [0; LANES];
    for (lane, code) in codes.iter_mut().enumerate() {
        *code = word >> lane & 1;
    }
    codes
}

/// `scale × (code − zero) − offset`
#[inline(always)]
fn linear(codes: Codes, zero: i32, scale: f32, offset: f32) -> [f32; LANES] {
    let mut values = [0.0; LANES];
    for (value, code) in values.iter_mut().zip(codes) {
        *value = scale * (code - zero) as f32 - offset;
    }
    values
}

/// `scale × levels[code]`
#[inline(always)]
fn looked_up(simd: impl Simd, codes: Codes, levels: [f32; 16], scale: f32) -> [f32; LANES] {
    let mut packed = [0; LANES / 2];
    for (byte, [first, second]) in packed.iter_mut().zip(codes.as_chunks().0) {
        *byte = (first << 4 | second) as u8;
    }
    let mut values = simd.to_array(simd.look_up_nibbles(simd.floats(levels), packed));
    values.iter_mut().for_each(|value| *value *= scale);
    values
}

/// The scale and the offset of one of the eight parts of a Q4_K or Q5_K block. Each has six bits.
#[inline(always)]
fn six_bit_scales(block: &[u8], part: usize) -> [f32; 2] {
    let packed = &block[4..16];
    let [scale, offset] = if part < 4 {
        [packed[part] & 63, packed[part + 4] & 63]
    } else {
        [packed[part + 4] & 15 | packed[part - 4] >> 6 << 4, packed[part + 4] >> 4 | packed[part] >> 6 << 4]
    };
    [half_at(block, 0) * f32::from(scale), half_at(block, 2) * f32::from(offset)]
}

/// The values of a block's `group`-th 16.
#[inline(always)]
fn decode(simd: impl Simd, kind: Type, block: &[u8], group: usize) -> [f32; LANES] {
    // A block of 256 has eight parts of 32 values.
    let part = group / 2;
    let in_part = group % 2 * LANES;
    match kind {
        Type::Q4_0 => linear(fields(block, 2, 4 * group, 4), 8, half_at(block, 0), 0.0),
        Type::Q4_1 => linear(fields(block, 4, 4 * group, 4), 0, half_at(block, 0), -half_at(block, 2)),
        Type::Q5_0 => {
            let codes = stacked(fields(block, 6, 4 * group, 4), bits(block, 2 + 2 * group), 4);
            linear(codes, 16, half_at(block, 0), 0.0)
        }
        Type::Q5_1 => {
            let codes = stacked(fields(block, 8, 4 * group, 4), bits(block, 4 + 2 * group), 4);
            linear(codes, 0, half_at(block, 0), -half_at(block, 2))
        }
        Type::Q8_0 => {
            let mut codes = fields(block, 2 + in_part, 0, 8);
            codes.iter_mut().for_each(|code| *code ^= 128);
            linear(codes, 128, half_at(block, 0), 0.0)
        }
        Type::Q2_K => {
            let codes = fields(block, 16 + part / 4 * 32 + in_part, part % 4 * 2, 2);
            let scale = half_at(block, 80) * f32::from(block[group] & 15);
            linear(codes, 0, scale, half_at(block, 82) * f32::from(block[group] >> 4))
        }
        Type::Q3_K => {
            let low = fields(block, 32 + part / 4 * 32 + in_part, part % 4 * 2, 2);
            let scale_low = block[96 + group % 8] >> (group / 8 * 4) & 15;
            let scale_high = block[104 + group % 4] >> (group / 4 * 2) & 3;
            let scale = half_at(block, 108) * (f32::from(scale_high << 4 | scale_low) - 32.0);
            linear(stacked(low, fields(block, in_part, part, 1), 2), 4, scale, 0.0)
        }
        Type::Q4_K => {
            let [scale, offset] = six_bit_scales(block, part);
            linear(fields(block, 16 + part / 2 * 32 + in_part, part % 2 * 4, 4), 0, scale, offset)
        }
        Type::Q5_K => {
            let [scale, offset] = six_bit_scales(block, part);
            let low = fields(block, 48 + part / 2 * 32 + in_part, part % 2 * 4, 4);
            linear(stacked(low, fields(block, 16 + in_part, part, 1), 4), 0, scale, offset)
        }
        Type::Q6_K => {
            let low = fields(block, part / 4 * 64 + part % 2 * 32 + in_part, part % 4 / 2 * 4, 4);
            let high = fields(block, 128 + part / 4 * 32 + in_part, part % 4 * 2, 2);
            let scale = half_at(block, 208) * f32::from(block[192 + group].cast_signed());
            linear(stacked(low, high, 4), 32, scale, 0.0)
        }
        Type::IQ4_NL => looked_up(simd, fields(block, 2, 4 * group, 4), IQ4_LEVELS, half_at(block, 0)),
        Type::IQ4_XS => {
            let scale_low = block[4 + part / 2] >> (part % 2 * 4) & 15;
            let scale_high = block[2 + part / 4] >> (part % 4 * 2) & 3;
            let scale = half_at(block, 0) * (f32::from(scale_high << 4 | scale_low) - 32.0);
            looked_up(simd, fields(block, 8 + 16 * part, group % 2 * 4, 4), IQ4_LEVELS, scale)
        }
        Type::MXFP4 => {
            let exponent = u32::from(block[0]);
            // It is 2^(exponent - 128), which is subnormal for the two least exponents.
            let scale =
                f32::from_bits(if exponent < 2 { 0x0020_0000 << exponent } else { (exponent - 1) << 23 });
            looked_up(simd, fields(block, 1, 4 * group, 4), MXFP4_LEVELS, scale)
        }
    }
}

/// Blocks of one type, end to end.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub kind: Type,
    pub blocks: &'a [u8],
}

impl View<'_> {
    /// All its values, with no instructions that a processor may lack.
    pub fn to_floats(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.blocks.len() / self.kind.block_bytes() * self.kind.block_len()];
        self.expand(Baseline, 0, &mut values);
        values
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, values: Range<usize>) {
        let end = values.end.next_multiple_of(self.kind.block_len());
        prefetch(&self.blocks[self.kind.bytes(values.start)..self.kind.bytes(end)]);
    }

    /// Fills `out` with the values from number `first` on.
    #[inline(always)]
    pub(super) fn expand(&self, simd: impl Simd, first: usize, out: &mut [f32]) {
        // With a constant type, the loop has no branch on it.
        macro_rules! specialized {
            ($($kind:ident),*) => {
                match self.kind {
                    $(Type::$kind => expand_as(simd, Type::$kind, self.blocks, first, out),)*
                }
            };
        }
        specialized!(Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4);
    }
}

#[inline(always)]
fn expand_as(simd: impl Simd, kind: Type, blocks: &[u8], mut first: usize, mut out: &mut [f32]) {
    while !out.is_empty() {
        let block = &blocks[first / kind.block_len() * kind.block_bytes()..][..kind.block_bytes()];
        let values = decode(simd, kind, block, first % kind.block_len() / LANES);
        let skipped = first % LANES;
        let (part, rest) = out.split_at_mut(out.len().min(LANES - skipped));
        match part.as_mut_array() {
            Some(whole) => *whole = values,
            None => part.copy_from_slice(&values[skipped..][..part.len()]),
        }
        first += part.len();
        out = rest;
    }
}
