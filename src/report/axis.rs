//! An axis that suits its values, even if they are all the same or span many powers of ten.

use std::ops::Range;

use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint, Ranged};

/// Beyond this, the width of a range could overflow.
const LARGEST: f64 = 1e300;
const MOST_TICKS: usize = 7;
/// Even steps crowd together at the top of a log scale.
const MOST_UNEVEN_TICKS: usize = 5;
/// A share of the values' size within which they count as constant.
const FLAT: f64 = 1e-5;

pub fn can_place(value: f64) -> bool {
    value.abs() < LARGEST
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Scale {
    /// Whole numbers.
    #[default]
    Count,
    Linear,
    FromZero,
    /// Logarithmic, if the largest value is over this many times the smallest, and that is positive.
    LogBeyond(f64),
}

#[derive(Clone)]
pub struct Axis {
    low: f64,
    high: f64,
    pub is_log: bool,
    is_whole: bool,
}

impl Axis {
    pub fn over(values: impl Iterator<Item = f64> + Clone, scale: Scale) -> Self {
        let ends = values.clone().reduce(f64::min).zip(values.reduce(f64::max));
        let (low, high) = ends.unwrap_or((0.0, 1.0));
        if matches!(scale, Scale::LogBeyond(ratio) if low > 1.0 / LARGEST && high > ratio * low) {
            let margin = ((high.ln() - low.ln()) * 0.05).exp().min(10.0);
            return Self { low: low / margin, high: high * margin, is_log: true, is_whole: false };
        }
        let (low, size) =
            (if scale == Scale::FromZero { low.min(0.0) } else { low }, low.abs().max(high.abs()));
        let margin = match scale {
            Scale::Count if low == high => 1.0,
            Scale::Count => 0.0,
            _ if size < f64::EPSILON => 1.0,
            _ if high - low <= FLAT * size => 0.1 * size,
            _ => 0.06 * (high - low),
        };
        // No margin suggests negative values where there are none.
        let floor = if low >= 0.0 { 0.0 } else { f64::MIN };
        Self {
            low: (low - margin).max(floor),
            high: high + margin,
            is_log: false,
            is_whole: scale == Scale::Count,
        }
    }

    fn ticks(&self) -> Vec<f64> {
        let multiples = |factors: &[f64]| -> Vec<f64> {
            let powers = self.low.log10().floor() as i32..=self.high.log10().ceil() as i32;
            let all = powers.flat_map(|power| factors.iter().map(move |factor| factor * 10f64.powi(power)));
            all.filter(|tick| (self.low..=self.high).contains(tick)).collect()
        };
        if self.is_log && self.high > 5.0 * self.low {
            let fine = [&[1.0, 2.0, 5.0][..], &[1.0, 3.0]].map(multiples);
            let ticks = fine.into_iter().find(|ticks| ticks.len() <= MOST_TICKS).unwrap_or(multiples(&[1.0]));
            return ticks.iter().copied().step_by(ticks.len().div_ceil(MOST_TICKS).max(1)).collect();
        }
        // Not plotters' own: it drops the last tick of some ranges, and finds none in extreme ones.
        let most = if self.is_log { MOST_UNEVEN_TICKS } else { MOST_TICKS };
        let least = (self.high - self.low) / most as f64;
        let unit = 10f64.powi(least.log10().floor() as i32);
        let step = unit * [1.0, 2.0, 5.0].into_iter().find(|factor| factor * unit > least).unwrap_or(10.0);
        let step = if self.is_whole { step.max(1.0) } else { step };
        let counts = (self.low / step).ceil() as i64..=(self.high / step).floor() as i64;
        counts.map(|count| count as f64 * step).collect()
    }
}

impl Ranged for Axis {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (first, last): (i32, i32)) -> i32 {
        let [value, low, high] =
            [*value, self.low, self.high].map(|one| if self.is_log { one.ln() } else { one });
        first + (f64::from(last - first) * ((value - low) / (high - low))).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.weight().allow_light_points() { Vec::new() } else { self.ticks() }
    }

    fn range(&self) -> Range<f64> {
        self.low..self.high
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::numbers::tick;

    #[test]
    fn ticks_are_round_and_reach_both_ends() {
        let labels = |ends: [f64; 2], scale| {
            Axis::over(ends.into_iter(), scale).ticks().into_iter().map(tick).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(labels([4.85, 6.01], Scale::Linear), "4.8 5 5.2 5.4 5.6 5.8 6");
        assert_eq!(labels([1.0, 3.0], Scale::Count), "1 2 3");
    }

    #[test]
    fn any_values_lie_on_their_axis_between_distinct_ticks() {
        let values =
            [0.0, 1e-310, 1e-20, 2e-4, 0.69, 0.690_000_000_000_1, 0.6901, 1.0, 3.0, 80.0, 1e12, 9e299];
        let values = values.into_iter().flat_map(|value| [value, -value]);
        for pair in values.clone().flat_map(|one| values.clone().map(move |other| [one, other])) {
            for scale in [Scale::Linear, Scale::FromZero, Scale::LogBeyond(2.0)] {
                let axis = Axis::over(pair.into_iter(), scale);
                let (ticks, place) = (axis.ticks(), |value: &f64| axis.map(value, (0, 1000)));
                assert!(
                    pair.iter().chain(&ticks).all(|value| (0..=1000).contains(&place(value))),
                    "{pair:?}"
                );
                assert!((2..=MOST_TICKS + 1).contains(&ticks.len()), "{pair:?}: {ticks:?}");
                let differ = |two: &[f64]| tick(two[0]) != tick(two[1]) && place(&two[0]) < place(&two[1]);
                assert!(ticks.windows(2).all(differ), "{pair:?}: {ticks:?}");
            }
        }
    }
}
