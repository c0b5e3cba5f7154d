use super::*;
use crate::Segment;
use crate::testing::{assert_close, edges, noise, on_threads};

/// The queries, the keys, the values and the output's gradient.
type Case = [Vec<f32>; 4];
/// The output, and the gradients of the queries, the keys and the values.
type Results = [Vec<f32>; 4];

fn tokens(spec: &Attention) -> usize {
    spec.segments.last().unwrap().queries.end
}

fn widths(spec: &Attention) -> [usize; 2] {
    [spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim]
}

fn random_case(spec: &Attention) -> Case {
    let [wide, narrow] = widths(spec);
    [(1, wide), (2, narrow), (3, narrow), (4, wide)].map(|(seed, width)| noise(seed, tokens(spec) * width))
}

/// The scalar twin, in f64.
fn twin(spec: &Attention, [q, k, v, d_out]: &Case) -> Results {
    let [wide, narrow] = widths(spec);
    let dim = spec.head_dim;
    let scale = f64::from(spec.scale);
    let dot = |a: &[f32], b: &[f32]| -> f64 { (0..dim).map(|at| f64::from(a[at]) * f64::from(b[at])).sum() };
    let add = |sums: &mut [f64], factor: f64, values: &[f32]| {
        for at in 0..dim {
            sums[at] += factor * f64::from(values[at]);
        }
    };
    let [mut out, mut dq, mut dk, mut dv] = [q, q, k, v].map(|like| vec![0.0; like.len()]);
    for segment in spec.segments {
        let context = Vec::from_iter(segment.context());
        for (query, position) in segment.queries.clone().zip(segment.parent.len()..) {
            for head in 0..spec.heads {
                let at = query * wide + head * dim;
                let key_channel = head / (spec.heads / spec.kv_heads) * dim;
                let seen = &context[spec.visible(position, context.len())];
                let keys = Vec::from_iter(seen.iter().map(|row| row * narrow + key_channel));
                let powers = Vec::from_iter(keys.iter().map(|key| (scale * dot(&q[at..], &k[*key..])).exp()));
                let total: f64 = powers.iter().sum();
                let weights = keys.iter().zip(&powers).map(|(key, power)| (*key, power / total));
                let mean: f64 =
                    weights.clone().map(|(key, weight)| weight * dot(&d_out[at..], &v[key..])).sum();
                for (key, weight) in weights {
                    let d_score = scale * weight * (dot(&d_out[at..], &v[key..]) - mean);
                    add(&mut out[at..], weight, &v[key..]);
                    add(&mut dq[at..], d_score, &k[key..]);
                    add(&mut dk[key..], d_score, &q[at..]);
                    add(&mut dv[key..], weight, &d_out[at..]);
                }
            }
        }
    }
    [out, dq, dk, dv].map(|all| all.into_iter().map(|value| value as f32).collect())
}

fn kernels(isa: Isa, integers: bool, spec: &Attention, [q, k, v, d_out]: &Case) -> Results {
    let [wide, narrow] = widths(spec);
    let rows = tokens(spec);
    let inputs =
        Inputs { q: Mat::new(q, rows, wide), k: Mat::new(k, rows, narrow), v: Mat::new(v, rows, narrow) };
    let [mut out, mut dq, mut dk, mut dv] = [q, q, k, v].map(|like| vec![f32::NAN; like.len()]);
    let mut log_sums = vec![f32::NAN; rows * spec.heads];
    let log_sums_mat = MatMut::new(&mut log_sums, rows, spec.heads);
    forward(isa, integers, spec, inputs, MatMut::new(&mut out, rows, wide), log_sums_mat);
    let outputs = Outputs {
        out: Mat::new(&out, rows, wide),
        log_sums: Mat::new(&log_sums, rows, spec.heads),
        d_out: Mat::new(d_out, rows, wide),
    };
    let gradients = Gradients {
        dq: MatMut::new(&mut dq, rows, wide),
        dk: MatMut::new(&mut dk, rows, narrow),
        dv: MatMut::new(&mut dv, rows, narrow),
    };
    backward(isa, integers, spec, inputs, outputs, gradients);
    [out, dq, dk, dv]
}

