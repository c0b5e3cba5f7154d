//! Every fused form that this machine can run, against the portable form and candle's autograd.

use candle_core::{DType, Device, Tensor};

use super::log_probs::{TOKEN_PART, VOCABULARY_PART};
use super::*;
use crate::error::Result;
use crate::kernels::cpu::Isa;
use crate::kernels::cpu::attention::QUERY_BLOCK;
use crate::kernels::{Attention, Dropout, Segment};
use crate::quant::four_bit::{FP4, NF4};
use crate::testing::{Expected, assert_close, assert_near, edges, noise};

const EXACT: f32 = 1e-5;
/// Rounding to 16-bit integers leaves 3e-4 of a typical value.
const ROUNDED: f32 = 1e-3;

fn place(form: Form) -> Place {
    Place::cpu(0, Some(2), form).unwrap()
}

fn random(place: &Place, seed: u64, shape: [usize; 2]) -> Value {
    Value::from_vec(place, noise(seed, shape[0] * shape[1]), shape).unwrap()
}

fn weight(place: &Place, shape: [usize; 2], format: Format) -> Weight {
    let source = Tensor::from_vec(noise(9, shape[0] * shape[1]), &shape, &Device::Cpu).unwrap();
    Weight::new(place, source, format).unwrap()
}

/// Runs `results` in every form, and compares each list that it returns with the portable form's.
fn compare_forms(results: impl Fn(&Place) -> Result<Vec<Vec<f32>>> + Sync) {
    let run = |form| {
        let place = place(form);
        // The second run meets buffers that hold the first one's values.
        place.run(|| results(&place).and_then(|_| results(&place))).unwrap()
    };
    let want = run(Form::Portable);
    for isa in Isa::available() {
        for (integers, tolerance) in [(false, EXACT), (true, ROUNDED)] {
            let got = run(Form::Cpu { isa, integers });
            assert_eq!(got.len(), want.len());
            got.iter().zip(&want).for_each(|(got, want)| assert_near(got, want, tolerance));
        }
    }
}

/// The output of `forward` on random input, and the input's gradient.
fn both_ways<'a>(
    place: &Place,
    shape: [usize; 2],
    forward: impl FnOnce(&mut Tape<'a>, Var) -> Result<Deferred<'a>>,
) -> Result<Vec<Vec<f32>>> {
    let (output, recording) = Tape::record(random(place, 1, shape), true, forward)?;
    let output = output.get()?.value;
    let gradient = recording.backward(random(place, 2, output.shape()))?.unwrap();
    Ok(vec![output.to_vec()?, gradient.to_vec()?])
}

fn plain(weight: &Weight) -> Projection<'_> {
    Projection { weight, bias: None, lora: None, dropout: None }
}

fn token_keys(count: usize) -> Vec<u32> {
    noise(5, count).into_iter().map(f32::to_bits).collect()
}

#[test]
fn quantized_values_are_those_of_bitsandbytes() {
    let expected = Expected::load("quant");
    let four_bit = |levels, double| Format::FourBit { levels, double };
    // Only the mean of double quantization and the order of int8's scaling round differently.
    for (name, format, tolerance) in [
        ("nf4", four_bit(&NF4, false), 0.0),
        ("fp4", four_bit(&FP4, false), 0.0),
        ("nf4_double", four_bit(&NF4, true), 3e-7),
        ("fp4_double", four_bit(&FP4, true), 3e-7),
        ("int8", Format::Int8, 3e-7),
    ] {
        let fused = Isa::available().into_iter().map(|isa| Form::Cpu { isa, integers: false });
        for form in fused.chain([Form::Portable]) {
            let source = expected.tensor("input").to_dtype(DType::BF16).unwrap();
            let weight = Weight::new(&place(form), source, format).unwrap();
            let rows: Vec<u32> = (0..weight.shape()[0] as u32).collect();
            assert_near(&weight.rows(&rows).unwrap().to_vec().unwrap(), &expected.floats(name), tolerance);
        }
    }
}

