//! The operations against their references, and the rules of devices.

mod gpus;
mod other_backend;

use candle_core::{DType, Tensor};
use peft_kernels::quant::dynamic::{SIGNED, UNSIGNED};
use peft_kernels::quant::four_bit::{FP4, NF4};
use peft_kernels::{Dropout, Norm};

use super::check::inputs::{Results, both_ways, lora, parameter, random, random_f32, token_keys, weight};
use super::check::{self, Scope};
use super::*;
use crate::error::Result;
use crate::testing::{Expected, assert_close, assert_near, devices};

fn device(backend: Backend) -> Device {
    Device::cpu(0, Some(2), backend, DType::F32).unwrap()
}

fn assert_all_pass(device: &Device, scope: Scope) {
    for finding in check::run(device, scope).unwrap() {
        let label = format!("{}, {}: {}: {finding}", device.name(), device.kernels(), finding.operation);
        eprintln!("{label}");
        assert!(finding.passed, "{label}");
    }
}

#[test]
fn every_kernel_matches_the_portable_form_across_tile_edges() {
    let fused = devices().into_iter().filter(|device| !matches!(device.backend(), Backend::Portable));
    fused.for_each(|device| assert_all_pass(&device, Scope::Thorough));
}

#[test]
fn the_quick_check_passes() {
    let on_cpus = devices().into_iter().filter(|device| !device.is_gpu());
    on_cpus.for_each(|device| assert_all_pass(&device, Scope::Quick { head_dim: 16 }));
}

#[test]
fn a_failing_kernel_is_found_and_replaced_by_the_portable_form() {
    // The CPU's kernels cannot read bf16.
    let device = Device::cpu(0, Some(1), Backend::fused(true), DType::BF16).unwrap();
    let findings = check::run(&device, Scope::Quick { head_dim: 16 }).unwrap();
    for finding in &findings {
        assert_eq!(matches!(device.backend_for(finding.operation), Backend::Portable), !finding.passed);
    }
    assert!(
        findings.iter().any(|finding| finding.passed)
            && findings.iter().any(|finding| finding.fault.is_some())
    );
}

#[test]
fn the_levels_of_8_bit_state_are_those_of_bitsandbytes() {
    let expected = Expected::load("quant");
    assert_eq!(SIGNED.levels.to_vec(), expected.floats("signed_map"));
    assert_eq!(UNSIGNED.levels.to_vec(), expected.floats("unsigned_map"));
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
        for device in devices().iter().filter(|device| device.dtype() == DType::F32) {
            let source = expected.tensor("input").to_dtype(DType::BF16).unwrap();
            let weight = Weight::new(device, source, format).unwrap();
            let rows: Vec<u32> = (0..weight.shape()[0] as u32).collect();
            assert_near(&weight.rows(&rows).unwrap().to_vec().unwrap(), &expected.floats(name), tolerance);
        }
    }
}

/// The layer as one candle expression, so that autograd checks the backward pass written by hand.
fn projection_by_autograd(device: &Device, layer: Projection, tokens: usize) -> Results {
    let (lora, [outputs, inputs]) = (layer.lora.unwrap(), layer.weight.shape());
    let (x, weight) = (random(device, 1, [tokens, inputs])?, layer.weight.expand()?);
    let mask =
        rows::drop_out(&Value::from_vec(device, vec![1.0; tokens * inputs], x.shape())?, layer.dropout)?;
    let form = |[x, a, b]: [&Tensor; 3]| {
        let adapted =
            ((x * mask.tensor().unwrap())?.matmul(&a.t()?)?.matmul(&b.t()?)? * f64::from(lora.scale))?;
        (x.matmul(&weight.t()?)? + adapted)?.broadcast_add(layer.bias.unwrap().tensor().unwrap())
    };
    let inputs = [&x, &lora.a.value, &lora.b.value];
    let gradients = host::backward(inputs, &random(device, 2, [tokens, outputs])?, form)?;
    [host::forward(inputs, form)?].iter().chain(&gradients).map(Value::to_vec).collect()
}

