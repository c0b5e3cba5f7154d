//! Passes over a tile of scores, which has a row for each key and a lane for each query.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::QUERY_BLOCK;
use super::panel_matrix::PanelMatrix;
use crate::Dropout;
use crate::cpu::lanes::{LANES, ROUNDER, tanh, update};
use crate::cpu::{Isa, Mat, Simd, with_simd};

/// A value for each query of a block.
pub type ByQuery<T> = [[T; LANES]; QUERY_BLOCK / LANES];

pub fn repeated<T: Copy>(value: T) -> ByQuery<T> {
    [[value; LANES]; QUERY_BLOCK / LANES]
}

/// The lanes past `count` get `spare`.
#[inline(always)]
pub fn by_query<T: Copy>(count: usize, spare: T, of_query: impl Fn(usize) -> T) -> ByQuery<T> {
    let mut all = repeated(spare);
    for (query, value) in all.as_flattened_mut()[..count].iter_mut().enumerate() {
        *value = of_query(query);
    }
    all
}

/// Makes each score `cap × tanh(score / cap)`, and `slopes` the derivatives.
pub fn cap(isa: Isa, scores: &mut PanelMatrix, cap: f32, slopes: &mut PanelMatrix) {
    slopes.reshape(scores.rows(), scores.cols());
    with_simd!(isa, |simd| {
        for (scores, slopes) in scores.lines_mut().iter_mut().zip(slopes.lines_mut()) {
            let mut bounded = scores.0;
            update(
                &mut bounded,
                #[inline(always)]
                |_, score| tanh(simd, score / cap),
            );
            update(&mut scores.0, |lane, _| cap * bounded[lane]);
            update(&mut slopes.0, |lane, _| 1.0 - bounded[lane] * bounded[lane]);
        }
    });
}

/// Multiplies each value by its counterpart in `factors`.
pub fn multiply(isa: Isa, values: &mut PanelMatrix, factors: &PanelMatrix) {
    isa.vectorize(
        #[inline(always)]
        || {
            for (values, factors) in values.panels_mut().zip(factors.panels()) {
                for (values, factors) in values.iter_mut().zip(factors) {
                    update(&mut values.0, |lane, value| value * factors.0[lane]);
                }
            }
        },
    );
}

/// Multiplies each query's column by its factor.
pub fn scale_queries(isa: Isa, values: &mut PanelMatrix, factors: &ByQuery<f32>) {
    isa.vectorize(
        #[inline(always)]
        || {
            for (panel, factors) in values.panels_mut().zip(*factors) {
                for line in panel {
                    update(&mut line.0, |lane, value| value * factors[lane]);
                }
            }
        },
    );
}

/// `bias` is [queries, keys].
pub fn add_bias(scores: &mut PanelMatrix, bias: Mat) {
    let pitch = scores.rows();
    let lines = scores.lines_mut();
    for query in 0..bias.rows() {
        for (line, bias) in lines[query / LANES * pitch..].iter_mut().zip(bias.row(query)) {
            line.0[query % LANES] += bias;
        }
    }
}

/// The positions that each query of a block sees.
pub struct Mask {
    starts: ByQuery<u32>,
    lens: ByQuery<u32>,
}

impl Mask {
    pub fn new(queries: usize, visible: impl Fn(usize) -> Range<usize>) -> Self {
        Self {
            starts: by_query(queries, 0, |query| visible(query).start as u32),
            lens: by_query(queries, 0, |query| visible(query).len() as u32),
        }
    }

    /// Makes the hidden scores minus infinity. The tile's first key is at `first_position`.
    pub fn apply(&self, isa: Isa, scores: &mut PanelMatrix, first_position: usize) {
        isa.vectorize(
            #[inline(always)]
            || {
                for ((panel, starts), lens) in scores.panels_mut().zip(self.starts).zip(self.lens) {
                    for (line, position) in panel.iter_mut().zip(first_position as u32..) {
                        let is_seen = |lane: usize| position.wrapping_sub(starts[lane]) < lens[lane];
                        update(
                            &mut line.0,
                            |lane, score| if is_seen(lane) { score } else { f32::NEG_INFINITY },
                        );
                    }
                }
            },
        );
    }
}

/// One head's dropout for a block of queries.
pub struct BlockDropout<'a> {
    dropout: Dropout<'a>,
    keys: ByQuery<u32>,
}

impl<'a> BlockDropout<'a> {
    pub fn new(dropout: Dropout<'a>, tokens: Range<usize>) -> Self {
        Self { dropout, keys: by_query(tokens.len(), 0, |query| dropout.key(tokens.start + query)) }
    }

    pub fn apply(&self, isa: Isa, weights: &mut PanelMatrix, first_position: usize) {
        let factor = self.dropout.factor_by_key();
        isa.vectorize(
            #[inline(always)]
            || {
                for (panel, keys) in weights.panels_mut().zip(self.keys) {
                    for (line, position) in panel.iter_mut().zip(first_position..) {
                        update(
                            &mut line.0,
                            #[inline(always)]
                            |lane, weight| weight * factor(keys[lane], position),
                        );
                    }
                }
            },
        );
    }
}

/// Each query's softmax over the keys seen so far.
pub struct RunningSoftmax {
    peaks: ByQuery<f32>,
    /// Σ e^(score - peak)
    sums: ByQuery<f32>,
}

