//! The scores of a block of queries: a row for each key, and a lane for each query.
//!
//! Laid out so, a softmax needs no sum across lanes, and a matmul packs only the block's queries.

use std::ops::Range;

use crate::Dropout;
use crate::cpu::lanes::{LANES, exp};
use crate::cpu::matrix::MatBuffer;
use crate::cpu::{Mat, MatMut};

const MAX_LINES: usize = 3;
/// It fits one AVX-512 tile. A larger block would compute more scores that the causal mask hides.
pub const QUERY_BLOCK: usize = MAX_LINES * LANES;

type Lanes<T> = [T; LANES];
type ByQuery<T> = [Lanes<T>; MAX_LINES];

#[derive(Default)]
pub struct Scores {
    buffer: MatBuffer,
    queries: usize,
    /// Of the keys, in their segment's context.
    positions: Range<usize>,
}

impl Scores {
    /// To be filled, in whole lines: the lanes past `queries` take any finite values.
    pub fn reshape(&mut self, queries: usize, positions: Range<usize>) -> MatMut<'_> {
        (self.queries, self.positions) = (queries, positions);
        self.buffer.reshape(self.positions.len(), queries.next_multiple_of(LANES))
    }

    /// [keys, queries]
    pub fn mat(&self) -> Mat<'_> {
        self.buffer.mat().slice(0..self.positions.len(), 0..self.queries)
    }

    #[inline(always)]
    pub fn values_mut(&mut self) -> &mut [f32] {
        self.buffer.values_mut()
    }

    /// Each key's position and lines.
    #[inline(always)]
    fn rows(&mut self) -> impl Iterator<Item = (usize, &mut [Lanes<f32>])> {
        let lines = self.buffer.values_mut().as_chunks_mut().0;
        self.positions.clone().zip(lines.chunks_exact_mut(self.queries.div_ceil(LANES)))
    }

    /// The spare lanes repeat the last query.
    #[inline(always)]
    fn by_query(&self, of_query: impl Fn(usize) -> u32) -> ByQuery<u32> {
        let mut all = [[of_query(self.queries - 1); LANES]; MAX_LINES];
        (0..self.queries).for_each(|query| all.as_flattened_mut()[query] = of_query(query));
        all
    }

    /// Makes each score `cap × tanh(score / cap)`, and `slopes` the derivatives, laid out alike.
    pub fn cap(&mut self, cap: f32, slopes: &mut Vec<f32>) {
        let (queries, width) = (self.queries, self.queries.next_multiple_of(LANES));
        let scores = self.values_mut();
        slopes.resize(scores.len(), 0.0);
        for (scores, slopes) in scores.chunks_mut(width).zip(slopes.chunks_mut(width)) {
            for (score, slope) in scores[..queries].iter_mut().zip(slopes) {
                let bounded = (*score / cap).tanh();
                (*score, *slope) = (cap * bounded, 1.0 - bounded * bounded);
            }
        }
    }

    /// `bias` is [queries, the whole context].
    pub fn add(&mut self, bias: Mat) {
        for (position, lines) in self.rows() {
            for (score, query) in lines.as_flattened_mut().iter_mut().zip(0..bias.rows()) {
                *score += bias.row(query)[position];
            }
        }
    }

    /// Over the positions that are `visible` to each query; the others become 0.
    #[inline(always)]
    pub fn softmax(&mut self, visible: impl Fn(usize) -> Range<usize>) {
        let starts = self.by_query(|query| visible(query).start as u32);
        let lens = self.by_query(|query| visible(query).len() as u32);
        let (mut peaks, mut sums) = ([[f32::NEG_INFINITY; LANES]; MAX_LINES], ByQuery::<f32>::default());
        for (position, lines) in self.rows() {
            for (at, (line, peaks)) in lines.iter_mut().zip(&mut peaks).enumerate() {
                let is_seen = |lane: usize| (position as u32).wrapping_sub(starts[at][lane]) < lens[at][lane];
                update(line, |lane, score| if is_seen(lane) { score } else { f32::NEG_INFINITY });
                update(peaks, |lane, peak| if line[lane] > peak { line[lane] } else { peak });
            }
        }
        for (_, lines) in self.rows() {
            for ((line, peaks), sums) in lines.iter_mut().zip(&peaks).zip(&mut sums) {
                update(
                    line,
                    #[inline(always)]
                    |lane, score| exp(score - peaks[lane]),
                );
                update(sums, |lane, sum| sum + line[lane]);
            }
        }
        sums.as_flattened_mut().iter_mut().for_each(|sum| *sum = sum.recip());
        for (_, lines) in self.rows() {
            for (line, factors) in lines.iter_mut().zip(&sums) {
                update(line, |lane, weight| weight * factors[lane]);
            }
        }
    }

    /// Turns the gradients of a softmax's `weights` into those of its scores.
    #[inline(always)]
    pub fn softmax_backward(&mut self, weights: &mut Self) {
        let mut means = ByQuery::<f32>::default();
        for ((_, lines), (_, weights)) in self.rows().zip(weights.rows()) {
            for ((line, weights), means) in lines.iter().zip(weights).zip(&mut means) {
                update(means, |lane, mean| mean + line[lane] * weights[lane]);
            }
        }
        for ((_, lines), (_, weights)) in self.rows().zip(weights.rows()) {
            for ((line, weights), means) in lines.iter_mut().zip(weights).zip(&means) {
                update(line, |lane, gradient| (gradient - means[lane]) * weights[lane]);
            }
        }
    }

    #[inline(always)]
    pub fn drop_out(&mut self, dropout: Dropout, first_token: usize) {
        let (keys, factor) =
            (self.by_query(|query| dropout.key(first_token + query)), dropout.factor_by_key());
        for (position, lines) in self.rows() {
            for (line, keys) in lines.iter_mut().zip(&keys) {
                update(
                    line,
                    #[inline(always)]
                    |lane, weight| weight * factor(keys[lane], position),
                );
            }
        }
    }
}

/// Every read comes before the one write, so that the compiler makes vectors of both.
#[inline(always)]
fn update(line: &mut Lanes<f32>, change: impl Fn(usize, f32) -> f32) {
    let mut changed = *line;
    for (lane, value) in changed.iter_mut().enumerate() {
        *value = change(lane, *value);
    }
    *line = changed;
}