#[test]
fn a_projections_backward_pass_is_that_of_autograd() -> Result<()> {
    let (device, tokens, shape, keys) = (&device(Backend::Portable), 29, [37, 70], token_keys(29));
    for dropout in [None, Some(Dropout { rate: 0.3, token_keys: &keys, module_key: 7 })] {
        let (weight, bias) = (weight(device, shape, Format::Int8)?, random_f32(device, 6, [1, shape[0]])?);
        let lora = lora(device, shape, 3)?;
        let layer = Projection { weight: &weight, bias: Some(&bias), lora: Some(&lora), dropout };
        let mut got =
            both_ways(device, [tokens, shape[1]], |tape, x| project(tape, &x, [layer]).map(|[y]| y))?;
        got.extend([lora.a.gradient.to_vec()?, lora.b.gradient.to_vec()?]);
        let want = projection_by_autograd(device, layer, tokens)?;
        assert_eq!(got.len(), want.len());
        got.iter().zip(want).for_each(|(got, want)| assert_near(got, &want, 1e-5));
    }
    Ok(())
}

#[test]
fn dropout_drops_its_share_and_differs_by_token_and_module() {
    let (device, keys) = (device(Backend::fused(true)), token_keys(200));
    let ones = Value::from_vec(&device, vec![1.0; 200 * 200], [200, 200]).unwrap();
    let mask = |module_key| {
        let dropout = Dropout { rate: 0.25, token_keys: &keys, module_key };
        rows::drop_out(&ones, Some(dropout)).unwrap().to_vec().unwrap()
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
fn mixing_devices_is_an_error() {
    let [here, there] =
        [0, 1].map(|index| Device::cpu(index, Some(1), Backend::fused(true), DType::F32).unwrap());
    let (x, scale) = (random(&here, 1, [2, 4]).unwrap(), random(&there, 2, [1, 4]).unwrap());
    let norm = Normalizer { norm: Norm { centred: false, epsilon: 0.0 }, weight: scale, bias: None };
    let weight = weight(&there, [4, 4], Format::Dense).unwrap();
    let layer = Projection { weight: &weight, bias: None, lora: None, dropout: None };
    let errors = [
        Tape::run(x.clone(), |tape, x| Ok(normalize(tape, &x, &norm)?.into())).err(),
        Tape::run(x.clone(), |tape, x| project_onto(tape, &x, layer, None, &x)).err(),
        target_log_probs(&x, (&weight, None), &[0, 1], false).err(),
    ];
    for error in errors {
        assert!(error.unwrap().to_string().contains("mixes values on cpu:0 and on cpu:1"));
    }
}

#[test]
fn shapes_that_do_not_fit_are_an_error_before_any_kernel_runs() {
    let device = &device(Backend::fused(true));
    let value = |shape| random(device, 1, shape).unwrap();
    let x = value([2, 4]);
    let matrix = weight(device, [3, 5], Format::Dense).unwrap();
    let layer = Projection { weight: &matrix, bias: None, lora: None, dropout: None };
    let norm = Normalizer { norm: Norm { centred: false, epsilon: 0.0 }, weight: value([1, 5]), bias: None };
    let rope = RopeTables { cos: value([3, 2]), sin: value([3, 2]), head_dim: 4 };
    let errors = [
        rows::add(&x, &value([2, 5])).err(),
        rows::gather(&x, &[0, 2]).err(),
        scale_rows(&x, &[1.0]).err(),
        Value::concatenated(&[&x, &value([1, 3])]).err(),
        matrix.rows(&[3]).err(),
        Tape::run(x.clone(), |tape, x| Ok(normalize(tape, &x, &norm)?.into())).err(),
        Tape::run(x.clone(), |tape, x| Ok(rotate(tape, x, &rope)?.into())).err(),
        Tape::run(x.clone(), |tape, x| project_onto(tape, &x, layer, None, &x)).err(),
        target_log_probs(&x, (&matrix, None), &[0, 1], false).err(),
        target_log_probs(&value([2, 5]), (&matrix, None), &[0, 3], false).err(),
    ];
    for error in errors {
        let message = error.unwrap().to_string();
        assert!(message.contains("got the shape") || message.contains("got the index"), "{message}");
    }
}

#[test]
fn buffers_are_reused_and_those_of_past_batches_freed() {
    let device = device(Backend::fused(true));
    for rows in [100, 90, 1000, 100, 3000, 2000] {
        for _ in 0..3 {
            Value::scratch(&device, [rows, 1]).unwrap();
        }
        device.trim();
    }
    assert_eq!(device.peak_bytes(), 3000 * size_of::<f32>());
}

#[test]
fn a_reserved_buffer_serves_micro_batches_of_any_size() {
    let device = device(Backend::fused(true));
    for tokens in [100, 3000, 7, 2000] {
        device.reserve(Some(Reservation { tokens, most_tokens: 3000 }));
        let of_tokens = Value::scratch(&device, [tokens, 2]).unwrap();
        let other = Value::scratch(&device, [5, 1]).unwrap();
        assert_eq!(of_tokens.shape(), [tokens, 2]);
        drop([of_tokens, other]);
        device.trim();
        assert_eq!(device.peak_bytes(), (3000 * 2 + 5) * size_of::<f32>());
    }
}

#[test]
fn a_layer_with_dropout_and_a_residual_gives_the_bits_of_the_separate_operations() -> Result<()> {
    let device = &device(Backend::fused(true));
    let keys = token_keys(29);
    let mask = Some(Dropout { rate: 0.3, token_keys: &keys, module_key: 7 });
    let weight = weight(device, [40, 40], Format::Int8)?;
    let mut results = Vec::new();
    for is_separate in [false, true] {
        let lora = lora(device, [40, 40], 3)?;
        let layer = Projection { weight: &weight, bias: None, lora: Some(&lora), dropout: None };
        let mut result = both_ways(device, [29, 40], |tape, x| {
            if !is_separate {
                return project_onto(tape, &x, layer, mask, &x)?.get();
            }
            let [output] = project(tape, &x, [layer])?;
            let dropped = dropout(tape, output, mask)?;
            add(tape, &dropped, &x)
        })?;
        result.extend([lora.a.gradient.to_vec()?, lora.b.gradient.to_vec()?]);
        results.push(result.concat());
    }
    assert_near(&results[0], &results[1], 0.0);
    Ok(())
}

#[test]
fn doras_passes_with_dropout_are_those_of_pefts_formula_under_autograd() -> Result<()> {
    let (device, tokens, [outputs, inputs], keys) =
        (&device(Backend::fused(true)), 29, [37, 70], token_keys(29));
    let dropout = Some(Dropout { rate: 0.3, token_keys: &keys, module_key: 7 });
    let (weight, bias) =
        (weight(device, [outputs, inputs], Format::Int8)?, random_f32(device, 6, [1, outputs])?);
    let (a, b) = (parameter(device, 7, [3, inputs])?, parameter(device, 8, [outputs, 3])?);
    let lengths = parameter(device, 9, [1, outputs])?;
    let (trained, d_lengths) = ([&a, &b, &lengths].map(|one| one.value.clone()), lengths.gradient.clone());
    let lora = Lora { a, b, scale: 0.5, magnitude: Some(Magnitude::new(lengths)) };
    let layer = Projection { weight: &weight, bias: Some(&bias), lora: Some(&lora), dropout };
    let mut got = both_ways(device, [tokens, inputs], |tape, x| project(tape, &x, [layer]).map(|[y]| y))?;
    got.extend([lora.a.gradient.to_vec()?, lora.b.gradient.to_vec()?, d_lengths.to_vec()?]);

    let ones = Value::from_vec(device, vec![1.0; tokens * inputs], [tokens, inputs])?;
    let (mask, frozen, x) =
        (rows::drop_out(&ones, dropout)?, weight.expand()?, random(device, 1, [tokens, inputs])?);
    let form = |[x, a, b, lengths]: [&Tensor; 4]| {
        let (delta, dropped) = ((b.matmul(a)? * 0.5)?, (x * mask.tensor().unwrap())?);
        let gains = (lengths / (&frozen + &delta)?.sqr()?.sum_keepdim(1)?.sqrt()?.t()?.detach())?;
        let extra = (dropped.matmul(&frozen.t()?)?.broadcast_mul(&(&gains - 1.0)?)?
            + dropped.matmul(&delta.t()?)?.broadcast_mul(&gains)?)?;
        x.matmul(&frozen.t()?)?.broadcast_add(bias.tensor().unwrap())? + extra
    };
    let all = [&x, &trained[0], &trained[1], &trained[2]];
    let gradients = host::backward(all, &random(device, 2, [tokens, outputs])?, form)?;
    assert_eq!(got.len(), 5);
    for (got, want) in got.iter().zip([host::forward(all, form)?].iter().chain(&gradients)) {
        assert_near(got, &want.to_vec()?, 1e-5);
    }
    Ok(())
}
