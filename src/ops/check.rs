//! Holds a device's operations, forward and backward, to their portable forms on the CPU.
//!
//! `peft doctor` runs the thorough cases, training the quick ones first, and the tests both.

use candle_core::{DType, Device::Cpu, Tensor};

use super::adamw::MIN_8BIT_LEN;
use super::log_probs::{GPU_TOKEN_PART, TOKEN_PART, VOCABULARY_PART};
use super::*;
use crate::backend::cuda;
use crate::error::Result;
use peft_kernels::cpu::attention::QUERY_BLOCK;
use peft_kernels::quant::four_bit::{FP4, NF4};
use peft_kernels::random::Key;
use peft_kernels::{Activation, AdamStep, Attention, Dropout, Norm, Segment};

/// Each list is compared with the reference's by itself.
pub(super) type Results = Result<Vec<Vec<f32>>>;

type Case = (Operation, fn(&Device, Scope) -> Results);

const CASES: [Case; 10] = [
    (Operation::Rows, rows),
    (Operation::Norm, norms),
    (Operation::Rope, rope),
    (Operation::Activation, activations),
    (Operation::Expand, expansion),
    (Operation::Quantize, quantization),
    (Operation::Matmul, products),
    (Operation::Attention, attention),
    (Operation::Head, head),
    (Operation::Optimizer, optimizer),
];

#[derive(Debug, Clone, Copy)]
pub enum Scope {
    /// The kernels that a model with such heads would use.
    Quick { head_dim: usize },
    /// Every variant, across the edges of its tiles.
    Thorough,
}

impl Scope {
    fn pick<T>(self, quick: T, more: impl IntoIterator<Item = T>) -> Vec<T> {
        std::iter::once(quick).chain(more.into_iter().filter(|_| matches!(self, Self::Thorough))).collect()
    }

    /// Rows' lengths: with and without 16-byte loads, under one warp and over one block.
    fn widths(self) -> Vec<usize> {
        self.pick(8 * 40, [2, 7, 8, 17, 33, cuda::MAX_ROW_THREADS + 1, 8 * (cuda::MAX_ROW_THREADS + 1)])
    }
}

#[derive(Debug, serde::Serialize)]
pub struct Finding {
    pub operation: Operation,
    /// The largest error, as a share of the largest expected value; `None` where it is not a number.
    pub error: Option<f32>,
    pub tolerance: f32,
    /// Why the operation could not run.
    pub fault: Option<String>,
    pub passed: bool,
}

impl std::fmt::Display for Finding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.fault, self.error) {
            (Some(fault), _) => f.write_str(fault),
            (None, Some(error)) => write!(f, "off by {error:.1e} (limit {:.1e})", self.tolerance),
            (None, None) => f.write_str("its results are not numbers"),
        }
    }
}

/// Checks each operation in turn. One that fails falls back on `device`, and so in the later checks too.
pub fn run(device: &Device, scope: Scope) -> Vec<Finding> {
    let (trial, reference) = (device.variant(device.backend().clone(), device.dtype()), device.reference());
    let check = |(operation, case): Case| {
        let compared =
            device.run(|| case(&trial, scope).and_then(|got| Ok(gap(&got, &case(&reference, scope)?))));
        let (error, tolerance) = (compared.as_ref().ok().copied().flatten(), tolerance(device, operation));
        let passed = error.is_some_and(|error| error <= tolerance);
        if !passed {
            [device, &trial].into_iter().for_each(|device| device.fall_back(operation));
        }
        Finding { operation, error, tolerance, fault: compared.err().map(|error| error.to_string()), passed }
    };
    CASES.map(check).into()
}

fn tolerance(device: &Device, operation: Operation) -> f32 {
    let multiplies = [Operation::Matmul, Operation::Head].contains(&operation);
    match (operation, device.dtype(), device.backend()) {
        (Operation::Quantize, ..) => 3e-7,
        (Operation::Optimizer, ..) => 1e-5,
        // Three steps of the format: results are rounded several times, at other points than the reference's.
        (_, DType::BF16, _) => 3.0 / 128.0,
        (_, DType::F16, _) => 3.0 / 1024.0,
        // Rounding to 16-bit integers leaves 3e-4 of a typical value.
        (.., Backend::Cpu { integers: true, .. }) if multiplies => 1e-3,
        _ => 1e-5,
    }
}

