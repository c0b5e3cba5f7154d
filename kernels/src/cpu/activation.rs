//! Activations, with or without a gate.

use super::lanes::exp;
use super::rowwise::rows_a_task;
use super::threads::share;
use super::{Isa, Mat, Simd, with_simd};
use crate::Activation;

/// An activation at one point. Its value is `x × open`, and its derivative `slope`.
struct Opening {
    x: f32,
    open: f32,
    slope: f32,
}

#[inline(always)]
fn opening(simd: impl Simd, activation: Activation, x: f32) -> Opening {
    let swish = |x: f32, linear: f32, cubic: f32| {
        let open = 1.0 / (1.0 + exp(simd, -x * (linear + cubic * x * x)));
        Opening { x, open, slope: open + x * (open * (1.0 - open) * (linear + 3.0 * cubic * x * x)) }
    };
    match activation {
        Activation::Silu => swish(x, 1.0, 0.0),
        // (1 + tanh(u)) / 2 is the sigmoid of 2u.
        Activation::GeluTanh => swish(x, 1.595_769, 0.071_354_814),
        Activation::Sigmoid => {
            let open = swish(x, 1.0, 0.0).open;
            Opening { x: 1.0, open, slope: open * (1.0 - open) }
        }
        Activation::Identity => Opening { x, open: 1.0, slope: 1.0 },
        Activation::ClampedSwiglu => {
            let is_clamped = x > Activation::LIMIT;
            let within = swish(if is_clamped { Activation::LIMIT } else { x }, Activation::SLOPE, 0.0);
            Opening { slope: if is_clamped { 0.0 } else { within.slope }, ..within }
        }
        Activation::Gelu => {
            // The normal distribution's tail by Abramowitz and Stegun's 26.2.17, to 7.5e-8.
            let density = 0.398_942_3 * exp(simd, -0.5 * x * x);
            let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
            let mut series = 1.330_274_5;
            for coefficient in [-1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_54] {
                series = simd.mul_add(series, t, coefficient);
            }
            let tail = density * series * t;
            let open = if x < 0.0 { tail } else { 1.0 - tail };
            Opening { x, open, slope: open + x * density }
        }
    }
}

/// What the activated gate is multiplied by, and its derivative by `up`.
#[inline(always)]
fn factor_of(activation: Activation, up: f32) -> (f32, f32) {
    if activation != Activation::ClampedSwiglu {
        return (up, 1.0);
    }
    let is_clamped = up.abs() > Activation::LIMIT;
    if is_clamped { (Activation::LIMIT.copysign(up) + 1.0, 0.0) } else { (up + 1.0, 1.0) }
}

/// Runs `work` with a constant activation, so that its loops have no branch and vectorize.
#[inline(always)]
fn specialized(activation: Activation, mut work: impl FnMut(Activation)) {
    match activation {
        Activation::Silu => work(Activation::Silu),
        Activation::Gelu => work(Activation::Gelu),
        Activation::GeluTanh => work(Activation::GeluTanh),
        Activation::Sigmoid => work(Activation::Sigmoid),
        Activation::Identity => work(Activation::Identity),
        Activation::ClampedSwiglu => work(Activation::ClampedSwiglu),
    }
}

/// `out = activation(gate) × up`
pub fn activate(isa: Isa, out: &mut [f32], gate: Mat, up: Option<Mat>, activation: Activation) {
    let ones = vec![1.0; if up.is_none() { gate.cols() } else { 0 }];
    let cols = gate.cols().max(1);
    let rows = rows_a_task(cols);
    share(out.chunks_mut(rows * cols).enumerate(), |(task, out)| {
        for (out, row) in out.chunks_mut(cols).zip(task * rows..) {
            let inputs = [gate.row(row), up.map_or(&ones[..], |up| up.row(row))];
            with_simd!(isa, |simd| activate_row(simd, out, inputs, activation));
        }
    });
}

#[inline(always)]
fn activate_row(simd: impl Simd, out: &mut [f32], [gate, up]: [&[f32]; 2], activation: Activation) {
    specialized(
        activation,
        #[inline(always)]
        |activation| {
            for ((out, gate), up) in out.iter_mut().zip(gate).zip(up) {
                let Opening { x, open, .. } = opening(simd, activation, *gate);
                *out = x * open * factor_of(activation, *up).0;
            }
        },
    );
}

/// `d_up` is written even where there is no `up`.
pub fn activate_backward(
    isa: Isa,
    [d_gate, d_up]: [&mut [f32]; 2],
    [dy, gate]: [Mat; 2],
    up: Option<Mat>,
    activation: Activation,
) {
    let cols = dy.cols().max(1);
    let ones = if up.is_none() { vec![1.0; dy.cols()] } else { Vec::new() };
    let rows = rows_a_task(cols);
    let [d_gate, d_up] = [d_gate, d_up].map(|out| out.chunks_mut(rows * cols));
    share(d_gate.zip(d_up).enumerate(), |(task, (d_gate, d_up))| {
        for ((d_gate, d_up), row) in d_gate.chunks_mut(cols).zip(d_up.chunks_mut(cols)).zip(task * rows..) {
            let inputs = [dy.row(row), gate.row(row), up.map_or(&ones[..], |up| up.row(row))];
            with_simd!(isa, |simd| activate_row_backward(simd, d_gate, d_up, inputs, activation));
        }
    });
}

#[inline(always)]
fn activate_row_backward(
    simd: impl Simd,
    d_gate: &mut [f32],
    d_up: &mut [f32],
    [dy, gate, up]: [&[f32]; 3],
    activation: Activation,
) {
    specialized(
        activation,
        #[inline(always)]
        |activation| {
            let inputs = dy.iter().zip(gate).zip(up);
            for ((d_gate, d_up), ((dy, gate), up)) in d_gate.iter_mut().zip(&mut *d_up).zip(inputs) {
                let Opening { x, open, slope } = opening(simd, activation, *gate);
                let (factor, factor_slope) = factor_of(activation, *up);
                *d_up = dy * x * open * factor_slope;
                *d_gate = dy * factor * slope;
            }
        },
    );
}