/// A prefix that is longer than a block of keys, and a segment of each length. Every other one sees part of the prefix.
fn segments_of(lens: &[usize]) -> Vec<Segment> {
    let prefix = 0..KEY_BLOCK + 7;
    let mut segments = vec![Segment { queries: prefix.clone(), keys: prefix.clone(), parent: 0..0 }];
    for (index, len) in lens.iter().enumerate() {
        let start = segments[index].queries.end;
        let parent = if index % 2 == 0 { 0..0 } else { index..prefix.end };
        segments.push(Segment { queries: start..start + len, keys: start..start + len, parent });
    }
    segments
}

fn causal(segments: &[Segment], head_dim: usize) -> Attention<'_> {
    Attention {
        segments,
        heads: 6,
        kv_heads: 2,
        head_dim,
        scale: 3.0 / (head_dim as f32).sqrt(),
        causal: true,
        window: None,
        score_cap: None,
        sinks: None,
        bias: None,
        dropout: None,
    }
}

/// Errors count as a share of each result's largest value.
fn assert_like_the_twin(spec: &Attention, case: &Case) {
    let want = twin(spec, case);
    for isa in Isa::available() {
        for (integers, tolerance) in [(false, 1e-5), (true, 1e-3)] {
            for (got, want) in kernels(isa, integers, spec, case).iter().zip(&want) {
                assert_close(got, want, tolerance * crate::cpu::abs_max(want));
            }
        }
    }
}

#[test]
fn attention_matches_the_scalar_twin_across_block_edges() {
    let segments = segments_of(&[edges(LANES), edges(QUERY_BLOCK), edges(KEY_BLOCK)].concat());
    let plain = causal(&segments, 10);
    for is_causal in [true, false] {
        for window in [None, Some(1 + LANES), Some(KEY_BLOCK + QUERY_BLOCK + 1)] {
            let spec = Attention { causal: is_causal, window, ..plain };
            assert_like_the_twin(&spec, &random_case(&spec));
        }
    }
}

#[test]
fn heads_of_any_width_match_the_scalar_twin() {
    let segments = segments_of(&[3, LANES + 1]);
    for head_dim in [1, LANES - 1, LANES, LANES + 1, 3 * LANES, 4 * LANES, 5 * LANES, 16 * LANES] {
        let spec = causal(&segments, head_dim);
        assert_like_the_twin(&spec, &random_case(&spec));
    }
}

/// Real models give their first token most of the weight, and a value near zero.
#[test]
fn a_sink_leaves_the_other_keys_their_precision() {
    let len = 4 * KEY_BLOCK;
    let segments = [Segment { queries: 0..len, keys: 0..len, parent: 0..0 }];
    let spec = Attention { heads: 1, kv_heads: 1, ..causal(&segments, 4 * LANES) };
    let [mut q, mut k, mut v, mut d_out] = random_case(&spec);
    for token in 0..len {
        q[token * spec.head_dim] = 2.0;
    }
    k[0] = 8.0;
    v[..spec.head_dim].fill(0.0);
    for gradient in &mut d_out {
        *gradient *= 1e-9;
    }
    assert_like_the_twin(&spec, &[q, k, v, d_out]);
}

#[test]
fn threads_do_not_change_a_bit() {
    let segments = segments_of(&[5 * QUERY_BLOCK, 70]);
    let spec = causal(&segments, LANES);
    let case = random_case(&spec);
    for integers in [false, true] {
        let run = |threads| on_threads(threads, || kernels(Isa::detect(), integers, &spec, &case));
        assert_eq!(run(1), run(2));
        assert_eq!(run(1), run(7));
    }
}

#[test]
fn values_that_are_not_finite_reach_the_results() {
    let segments = segments_of(&[]);
    let spec = causal(&segments, LANES);
    for input in 0..4 {
        for integers in [false, true] {
            let mut case = random_case(&spec);
            case[input][5 * widths(&spec)[0]] = f32::NAN;
            let [out, _, dk, _] = kernels(Isa::detect(), integers, &spec, &case);
            assert!(dk.iter().any(|value| value.is_nan()), "input {input}");
            assert!(input == 3 || out.iter().any(|value| value.is_nan()), "input {input}");
        }
    }
}
