//! The chunked kernel against a scalar twin in f64 that takes a token at a time.

use super::*;
use crate::testing::{assert_close, noise, on_threads};
use crate::{Runs, Segment};

const KEY_DIM: usize = 5;
const VALUE_DIM: usize = 18;
/// The columns of the queries, the keys, the values, `a` and `b`, for two key heads and four value heads.
const WIDTHS: [usize; 5] = [2 * KEY_DIM, 2 * KEY_DIM, 4 * VALUE_DIM, 4, 4];
const RATES: [f32; 4] = [0.01, 0.3, 16.0, 1.0];
const BIASES: [f32; 4] = [0.0, -1.0, 2.0, 1.0];

/// A row whose length crosses chunks, branches from inside it and from its end, and rows of their own.
fn segments() -> Vec<Segment> {
    let root = 2 * CHUNK + 1;
    let mut segments: Vec<Segment> = Vec::new();
    for (len, parent) in [(root, 0), (CHUNK, 3), (2, root), (1, 0), (CHUNK - 1, 0)] {
        let start = segments.last().map_or(0, |segment| segment.queries.end);
        segments.push(Segment { queries: start..start + len, keys: start..start + len, parent: 0..parent });
    }
    segments
}

fn twin(segments: &[Segment], inputs: &[Vec<f64>; 5]) -> Vec<f64> {
    let [q, k, v, a, b] = inputs;
    let mut out = vec![0.0; v.len()];
    for (segment, head) in segments.iter().flat_map(|segment| (0..4).map(move |head| (segment, head))) {
        let mut state = [[0.0; KEY_DIM]; VALUE_DIM];
        for token in segment.context() {
            let step = (a[token * 4 + head] + f64::from(BIASES[head])).exp().ln_1p();
            let alpha = (-f64::from(RATES[head]) * step).exp();
            let beta = 1.0 / (1.0 + (-b[token * 4 + head]).exp());
            let [query, key] = [q, k].map(|all| &all[(token * 2 + head / 2) * KEY_DIM..][..KEY_DIM]);
            for (column, at) in state.iter_mut().zip((token * 4 + head) * VALUE_DIM..) {
                let read =
                    |column: &[f64], by: &[f64]| column.iter().zip(by).map(|(a, b)| a * b).sum::<f64>();
                let update = beta * (v[at] - alpha * read(column, key));
                for (value, key) in column.iter_mut().zip(key) {
                    *value = alpha * *value + key * update;
                }
                out[at] = read(column, query);
            }
        }
    }
    out
}

fn matrix(values: &[f32], width: usize) -> Mat<'_> {
    Mat::new(values, values.len() / width, width)
}

/// The output, and the gradient of each input.
fn run(isa: Isa, segments: &[Segment], inputs: &[Vec<f32>; 5], d_out: &[f32]) -> (Vec<f32>, [Vec<f32>; 5]) {
    let runs = &Runs::of(segments);
    let spec = DeltaRule {
        runs,
        key_heads: 2,
        value_heads: 4,
        key_dim: KEY_DIM,
        value_dim: VALUE_DIM,
        rates: &RATES,
        biases: &BIASES,
    };
    let [q, k, v, a, b] = std::array::from_fn(|index| matrix(&inputs[index], WIDTHS[index]));
    let mats = Inputs { q, k, v, a, b };
    let mut out = vec![f32::NAN; d_out.len()];
    let mut states = vec![f32::NAN; runs.slots() * 4 * spec.state_len()];
    let slots = MatMut::new(&mut states, runs.slots(), 4 * spec.state_len());
    forward(isa, &spec, mats, MatMut::new(&mut out, runs.tokens(), WIDTHS[2]), slots);

    let mut gradients = inputs.each_ref().map(|input| vec![f32::NAN; input.len()]);
    let [dq, dk, dv, da, db] = gradients.each_mut().map(|values| {
        let width = values.len() / runs.tokens();
        MatMut::new(values, runs.tokens(), width)
    });
    let known = [matrix(&states, 4 * spec.state_len()), matrix(d_out, WIDTHS[2])];
    backward(isa, &spec, mats, known, Gradients { dq, dk, dv, da, db });
    (out, gradients)
}

#[test]
fn outputs_and_gradients_match_the_twin_on_any_number_of_threads() {
    let segments = segments();
    let tokens = segments[segments.len() - 1].queries.end;
    let inputs: [Vec<f32>; 5] = std::array::from_fn(|index| {
        // Keys are of about unit length, as in the models.
        let scale = if index == 1 { 0.6 } else { 1.0 };
        noise(index as u64, tokens * WIDTHS[index]).iter().map(|value| value * scale).collect()
    });
    let wide = inputs.each_ref().map(|input| Vec::from_iter(input.iter().copied().map(f64::from)));
    let d_out = noise(9, tokens * WIDTHS[2]);
    let want = Vec::from_iter(twin(&segments, &wide).into_iter().map(|value| value as f32));
    let loss_with = |index: usize, at: usize, shift: f64| -> f64 {
        let mut shifted = wide.clone();
        shifted[index][at] += shift;
        twin(&segments, &shifted).iter().zip(&d_out).map(|(out, weight)| out * f64::from(*weight)).sum()
    };
    let sampled = |index: usize| (0..inputs[index].len()).step_by((inputs[index].len() / 60) | 1);
    let slopes: [Vec<f32>; 5] = std::array::from_fn(|index| {
        let slope = |at| ((loss_with(index, at, 1e-5) - loss_with(index, at, -1e-5)) / 2e-5) as f32;
        sampled(index).map(slope).collect()
    });
    for isa in Isa::available() {
        let (out, gradients) = on_threads(3, || run(isa, &segments, &inputs, &d_out));
        assert_close(&out, &want, 3e-6);
        for (index, want) in slopes.iter().enumerate() {
            assert_close(&Vec::from_iter(sampled(index).map(|at| gradients[index][at])), want, 2e-5);
        }
        assert_eq!(on_threads(1, || run(isa, &segments, &inputs, &d_out)), (out, gradients));
    }
}