#[test]
fn row_operations_match() {
    for half in edges(8).into_iter().skip(1) {
        let shape = [5, 4 * half];
        compare_forms(|place| {
            let scale = random(place, 3, [1, shape[1]]);
            let rotation = Rotation { cos: random(place, 4, [5, half]), sin: random(place, 5, [5, half]) };
            both_ways(place, shape, |tape, x| {
                let normed = rms_norm(tape, &x, &scale, 1e-2)?;
                let turned = rotate(tape, x, &rotation)?;
                let gated = swiglu(tape, normed, turned)?;
                Ok(select_rows(tape, &gated, &[4, 0, 4, 2])?.into())
            })
        });
    }
}

/// The layer as one candle expression, so that autograd checks the backward pass written by hand.
fn projection_by_autograd(place: &Place, layer: Projection, tokens: usize) -> Result<Vec<Vec<f32>>> {
    let (lora, [outputs, inputs]) = (layer.lora.unwrap(), layer.weight.shape());
    let (x, weight) = (random(place, 1, [tokens, inputs]), layer.weight.expand()?);
    let mask =
        rowwise::drop_out(&Value::from_vec(place, vec![1.0; tokens * inputs], x.shape())?, layer.dropout)?;
    let form = |[x, a, b]: [&Tensor; 3]| {
        let adapted = ((x * mask.tensor())?.matmul(&a.t()?)?.matmul(&b.t()?)? * f64::from(lora.scale))?;
        (x.matmul(&weight.t()?)? + adapted)?.broadcast_add(layer.bias.unwrap().tensor())
    };
    let inputs = [&x, &lora.a.value, &lora.b.value];
    let gradients = portable::backward(inputs, &random(place, 2, [tokens, outputs]), form)?;
    [portable::forward(inputs, form)?].iter().chain(&gradients).map(Value::to_vec).collect()
}

#[test]
fn projections_match_in_every_format() {
    let (tokens, shape, keys) = (29, [37, 70], token_keys(29));
    for format in [Format::Dense, Format::Int8, Format::FourBit { levels: &NF4, double: true }] {
        for dropout in [None, Some(Dropout { rate: 0.3, token_keys: &keys, module_key: 7 })] {
            compare_forms(|place| {
                let (weight, bias) = (weight(place, shape, format), random(place, 6, [1, shape[0]]));
                let a = Parameter::new(random(place, 7, [3, shape[1]]))?;
                let lora = Lora { a, b: Parameter::new(random(place, 8, [shape[0], 3]))?, scale: 0.5 };
                let layer = Projection { weight: &weight, bias: Some(&bias), lora: Some(&lora), dropout };
                let mut results = both_ways(place, [tokens, shape[1]], |tape, x| {
                    let [y] = project(tape, &x, [layer])?;
                    Ok(y.into())
                })?;
                results.extend([lora.a.gradient.to_vec()?, lora.b.gradient.to_vec()?]);
                if place.form() == Form::Portable {
                    let want = projection_by_autograd(place, layer, tokens)?;
                    results.iter().zip(want).for_each(|(got, want)| assert_near(got, &want, EXACT));
                }
                Ok(results)
            });
        }
    }
}

#[test]
fn attention_matches_with_every_option_across_block_edges() {
    let mut segments = vec![Segment { queries: 0..9, keys: 0..9, parent: 0..0 }];
    for (index, len) in edges(QUERY_BLOCK).into_iter().skip(1).enumerate() {
        let start = segments[index].queries.end;
        let parent = if index % 2 == 0 { 0..9 } else { 0..0 };
        segments.push(Segment { queries: start..start + len, keys: start..start + len, parent });
    }
    let tokens = segments.last().unwrap().queries.end;
    let keys = token_keys(tokens);
    let bias: Vec<_> =
        segments.iter().map(|one| noise(3, 4 * one.queries.len() * one.context_len())).collect();
    let base = Attention {
        segments: &segments,
        heads: 4,
        kv_heads: 2,
        head_dim: 5,
        scale: 0.4,
        causal: true,
        window: None,
        score_cap: None,
        bias: None,
        dropout: None,
    };
    let dropout = Some(Dropout { rate: 0.25, token_keys: &keys, module_key: 1 });
    for spec in [
        base,
        Attention { window: Some(7), ..base },
        Attention { causal: false, bias: Some(&bias), ..base },
        Attention {
            causal: false,
            window: Some(20),
            score_cap: Some(1.5),
            bias: Some(&bias),
            dropout,
            ..base
        },
    ] {
        compare_forms(|place| {
            let mut results = Vec::new();
            for trained in 0..3 {
                let shapes = [[tokens, 20], [tokens, 10], [tokens, 10]];
                results.extend(both_ways(place, shapes[trained], |tape, x| {
                    let mut inputs =
                        [0, 1, 2].map(|at| Var::constant(random(place, 10 + at as u64, shapes[at])));
                    inputs[trained] = x;
                    Ok(attend(tape, spec, inputs)?.into())
                })?);
            }
            Ok(results)
        });
    }
}