fn gap(got: &[Vec<f32>], want: &[Vec<f32>]) -> Option<f32> {
    let mut largest: f32 = 0.0;
    for (got, want) in got.iter().zip(want) {
        let peak = want.iter().fold(0.0, |peak: f32, value| peak.max(value.abs()));
        for error in got.iter().zip(want).map(|(got, want)| (got - want).abs() / peak) {
            largest = error.is_finite().then_some(largest.max(error))?;
        }
    }
    got.iter().map(Vec::len).eq(want.iter().map(Vec::len)).then_some(largest)
}

fn noise(seed: u64, [rows, cols]: [usize; 2]) -> Vec<f32> {
    Key::new(seed).uniform(rows * cols, 1.0)
}

fn on_host(seed: u64, shape: [usize; 2]) -> Result<Tensor> {
    Ok(Tensor::from_vec(noise(seed, shape), &shape, &Cpu)?)
}

pub(super) fn random(device: &Device, seed: u64, shape: [usize; 2]) -> Result<Value> {
    Value::activations(device, &on_host(seed, shape)?)
}

pub(super) fn random_f32(device: &Device, seed: u64, shape: [usize; 2]) -> Result<Value> {
    Value::from_vec(device, noise(seed, shape), shape)
}

pub(super) fn parameter(device: &Device, seed: u64, shape: [usize; 2]) -> Result<Parameter> {
    Parameter::new(device, noise(seed, shape), shape)
}

pub(super) fn weight(device: &Device, shape: [usize; 2], format: Format) -> Result<Weight> {
    Weight::new(device, on_host(9, shape)?.to_dtype(device.dtype())?, format)
}

pub(super) fn token_keys(count: usize) -> Vec<u32> {
    noise(5, [1, count]).into_iter().map(f32::to_bits).collect()
}

/// The output of `forward` on random input, and the input's gradient.
pub(super) fn both_ways<'a>(
    device: &Device,
    shape: [usize; 2],
    forward: impl FnOnce(&mut Tape<'a>, Var) -> Result<Var>,
) -> Results {
    let (output, recording) =
        Tape::record(random(device, 1, shape)?, true, |tape, x| Ok(forward(tape, x)?.into()))?;
    let output = output.get()?.value;
    let gradient = recording.backward(random(device, 2, output.shape())?)?;
    [output].iter().chain(&gradient).map(Value::to_vec).collect()
}

/// The results of `case` for each item, one after another.
fn for_each<T>(items: impl IntoIterator<Item = T>, case: impl FnMut(T) -> Results) -> Results {
    Ok(items.into_iter().map(case).collect::<Result<Vec<_>>>()?.concat())
}

fn rows(device: &Device, scope: Scope) -> Results {
    for_each(scope.widths(), |cols| {
        let (x, keys) = (random(device, 3, [5, cols])?, token_keys(5));
        let dropped = rowwise::drop_out(&x, Some(Dropout { rate: 0.3, token_keys: &keys, module_key: 7 }))?;
        let mut results = both_ways(device, [5, cols], |tape, x| select_rows(tape, &x, &[4, 0, 4, 2]))?;
        results.extend([
            rowwise::add_values(&x, &dropped)?.to_vec()?,
            scale_rows(&x, &noise(4, [1, 5]))?.to_vec()?,
        ]);
        Ok(results)
    })
}

fn norms(device: &Device, scope: Scope) -> Results {
    for_each(scope.widths().into_iter().flat_map(|cols| [(cols, false), (cols, true)]), |(cols, centred)| {
        let (weight, bias) = (random_f32(device, 3, [1, cols])?, random_f32(device, 4, [1, cols])?);
        let layer =
            Normalizer { norm: Norm { centred, epsilon: 1e-2 }, weight, bias: centred.then_some(bias) };
        both_ways(device, [5, cols], |tape, x| normalize(tape, &x, &layer))
    })
}

fn rope(device: &Device, scope: Scope) -> Results {
    let half = if let Scope::Quick { head_dim } = scope { head_dim / 2 } else { 32 };
    for_each(scope.pick(half, [1, 7, 8, 9, 100]), |half| {
        let rotation =
            RopeTables { cos: random_f32(device, 4, [5, half])?, sin: random_f32(device, 5, [5, half])? };
        both_ways(device, [5, 6 * half], |tape, x| rotate(tape, x, &rotation))
    })
}

