use half::bf16;

use super::panel::MAX_DIRECT_ROWS;
use super::*;
use crate::cpu::matmul::{MAX_DEPTH, Rows};
use crate::quant::four_bit::{self, BLOCK, NF4, Scales, View};
use crate::quant::{Values, int8};
use crate::testing::{assert_close, edges, noise, on_threads};

/// Calls `check` with the same weights in each kind of format.
fn in_each_format(weights: &[f32], shape: [usize; 2], check: impl Fn(Matrix)) {
    let halves = Vec::from_iter(weights.iter().copied().map(bf16::from_f32));
    let (codes, row_peaks) = int8::quantize(weights, shape[1]);
    let (nibbles, peaks) = four_bit::quantize(Isa::detect(), &NF4, weights);
    for values in [
        Values::F32(weights),
        Values::Bf16(&halves),
        Values::Int8 { codes: &codes, row_peaks: &row_peaks },
        Values::FourBit(View { levels: &NF4, codes: &nibbles, scales: Scales::Plain(&peaks) }),
    ] {
        check(Matrix { values, shape });
    }
}

/// `0.25 + bias + 2 × x·rightᵀ`, as two equal terms. A column's bias is its number.
fn computed(isa: Isa, integers: bool, x: &[f32], right: Matrix) -> Vec<f32> {
    let [cols, depth] = right.shape;
    let rows = x.len() / depth;
    let left = &Left::new(Mat::new(x, rows, depth));
    let terms = &[0.5, 1.5].map(|scale| Term { left, right, scale });
    let start = vec![0.25; cols];
    let bias = Vec::from_iter((0..cols).map(|col| col as f32));
    let mut got = vec![f32::NAN; rows * cols];
    let out = MatMut::new(&mut got, rows, cols);
    let start = Start::Copy(Mat::repeated(&start, rows));
    multiply(isa, integers, vec![Sum { out, start, bias: Some(&bias), terms, adapter: None }]);
    got
}

fn scalar_twin(x: &[f32], right: Matrix) -> Vec<f32> {
    let [cols, depth] = right.shape;
    let mut weights = vec![0.0; depth];
    let mut want = Vec::new();
    for row in x.chunks(depth) {
        for col in 0..cols {
            right.read_row(Isa::PORTABLE, col, 0, &mut weights);
            let dot: f64 =
                row.iter().zip(&weights).map(|(x, weight)| f64::from(*x) * f64::from(*weight)).sum();
            want.push((0.25 + col as f64 + 2.0 * dot) as f32);
        }
    }
    want
}

fn assert_matches_twin(x: &[f32], right: Matrix, typical: f32) {
    let want = scalar_twin(x, right);
    for isa in Isa::available() {
        assert_close(&computed(isa, false, x, right), &want, 1e-5 * typical);
        assert_close(&computed(isa, true, x, right), &want, 1e-3 * typical);
    }
}

#[test]
fn every_format_matches_the_scalar_twin_across_the_edges_of_tiles() {
    for depth in [1, LANES - 1, LANES, 2 * LANES + 1, BLOCK, MAX_DEPTH, MAX_DEPTH + 1, MAX_DEPTH + BLOCK] {
        for cols in edges(DOTS) {
            in_each_format(&noise(1, cols * depth), [cols, depth], |right| {
                for rows in [0, 1, 2, 3, DOTS + 1] {
                    assert_matches_twin(&noise(2, rows * depth), right, (depth as f32).sqrt());
                }
            });
        }
    }
}

#[test]
fn the_largest_sums_do_not_overflow_and_outliers_cost_no_precision() {
    let shape = [DOTS, MAX_DEPTH];
    // All of a row's length lies in what one lane sums.
    let in_one_lane = Vec::from_iter((0..MAX_DEPTH).map(|at| f32::from(at % LANES < 2)));
    in_each_format(&[1.0; DOTS * MAX_DEPTH], shape, |right| assert_matches_twin(&in_one_lane, right, 200.0));

    let mut x = noise(2, MAX_DEPTH);
    x[5] = 1e5;
    let mut weights = noise(1, DOTS * MAX_DEPTH);
    weights.iter_mut().skip(5).step_by(MAX_DEPTH).for_each(|weight| *weight = 0.0);
    in_each_format(&weights, shape, |right| assert_matches_twin(&x, right, 30.0));
    in_each_format(&noise(1, DOTS * MAX_DEPTH), shape, |right| assert_matches_twin(&x, right, 2e5));
}

#[test]
fn a_row_has_the_same_bits_alone_and_in_any_batch_on_any_threads() {
    let shape @ [cols, depth] = [5 * DOTS + 3, MAX_DEPTH + BLOCK];
    let mut x = noise(2, (MAX_DIRECT_ROWS + 3) * depth);
    x[3 * depth] = 1e4;
    x[4 * depth] = f32::NAN;
    let bits = |values: &[f32]| {
        Vec::from_iter(values.iter().map(|value| value.is_finite().then(|| value.to_bits())))
    };
    in_each_format(&noise(1, cols * depth), shape, |right| {
        for isa in Isa::available() {
            for integers in [false, true] {
                let together = on_threads(3, || computed(isa, integers, &x, right));
                let alone =
                    Vec::from_iter(x.chunks(depth).flat_map(|row| computed(isa, integers, row, right)));
                assert_eq!(bits(&together), bits(&alone), "{isa:?}");
                assert_eq!(together.iter().filter(|value| value.is_nan()).count(), cols);
            }
        }
    });
}

#[test]
fn an_adapter_matches_the_scalar_twin_and_has_the_same_bits_however_it_is_reduced() {
    let [rows, depth, cols] = [3, 70, 4 * LANES + 5];
    let x = noise(1, rows * depth);
    let left = &Left::new(Mat::new(&x, rows, depth));
    for rank in edges(LANES).into_iter().filter(|rank| *rank > 0) {
        let a = noise(2, rank * depth);
        let b = noise(3, cols * rank);
        let term = Term { left, right: Matrix { values: Values::F32(&a), shape: [rank, depth] }, scale: 1.0 };
        let dot = |left: &[f32], right: &[f32]| left.iter().zip(right).map(|(l, r)| l * r).sum::<f32>();
        let mut want = Vec::new();
        for x in x.chunks(depth) {
            let reduced = Vec::from_iter(a.chunks(depth).map(|a| dot(x, a)));
            want.extend(b.chunks(rank).map(|b| 0.3 * dot(&reduced, b)));
        }
        for isa in Isa::available() {
            let sum = |cols: usize, terms: &[Term], reduced: Option<Reduced>| {
                let mut got = vec![f32::NAN; rows * cols];
                let out = MatMut::new(&mut got, rows, cols);
                let adapter =
                    reduced.map(|reduced| Adapter { reduced, b: Mat::new(&b, cols, rank), scale: 0.3 });
                multiply(isa, true, vec![Sum { out, start: Start::Zero, bias: None, terms, adapter }]);
                got
            };
            let known = sum(rank, &[term], None);
            let apart = sum(cols, &[], Some(Reduced::Known(Mat::new(&known, rows, rank))));
            assert_close(&apart, &want, 1e-4);
            assert_eq!(on_threads(3, || sum(cols, &[], Some(Reduced::Product(term)))), apart);
        }
    }
}
