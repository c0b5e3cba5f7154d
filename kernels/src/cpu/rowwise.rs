//! Kernels that treat each token's row by itself.

use super::lanes::{dot, exp, exp_in_place, max, sum_by, sum_pairs, tanh};
use super::threads::share;
use super::{Isa, Mat, MatMut, Simd, with_simd};
use crate::{Dropout, Norm};

/// Less work than this is not worth handing to another thread.
const MIN_TASK_VALUES: usize = 8192;

pub(super) fn rows_a_task(cols: usize) -> usize {
    MIN_TASK_VALUES.div_ceil(cols.max(1))
}

/// Runs `fill(row number, row)` for each row of `out`, vectorized.
pub(super) fn fill_rows(isa: Isa, out: &mut [f32], cols: usize, fill: impl Fn(usize, &mut [f32]) + Sync) {
    let (cols, rows) = (cols.max(1), rows_a_task(cols));
    share(out.chunks_mut(rows * cols).enumerate(), |(task, out)| {
        for (out, row) in out.chunks_mut(cols).zip(task * rows..) {
            isa.vectorize(
                #[inline(always)]
                || fill(row, out),
            );
        }
    });
}

pub fn add(isa: Isa, out: &mut [f32], a: Mat, b: Mat) {
    fill_rows(
        isa,
        out,
        a.cols(),
        #[inline(always)]
        |row, out| {
            for ((out, a), b) in out.iter_mut().zip(a.row(row)).zip(b.row(row)) {
                *out = a + b;
            }
        },
    );
}

/// Multiplies each row by its factor.
pub fn scale_rows(isa: Isa, out: &mut [f32], x: Mat, factors: &[f32]) {
    fill_rows(
        isa,
        out,
        x.cols(),
        #[inline(always)]
        |row, out| {
            for (out, x) in out.iter_mut().zip(x.row(row)) {
                *out = x * factors[row];
            }
        },
    );
}

/// The dot product of each row of `a` with that of `b`.
pub fn dot_rows(isa: Isa, out: &mut [f32], a: Mat, b: Mat) {
    let rows = rows_a_task(a.cols());
    share(out.chunks_mut(rows).enumerate(), |(task, out)| {
        for (out, row) in out.iter_mut().zip(task * rows..) {
            *out = isa.vectorize(
                #[inline(always)]
                || dot(a.row(row), b.row(row)),
            );
        }
    });
}

/// Lays the rows of the `parts` side by side.
pub fn join_columns(isa: Isa, out: &mut [f32], parts: &[Mat]) {
    fill_rows(isa, out, parts.iter().map(Mat::cols).sum(), |row, out| {
        let mut first = 0;
        for part in parts {
            out[first..][..part.cols()].copy_from_slice(part.row(row));
            first += part.cols();
        }
    });
}

pub fn dropout(isa: Isa, out: &mut [f32], x: Mat, dropout: Dropout) {
    fill_rows(
        isa,
        out,
        x.cols(),
        #[inline(always)]
        |row, out| {
            let factor = dropout.factors(row);
            for (channel, (out, x)) in out.iter_mut().zip(x.row(row)).enumerate() {
                *out = x * factor(channel);
            }
        },
    );
}

/// The mean and the scale by which a row is normalized as `(x - mean) × scale`.
#[inline(always)]
fn spread(x: &[f32], norm: Norm) -> (f32, f32) {
    let mean = if norm.centred { sum_by(x, |x| x) / x.len() as f32 } else { 0.0 };
    (mean, 1.0 / (sum_by(x, |x| (x - mean) * (x - mean)) / x.len() as f32 + norm.epsilon).sqrt())
}

pub fn normalize(isa: Isa, out: &mut [f32], x: Mat, weight: &[f32], bias: Option<&[f32]>, norm: Norm) {
    fill_rows(
        isa,
        out,
        x.cols(),
        #[inline(always)]
        |row, out| {
            let (mean, scale) = spread(x.row(row), norm);
            for ((out, x), weight) in out.iter_mut().zip(x.row(row)).zip(weight) {
                *out = (x - mean) * scale * weight;
            }
            out.iter_mut().zip(bias.unwrap_or_default()).for_each(|(out, bias)| *out += bias);
        },
    );
}

pub fn normalize_backward(isa: Isa, dx: &mut [f32], dy: Mat, x: Mat, weight: &[f32], norm: Norm) {
    fill_rows(
        isa,
        dx,
        x.cols(),
        #[inline(always)]
        |row, dx| {
            let x = x.row(row);
            for ((dx, dy), weight) in dx.iter_mut().zip(dy.row(row)).zip(weight) {
                *dx = dy * weight;
            }
            let (mean, scale) = spread(x, norm);
            let along_ones = if norm.centred { sum_by(dx, |dx| dx) / x.len() as f32 } else { 0.0 };
            let along_x = sum_pairs(dx, x, |dx, x| dx * (x - mean)) * scale * scale / x.len() as f32;
            for (dx, x) in dx.iter_mut().zip(x) {
                *dx = (*dx - along_ones - (x - mean) * along_x) * scale;
            }
        },
    );
}