impl RunningSoftmax {
    pub fn new() -> Self {
        // The peaks are finite, so that a query with no visible key yet has weights of 0, and not NaN.
        Self { peaks: repeated(f32::MIN), sums: repeated(0.0) }
    }

    /// A softmax that has seen one key, whose score is `sink` for every query.
    pub fn after_sink(sink: f32) -> Self {
        Self { peaks: repeated(sink), sums: repeated(1.0) }
    }

    /// Turns `scores` into weights, and returns the factors by which the earlier weights have shrunk.
    pub fn absorb(&mut self, isa: Isa, scores: &mut PanelMatrix) -> ByQuery<f32> {
        let mut shrinks = repeated(1.0);
        with_simd!(isa, |simd| {
            for (index, panel) in scores.panels_mut().enumerate() {
                let earlier = self.peaks[index];
                // There are two peaks, so that one comparison need not wait for the last.
                let mut halves = [earlier; 2];
                for lines in panel.as_chunks::<2>().0 {
                    for (peaks, line) in halves.iter_mut().zip(lines) {
                        update(peaks, |lane, peak| larger(line.0[lane], peak));
                    }
                }
                let [mut peaks, other] = halves;
                update(&mut peaks, |lane, peak| larger(other[lane], peak));

                let mut sums = [0.0; LANES];
                for line in panel {
                    weigh(simd, &mut line.0, peaks);
                    update(&mut sums, |lane, sum| sum + line.0[lane]);
                }
                let mut shrink = earlier;
                weigh(simd, &mut shrink, peaks);
                update(&mut self.sums[index], |lane, sum| sum * shrink[lane] + sums[lane]);
                self.peaks[index] = peaks;
                shrinks[index] = shrink;
            }
        });
        shrinks
    }

    /// The factors that make each query's weights add up to 1.
    pub fn normalizers(&self, queries: usize) -> ByQuery<f32> {
        by_query(queries, 0.0, |query| self.sums.as_flattened()[query].recip())
    }

    /// The logarithm of the softmax's denominator.
    pub fn log_sum(&self, query: usize) -> f32 {
        self.peaks.as_flattened()[query] + self.sums.as_flattened()[query].ln()
    }
}

#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// `e^x` for an `x` of at most 0, in two thirds of the general function's instructions. Its error is 3e-7 near 0,
/// and grows only as the weight vanishes.
#[inline(always)]
#[expect(clippy::approx_constant, reason = "a coefficient is near ln 2, but is not it")]
fn weight(simd: impl Simd, x: f32) -> f32 {
    /// Smaller weights become 0, which keeps slow subnormals out of later products.
    const FLOOR: f32 = -60.0;
    /// With it, the low bits of a rounded power are a float's exponent.
    const BIASED_ROUNDER: f32 = ROUNDER + 127.0;
    let rounded = simd.mul_add(x, LOG2_E, BIASED_ROUNDER);
    let rest = simd.mul_add(x, LOG2_E, BIASED_ROUNDER - rounded);
    // The minimax polynomial of 2^rest within ±1/2.
    let mut series = 0.001_326_472_7;
    for coefficient in [0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0] {
        series = simd.mul_add(series, rest, coefficient);
    }
    if x < FLOOR { 0.0 } else { series * f32::from_bits(rounded.to_bits() << 23) }
}

/// Makes each score `e^(score - shift)`.
#[inline(always)]
fn weigh(simd: impl Simd, scores: &mut [f32; LANES], shifts: [f32; LANES]) {
    update(
        scores,
        #[inline(always)]
        |lane, score| weight(simd, score - shifts[lane]),
    );
}

/// What the backward pass knows of each query's whole softmax.
pub struct FinishedSoftmax {
    pub log_sums: ByQuery<f32>,
    /// The mean of the weights' gradients, by weight. It equals `out · d_out`.
    pub means: ByQuery<f32>,
}

impl FinishedSoftmax {
    /// Turns `scores` into weights, and the weights' `gradients` into those of the scores.
    pub fn backward(&self, isa: Isa, scores: &mut PanelMatrix, gradients: &mut PanelMatrix) {
        with_simd!(isa, |simd| {
            for (index, (scores, gradients)) in scores.panels_mut().zip(gradients.panels_mut()).enumerate() {
                let log_sums = self.log_sums[index];
                let means = self.means[index];
                for (scores, gradients) in scores.iter_mut().zip(gradients) {
                    let mut weights = scores.0;
                    weigh(simd, &mut weights, log_sums);
                    scores.0 = weights;
                    update(&mut gradients.0, |lane, gradient| (gradient - means[lane]) * weights[lane]);
                }
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_follow_the_standard_library() {
        for isa in Isa::available() {
            let weight = |x| with_simd!(isa, |simd| weight(simd, x));
            for x in (-6000..=1).map(|hundredths| hundredths as f32 / 100.0) {
                let want = f64::from(x).exp();
                // Rounding `x` itself moves the result by this share.
                let tolerance = 3e-7 + f64::from(x.abs() * f32::EPSILON);
                assert!((f64::from(weight(x)) - want).abs() <= tolerance * want, "e^{x} on {isa:?}");
            }
            assert_eq!(weight(0.0), 1.0);
            assert_eq!(weight(f32::NEG_INFINITY), 0.0);
            assert!(weight(f32::NAN).is_nan());
        }
    }
}
