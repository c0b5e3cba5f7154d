//! Random numbers as pure functions of a key, so that a run repeats on any device and in any release.

use xxhash_rust::xxh3::xxh3_64;

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// Names one stream of random numbers. Streams of different keys are independent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Key(u64);

impl Key {
    pub fn new(seed: u64) -> Self {
        Self(0).with(seed)
    }

    /// The sub-stream numbered `index`, by SplitMix64's mixing function.
    pub fn with(self, index: u64) -> Self {
        let mut bits = self.0.wrapping_add(index.wrapping_add(1).wrapping_mul(GOLDEN_RATIO));
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(bits ^ (bits >> 31))
    }

    pub fn named(self, name: &str) -> Self {
        self.with(xxh3_64(name.as_bytes()))
    }

    pub fn bits(self) -> u64 {
        self.0
    }

    /// One value, uniform in [0, 1).
    pub fn fraction(self) -> f64 {
        (self.0 >> 11) as f64 / (1u64 << 53) as f64
    }

    /// `count` values, uniform in [-bound, bound).
    pub fn uniform(self, count: usize, bound: f32) -> Vec<f32> {
        let unit = |index| (self.with(index).0 >> 40) as f32 / (1 << 23) as f32 - 1.0;
        (0..count as u64).map(|index| unit(index) * bound).collect()
    }

    /// The numbers below `count`, in random order.
    pub fn permutation(self, count: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..count).collect();
        for last in (1..count).rev() {
            order.swap(last, (self.with(last as u64).0 % (last as u64 + 1)) as usize);
        }
        order
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streams_are_those_of_splitmix64() {
        // The generator's published first outputs for the state 0.
        let outputs = [0, 1, 2].map(|index| Key(0).with(index).bits());
        assert_eq!(outputs, [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4, 0x06c4_5d18_8009_454f]);
    }

    #[test]
    fn uniform_values_fill_their_range_evenly() {
        let values = Key::new(1).uniform(40_000, 2.0);
        for quarter in [-2.0, -1.0, 0.0, 1.0] {
            let count = values.iter().filter(|value| (quarter..quarter + 1.0).contains(*value)).count();
            assert!((9_700..10_300).contains(&count), "{count} from {quarter}");
        }
    }
}