fn activations(device: &Device, scope: Scope) -> Results {
    let kinds = [Activation::Silu, Activation::Gelu, Activation::GeluTanh];
    for_each(
        scope.widths().into_iter().flat_map(|cols| kinds.map(|kind| ([3, cols], kind))),
        |(shape, kind)| {
            // Wide enough to reach both flat ends.
            let other = || Ok(Var::constant(Value::activations(device, &(on_host(3, shape)? * 8.0)?)?));
            for_each(0..3, |trained| {
                both_ways(device, shape, |tape, x| match trained {
                    0 => activate(tape, kind, x, None),
                    1 => other().and_then(|up| activate(tape, kind, x, Some(up))),
                    _ => other().and_then(|gate| activate(tape, kind, gate, Some(x))),
                })
            })
        },
    )
}

const QUANTIZED: [Format; 3] = [
    Format::FourBit { levels: &NF4, double: true },
    Format::FourBit { levels: &FP4, double: false },
    Format::Int8,
];

/// Shapes with an odd length, a last block that is short, and more than one group of blocks.
fn quantized_shapes(scope: Scope) -> impl Iterator<Item = ([usize; 2], Format)> {
    let shapes = scope.pick([9, 72], [[1, 1], [7, 9], [3, 300], [9, 2056]]);
    shapes.into_iter().flat_map(|shape| QUANTIZED.map(|format| (shape, format)))
}

fn expansion(device: &Device, scope: Scope) -> Results {
    // A device of its own, so that the CPU makes the codes.
    let device = device.variant(device.backend_for(Operation::Expand).clone(), device.dtype());
    [Operation::Rows, Operation::Quantize].into_iter().for_each(|operation| device.fall_back(operation));
    for_each(quantized_shapes(scope), |(shape, format)| {
        Ok(vec![
            weight(&device, shape, format)?
                .rows(&(0..shape[0] as u32).rev().collect::<Vec<_>>())?
                .to_vec()?,
        ])
    })
}

fn quantization(device: &Device, scope: Scope) -> Results {
    // Files have all three types, whatever the device's.
    for_each(scope.pick(DType::BF16, [DType::F16, DType::F32]), |stored| {
        for_each(quantized_shapes(scope), |(shape, format)| {
            let weight = Weight::new(device, on_host(9, shape)?.to_dtype(stored)?, format)?;
            Ok(vec![weight.expand()?.flatten_all()?.to_vec1()?])
        })
    })
}

fn products(device: &Device, scope: Scope) -> Results {
    let (tokens, keys) = (29, token_keys(29));
    let dropout = Some(Dropout { rate: 0.3, token_keys: &keys, module_key: 7 });
    let more =
        [([37, 70], Format::Dense, None), ([37, 70], Format::Int8, dropout), ([37, 70], QUANTIZED[0], None)];
    for_each(scope.pick(([40, 72], QUANTIZED[0], dropout), more), |(shape, format, dropout)| {
        let (weight, bias) = (weight(device, shape, format)?, random_f32(device, 6, [1, shape[0]])?);
        let lora = Lora {
            a: parameter(device, 7, [8, shape[1]])?,
            b: parameter(device, 8, [shape[0], 8])?,
            scale: 0.5,
            magnitude: None,
        };
        let layer = Projection { weight: &weight, bias: Some(&bias), lora: Some(&lora), dropout };
        let mut results = both_ways(device, [tokens, shape[1]], |tape, x| {
            let [first] = project(tape, &x, [Projection { bias: None, ..layer }])?;
            project_onto(tape, &x, layer, &first)?.get()
        })?;
        results.extend([lora.a.gradient.to_vec()?, lora.b.gradient.to_vec()?]);
        Ok(results)
    })
}