/// Turns channels `i` and `i + half` of each head by a token's angles; `cos` and `sin` are [tokens, half].
/// A head's further channels stay as they are. A `direction` of -1 turns them back, which is the backward pass.
pub fn rotate(isa: Isa, out: &mut [f32], x: Mat, [cos, sin]: [Mat; 2], head_dim: usize, direction: f32) {
    let half = cos.cols();
    fill_rows(
        isa,
        out,
        x.cols(),
        #[inline(always)]
        |row, out| {
            let (cos, sin) = (&cos.row(row)[..half], &sin.row(row)[..half]);
            for (out, x) in out.chunks_exact_mut(head_dim).zip(x.row(row).chunks_exact(head_dim)) {
                let (out, out_rest) = out.split_at_mut(2 * half);
                let (x, rest) = x.split_at(2 * half);
                if !rest.is_empty() {
                    out_rest.copy_from_slice(rest);
                }
                let ((out_low, out_high), (low, high)) = (out.split_at_mut(half), x.split_at(half));
                for i in 0..half {
                    out_low[i] = low[i] * cos[i] - high[i] * sin[i] * direction;
                    out_high[i] = high[i] * cos[i] + low[i] * sin[i] * direction;
                }
            }
        },
    );
}

/// One token's softmax over the part of the vocabulary seen so far.
#[derive(Debug, Clone, Copy)]
pub struct RunningSoftmax {
    target: usize,
    /// Logits become `cap × tanh(logit / cap)`.
    cap: Option<f32>,
    target_logit: f32,
    peak: f32,
    /// Σ e^(logit - peak) over all but the target. Kept apart, 1 - p stays exact as p nears 1.
    others: f32,
}

impl RunningSoftmax {
    pub fn new(target: usize, cap: Option<f32>) -> Self {
        Self { target, cap, target_logit: f32::NAN, peak: f32::MIN, others: 0.0 }
    }

    /// Takes in the logits of the vocabulary from `first` on, and leaves their weights in `others`.
    /// Returns the factor by which earlier weights have shrunk.
    #[inline(always)]
    fn absorb(&mut self, simd: impl Simd, logits: &mut [f32], first: usize) -> f32 {
        let mut slopes = Vec::new();
        if let Some(cap) = self.cap {
            slopes.resize(logits.len(), 0.0);
            for (logit, slope) in logits.iter_mut().zip(&mut slopes) {
                let bounded = tanh(simd, *logit / cap);
                (*logit, *slope) = (cap * bounded, 1.0 - bounded * bounded);
            }
        }
        let peak = max(logits).max(self.peak);
        if let Some(logit) = self.target.checked_sub(first).and_then(|at| logits.get_mut(at)) {
            self.target_logit = std::mem::replace(logit, f32::NEG_INFINITY);
        }
        let shrink = exp(simd, self.peak - peak);
        (self.peak, self.others) = (peak, self.others * shrink + exp_in_place(simd, logits, peak));
        logits.iter_mut().zip(slopes).for_each(|(weight, slope)| *weight *= slope);
        shrink
    }

    fn total(&self) -> f64 {
        f64::from(self.others) + f64::from(self.target_logit - self.peak).exp()
    }

    pub fn log_prob(&self) -> f32 {
        (f64::from(self.target_logit - self.peak) - self.total().ln()) as f32
    }

    /// Turns `mean`, the other tokens' rows of the head summed by weight, into the gradient of
    /// `log_prob` by the hidden state.
    pub fn finish_gradient(&self, mean: &mut [f32], target_row: &[f32]) {
        let normalize = self.total().recip() as f32;
        let own = self.others * self.cap.map_or(1.0, |cap| 1.0 - (self.target_logit / cap).powi(2));
        for (mean, target) in mean.iter_mut().zip(target_row) {
            *mean = (own * target - *mean) * normalize;
        }
    }
}

/// Turns `logits` [tokens, part of the vocabulary from `first`] into softmax weights, and rescales
/// `means` [tokens, any width] to match them.
pub fn absorb_logits(
    isa: Isa,
    states: &mut [RunningSoftmax],
    logits: &mut [f32],
    first: usize,
    means: &mut [f32],
) {
    let [width, channels] = [logits.len(), means.len()].map(|len| len / states.len().max(1));
    let (rows, mut means) = (rows_a_task(width), MatMut::new(means, states.len(), channels));
    let tasks = states.chunks_mut(rows).zip(logits.chunks_mut(rows * width.max(1)));
    share(
        tasks.map(|(states, logits)| (means.take_rows(states.len()), states, logits)),
        |(mut means, states, logits)| {
            for (row, (state, logits)) in states.iter_mut().zip(logits.chunks_mut(width)).enumerate() {
                let shrink = with_simd!(isa, |simd| state.absorb(simd, logits, first));
                if shrink != 1.0 {
                    means.row(row).iter_mut().for_each(|value| *value *= shrink);
                }
            }
        },
    );
}