#[test]
fn log_probs_match_across_parts() {
    for (vocabulary, tokens) in edges(VOCABULARY_PART).into_iter().skip(2).zip([1, 7, 20, TOKEN_PART + 1]) {
        let targets: Vec<u32> =
            (0..tokens).map(|token| (vocabulary - 1 - token * 997 % vocabulary) as u32).collect();
        compare_forms(|place| {
            let (hidden, head) =
                (random(place, 1, [tokens, 24]), weight(place, [vocabulary, 24], Format::Dense));
            let found = target_log_probs(&hidden, &head, &targets, true)?;
            let alone = target_log_probs(&hidden, &head, &targets, false)?;
            Ok(vec![found.values, found.gradients.unwrap().to_vec()?, alone.values])
        });
    }
}

#[test]
fn dropout_drops_its_share_and_differs_by_token_and_module() {
    let (place, keys) = (place(Form::fused(true)), token_keys(200));
    let ones = Value::from_vec(&place, vec![1.0; 200 * 200], [200, 200]).unwrap();
    let mask = |module_key| {
        let dropout = Dropout { rate: 0.25, token_keys: &keys, module_key };
        rowwise::drop_out(&ones, Some(dropout)).unwrap().to_vec().unwrap()
    };
    let share_dropped_in_both = |a: &[f32], b: &[f32]| {
        a.iter().zip(b).filter(|(a, b)| **a == 0.0 && **b == 0.0).count() as f32 / a.len().min(b.len()) as f32
    };
    let (first, second) = (mask(1), mask(2));
    let pairs: [&[f32]; 4] = [&first, &second, &first[1..], &first[200..]];
    assert_close(
        &pairs.map(|other| share_dropped_in_both(&first, other)),
        &[0.25, 0.0625, 0.0625, 0.0625],
        0.007,
    );
    assert!(first.iter().all(|factor| [0.0, 1.0 / 0.75].contains(factor)));
}

#[test]
fn mixing_places_is_an_error() {
    let [here, there] = [0, 1].map(|index| Place::cpu(index, Some(1), Form::fused(true)).unwrap());
    let (x, scale) = (random(&here, 1, [2, 4]), random(&there, 2, [1, 4]));
    let weight = weight(&there, [4, 4], Format::Dense);
    let errors = [
        Tape::run(x.clone(), |tape, x| Ok(rms_norm(tape, &x, &scale, 0.0)?.into())).err(),
        Tape::run(x.clone(), |tape, x| project_onto(tape, &x, plain(&weight), &x)).err(),
        target_log_probs(&x, &weight, &[0, 1], false).err(),
    ];
    for error in errors {
        assert!(error.unwrap().to_string().contains("mixes values on cpu:0 and on cpu:1"));
    }
}

#[test]
fn buffers_are_reused_and_those_of_past_batches_freed() {
    let place = place(Form::fused(true));
    for rows in [100, 90, 1000, 100, 3000, 2000] {
        for _ in 0..3 {
            Value::scratch(&place, [rows, 1]).unwrap();
        }
        place.trim();
    }
    assert_eq!(place.peak_bytes(), 3000 * size_of::<f32>());
}