fn attention(device: &Device, scope: Scope) -> Results {
    let (rows, edges) = (cuda::attention::MAX_ROWS, |tile: usize| [tile - 1, tile, tile + 1]);
    let all_edges = [&[1, 2 * rows + 18][..], &edges(QUERY_BLOCK), &edges(rows)].concat();
    let head_dim = if let Scope::Quick { head_dim } = scope { head_dim } else { 64 };
    let few = || vec![rows + 3, 5];
    for_each(
        scope.pick((head_dim, few()), [(5, all_edges), (128, few()), (200, few())]),
        |(head_dim, lens)| {
            let mut segments = vec![Segment { queries: 0..9, keys: 0..9, parent: 0..0 }];
            for (index, len) in lens.into_iter().enumerate() {
                let (start, parent) = (segments[index].queries.end, [0..9, 0..0, 2..7][index % 3].clone());
                segments.push(Segment { queries: start..start + len, keys: start..start + len, parent });
            }
            let keys = token_keys(segments[segments.len() - 1].queries.end);
            let (heads, kv_heads) = if head_dim < 16 { (4, 2) } else { (2, 1) };
            let bias: Vec<_> =
                segments.iter().map(|one| noise(3, [heads * one.queries.len(), one.context_len()])).collect();
            let plain = Attention {
                segments: &segments,
                heads,
                kv_heads,
                head_dim,
                scale: 3.0 / (head_dim as f32).sqrt(),
                causal: true,
                window: None,
                score_cap: None,
                bias: None,
                dropout: None,
            };
            let dropout = Some(Dropout { rate: 0.25, token_keys: &keys, module_key: 1 });
            let biased = Attention { causal: false, bias: Some(&bias), ..plain };
            let mut specs =
                vec![plain, Attention { window: Some(20), score_cap: Some(1.5), dropout, ..biased }];
            specs.extend(
                [Attention { window: Some(7), ..plain }, biased].into_iter().filter(|_| head_dim < 16),
            );
            for_each(specs, |spec| {
                let shapes = [heads, kv_heads, kv_heads].map(|count| [keys.len(), count * head_dim]);
                let inputs = portable::try_map([0, 1, 2], |at| random(device, 10 + at as u64, shapes[at]))?;
                let (out, gradients) =
                    Tape::differentiate(inputs, random(device, 2, shapes[0])?, |tape, inputs| {
                        attend(tape, spec, inputs)
                    })?;
                gradients.iter().chain([&out]).map(Value::to_vec).collect()
            })
        },
    )
}

fn head(device: &Device, scope: Scope) -> Results {
    let part = VOCABULARY_PART;
    let more = [(part - 1, 1), (part, 7), (3 * part + 2, 20), (40, TOKEN_PART + 1), (9, GPU_TOKEN_PART + 1)];
    let shapes = scope.pick((part + 1, 13), more).into_iter();
    for_each(shapes.flat_map(|shape| [(shape, None), (shape, Some(3.0))]), |((vocabulary, tokens), cap)| {
        let targets: Vec<u32> =
            (0..tokens).map(|token| (vocabulary - 1 - token * 997 % vocabulary) as u32).collect();
        let (hidden, head) =
            (random(device, 1, [tokens, 24])?, weight(device, [vocabulary, 24], Format::Dense)?);
        let found = target_log_probs(&hidden, (&head, cap), &targets, true)?;
        let alone = target_log_probs(&hidden, (&head, cap), &targets, false)?;
        [found.values, alone.values].iter().chain(&found.gradients).map(Value::to_vec).collect()
    })
}

fn optimizer(device: &Device, scope: Scope) -> Results {
    let lens = [1, 300, MIN_8BIT_LEN + 257, cuda::adamw::STRETCH];
    for_each(scope.pick(true, [false]), |eight_bit| {
        let parameters = portable::try_map(lens, |len| parameter(device, len as u64, [1, len]))?;
        let mut adamw = AdamW::new(device, &parameters.each_ref(), eight_bit, None)?;
        let mut results = Vec::new();
        for seed in 0..3 {
            for Parameter { gradient, .. } in &parameters {
                // Added, so that a gradient that the last update left behind would show.
                gradient
                    .assign(&(gradient.tensor() + random_f32(device, seed, gradient.shape())?.tensor())?)?;
            }
            results.push(vec![adamw.squared_gradient_norm()? as f32]);
            // Powers of two keep the moments exact on every device, so that all round them to the same codes.
            adamw.update(&AdamStep {
                gradient_scale: 0.5,
                betas: [0.5, 0.75],
                beta_complements: [0.5, 0.25],
                epsilon: 1e-3,
                decay: 0.9,
                step_size: 0.1,
                variance_correction: 0.6,
            })?;
        }
        for one in &parameters {
            let (value, operand) = (one.value.to_vec()?, one.operand().to_vec()?);
            let rounded = Tensor::new(&value[..], &Cpu)?.to_dtype(device.dtype())?.to_dtype(DType::F32)?;
            results.extend([value, vec![if rounded.to_vec1::<f32>()? == operand { 1.0 } else { f32::NAN }]]);
        }
        Ok(results)
    })
}
