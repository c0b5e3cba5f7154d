//! Blockwise 8-bit codes on a decimal floating scale, for AdamW's moments and for double quantization.

use std::sync::LazyLock;

use super::midpoints;
use crate::cpu::abs_max;

/// Values that share one f32 scale, their largest magnitude.
pub const BLOCK: usize = 256;

/// For values of either sign.
pub static SIGNED: LazyLock<Codebook> = LazyLock::new(|| Codebook::new(true));
/// Twice as fine, for values that are never negative.
pub static UNSIGNED: LazyLock<Codebook> = LazyLock::new(|| Codebook::new(false));

pub struct Codebook {
    /// Ascending, within [-1, 1].
    pub levels: [f32; 256],
    /// The largest value that each code stands for.
    pub upper_bounds: [f32; 256],
    /// For a float's top 16 bits, the lowest code that it can have. It replaces a binary search.
    lowest_codes: Vec<u8>,
}

impl Codebook {
    fn new(signed: bool) -> Self {
        let mut levels = vec![0.0, 1.0];
        for decade in 0..7 {
            let count: usize = 1 << (decade + i32::from(!signed));
            // As `torch.linspace(0.1, 1, count + 1)` rounds them, so that the levels are equal to the bit.
            let step = (1.0 - 0.1f32) / count as f32;
            let edge = |at: usize| match at < count.div_ceil(2) {
                true => step.mul_add(at as f32, 0.1),
                false => step.mul_add(-((count - at) as f32), 1.0),
            };
            let edges: Vec<f32> = (0..=count).map(edge).collect();
            for level in midpoints(&edges).map(|middle| 10f64.powi(decade - 6) as f32 * middle) {
                levels.push(level);
                levels.extend(signed.then_some(-level));
            }
        }
        levels.sort_by(f32::total_cmp);
        let mut upper_bounds = [f32::INFINITY; 256];
        upper_bounds.iter_mut().zip(midpoints(&levels)).for_each(|(bound, middle)| *bound = middle);
        let lowest_code = |top: u32| {
            let lowest = f32::from_bits(top << 16).min(f32::from_bits(top << 16 | 0xffff));
            upper_bounds.partition_point(|bound| *bound < lowest) as u8
        };
        let lowest_codes = (0..1 << 16).map(lowest_code).collect();
        Self { levels: std::array::from_fn(|code| levels[code]), upper_bounds, lowest_codes }
    }

    /// Ties go to the lower level.
    #[inline]
    fn nearest(&self, value: f32) -> u8 {
        // Levels are far enough apart that floats with equal top bits span two codes at most.
        let code = self.lowest_codes[(value.to_bits() >> 16) as usize];
        code + u8::from(value > self.upper_bounds[usize::from(code)])
    }

    /// Codes one block, and returns its scale.
    pub fn encode(&self, values: &[f32], codes: &mut [u8]) -> f32 {
        let peak = abs_max(values);
        let divisor = if peak > 0.0 { peak } else { 1.0 };
        codes.iter_mut().zip(values).for_each(|(code, value)| *code = self.nearest(value / divisor));
        peak
    }

    pub fn decode(&self, codes: &[u8], peak: f32, values: &mut [f32]) {
        values
            .iter_mut()
            .zip(codes)
            .for_each(|(value, code)| *value = self.levels[usize::from(*code)] * peak);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_agrees_with_a_search_at_both_ends_of_every_entry() {
        for book in [&*SIGNED, &*UNSIGNED] {
            let ends = (0..1u32 << 16).flat_map(|top| [top << 16, top << 16 | 0xffff]).map(f32::from_bits);
            for value in ends.chain(book.upper_bounds).filter(|value| value.abs() <= 1.0) {
                let want = midpoints(&book.levels).filter(|middle| value > *middle).count();
                assert_eq!(usize::from(book.nearest(value)), want, "{value}");
            }
        }
    }
}
