//! The checks of the operations that train nothing.

use candle_core::DType;
use peft_kernels::Divergence;
use peft_kernels::cpu::attention::QUERY_BLOCK;
use peft_kernels::quant::ggml;
use peft_kernels::{Activation, Attention, Dropout, Norm, Segment};

use super::inputs::{
    QUANTIZED, Results, Scope, Sizes, both_ways, ggml_weight, noise, on_host, random, random_f32, token_keys,
    weight,
};
use crate::backend::Operation;
use crate::backend::calls::Squash;
use crate::error::Result;
use crate::ops::arrange::{add, mean_rows, scale, select_rows, split_columns, weigh_rows};
use crate::ops::attention::attend;
use crate::ops::device::Device;
use crate::ops::divergence;
use crate::ops::host::try_map;
use crate::ops::layers::{Normalizer, RopeTables, activate, normalize, rotate, squash};
use crate::ops::log_probs::{GPU_TOKEN_PART, TOKEN_PART, VOCABULARY_PART, target_log_probs};
use crate::ops::rows::{drop_out, scale_rows, subtract};
use crate::ops::tape::{Tape, Var};
use crate::ops::value::Value;
use crate::ops::weight::{Format, Weight};

pub fn rows(device: &Device, sizes: Sizes) -> Results {
    let keys = token_keys(5);
    let dropout = Some(Dropout { rate: 0.3, token_keys: &keys, module_key: 7 });
    let mut results = Vec::new();
    for cols in sizes.widths() {
        let shape = [5, cols];
        let x = random(device, 3, shape)?;
        let dropped = drop_out(&x, dropout)?;
        results.push(subtract(&random(device, 4, shape)?, &dropped)?.to_vec()?);
        results.push(scale_rows(&x, &noise(4, [1, 5]))?.to_vec()?);
        results.push(Value::concatenated(&[&x, &dropped])?.to_vec()?);
        results.extend(both_ways(device, shape, |tape, x| select_rows(tape, &x, &[4, 0, 4, 2]))?);
        results.extend(both_ways(device, shape, |tape, x| mean_rows(tape, &x, &[1..4, 0..0, 3..5]))?);
        results.extend(both_ways(device, [5, cols + 1], |tape, x| {
            let [rows, factors] = split_columns(tape, &x, [cols, 1])?;
            weigh_rows(tape, &rows, &factors)
        })?);
        results.extend(both_ways(device, [5, 2 * cols], |tape, x| {
            let [left, right] = split_columns(tape, &x, [cols, cols])?;
            // The halves are weighted differently, so that a swap of their gradients shows.
            let doubled = add(tape, &right, &right)?;
            add(tape, &left, &doubled)
        })?);
    }
    Ok(results)
}

pub fn norms(device: &Device, sizes: Sizes) -> Results {
    let mut results = Vec::new();
    for cols in sizes.widths() {
        for centred in [false, true] {
            let weight = random_f32(device, 3, [1, cols])?;
            let bias = if centred { Some(random_f32(device, 4, [1, cols])?) } else { None };
            let layer = Normalizer { norm: Norm { centred, epsilon: 1e-2 }, weight, bias };
            results.extend(both_ways(device, [5, cols], |tape, x| normalize(tape, &x, &layer))?);
        }
    }
    Ok(results)
}

pub fn rope(device: &Device, sizes: Sizes) -> Results {
    let mut results = Vec::new();
    for half in sizes.pick(sizes.head_dims()[0] / 2, [1, 7, 8, 9, 100]) {
        for head_dim in [2 * half, 2 * half + 3, 8 * half] {
            let tables = RopeTables {
                cos: random_f32(device, 4, [5, half])?,
                sin: random_f32(device, 5, [5, half])?,
                head_dim,
            };
            results.extend(both_ways(device, [5, 3 * head_dim], |tape, x| rotate(tape, x, &tables))?);
        }
    }
    Ok(results)
}

pub fn activations(device: &Device, sizes: Sizes) -> Results {
    let mut results = Vec::new();
    for cols in sizes.widths() {
        let shape = [3, cols];
        // It is wide enough to reach both flat ends.
        let wide = Var::constant(Value::activations(device, &(on_host(3, shape)? * 8.0)?)?);
        for kind in [Activation::Silu, Activation::Gelu, Activation::GeluTanh] {
            results.extend(both_ways(device, shape, |tape, x| activate(tape, kind, x, None))?);
            results.extend(both_ways(device, shape, |tape, x| activate(tape, kind, x, Some(wide.clone())))?);
            results.extend(both_ways(device, shape, |tape, x| activate(tape, kind, wide.clone(), Some(x)))?);
        }
        for kind in [Activation::Sigmoid, Activation::Identity, Activation::ClampedSwiglu] {
            results.extend(both_ways(device, [3, 2 * cols], |tape, x| {
                let [gate, up] = split_columns(tape, &x, [cols, cols])?;
                let [gate, up] = try_map([gate, up], |side| scale(tape, &side, vec![1.0, 8.0, 16.0]))?;
                activate(tape, kind, gate, Some(up))
            })?);
        }
        for kind in [Squash::Tanh, Squash::Relu] {
            results.extend(both_ways(device, shape, |tape, x| squash(tape, x, kind))?);
        }
    }
    Ok(results)
}

/// The shapes have an odd length, a last block that is short, and more than one group of blocks.
fn quantized_shapes(sizes: Sizes) -> impl Iterator<Item = ([usize; 2], Format)> {
    let shapes = sizes.pick([9, 72], [[1, 1], [7, 9], [3, 300], [9, 2056]]);
    shapes.into_iter().flat_map(|shape| QUANTIZED.map(|format| (shape, format)))
}

pub fn expansion(device: &Device, sizes: Sizes) -> Results {
    // On a device of its own, the CPU makes the codes and selects the rows.
    let device = device.variant(device.backend_for(Operation::Expand).clone(), device.dtype());
    device.fall_back(Operation::Rows);
    device.fall_back(Operation::Quantize);
    let expand = |(shape, format): ([usize; 2], Format)| {
        let backwards: Vec<u32> = (0..shape[0] as u32).rev().collect();
        weight(&device, shape, format)?.rows(&backwards)?.to_vec()
    };
    let mut results = quantized_shapes(sizes).map(expand).collect::<Results>()?;
    for kind in ggml::Type::ALL {
        results.push(ggml_weight(&device, [2, 2 * kind.block_len()], kind)?.rows(&[1, 0])?.to_vec()?);
    }
    Ok(results)
}

pub fn quantization(device: &Device, sizes: Sizes) -> Results {
    let mut results = Vec::new();
    // Files have all three types, whatever the device's.
    for stored in sizes.pick(DType::BF16, [DType::F16, DType::F32]) {
        for (shape, format) in quantized_shapes(sizes) {
            let weight = Weight::new(device, on_host(9, shape)?.to_dtype(stored)?, format)?;
            results.push(weight.expand()?.flatten_all()?.to_vec1()?);
        }
    }
    Ok(results)
}

pub fn attention(device: &Device, sizes: Sizes) -> Results {
    let tile = sizes.tiles.attention_rows;
    let around = |edge: usize| [edge - 1, edge, edge + 1];
    let mut results = Vec::new();
    for head_dim in sizes.head_dims() {
        // Narrow heads are cheap, so they try every length and every kind of mask.
        let is_narrow = head_dim < 16;
        let lens = match sizes.scope {
            Scope::Thorough if is_narrow => {
                [&[1, 2 * tile + 18][..], &around(QUERY_BLOCK), &around(tile)].concat()
            }
            _ => vec![tile + 3, 5],
        };
        let segments = segments_of(&lens);
        let keys = token_keys(segments[lens.len()].queries.end);
        let (heads, kv_heads) = if is_narrow { (4, 2) } else { (2, 1) };
        let bias_of = |segment: &Segment| noise(3, [heads * segment.queries.len(), segment.context_len()]);
        let bias: Vec<_> = segments.iter().map(bias_of).collect();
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
            sinks: None,
            dropout: None,
        };
        let dropout = Some(Dropout { rate: 0.25, token_keys: &keys, module_key: 1 });
        let biased = Attention { causal: false, bias: Some(&bias), ..plain };
        let sinks = Some(&[2.5, -1.0, 0.5, 4.0][..heads]);
        let mut specs =
            vec![plain, Attention { window: Some(20), score_cap: Some(1.5), sinks, dropout, ..biased }];
        if is_narrow {
            specs.extend([Attention { window: Some(7), sinks, ..plain }, biased]);
        }
        for spec in specs {
            results.extend(attend_both_ways(device, spec, keys.len())?);
        }
    }
    Ok(results)
}

/// A prefix of nine tokens, and then a segment of each length. These see all, none or a part of the prefix.
fn segments_of(lens: &[usize]) -> Vec<Segment> {
    let mut segments = vec![Segment { queries: 0..9, keys: 0..9, parent: 0..0 }];
    for (index, len) in lens.iter().enumerate() {
        let start = segments[index].queries.end;
        let parent = [0..9, 0..0, 2..7][index % 3].clone();
        segments.push(Segment { queries: start..start + len, keys: start..start + len, parent });
    }
    segments
}

fn attend_both_ways(device: &Device, spec: Attention, tokens: usize) -> Results {
    let shapes = [spec.heads, spec.kv_heads, spec.kv_heads].map(|count| [tokens, count * spec.head_dim]);
    let inputs = try_map([0, 1, 2], |index| random(device, 10 + index as u64, shapes[index]))?;
    let d_out = random(device, 2, shapes[0])?;
    let (out, gradients) = Tape::differentiate(inputs, d_out, |tape, inputs| attend(tape, spec, inputs))?;
    gradients.iter().chain([&out]).map(Value::to_vec).collect()
}

pub fn head(device: &Device, sizes: Sizes) -> Results {
    let part = VOCABULARY_PART;
    let more = [(part - 1, 1), (part, 7), (3 * part + 2, 20), (40, TOKEN_PART + 1), (9, GPU_TOKEN_PART + 1)];
    let mut results = Vec::new();
    for (vocabulary, tokens) in sizes.pick((part + 1, 13), more) {
        let targets: Vec<u32> =
            (0..tokens).map(|token| (vocabulary - 1 - token * 997 % vocabulary) as u32).collect();
        let hidden = random(device, 1, [tokens, 24])?;
        let head = weight(device, [vocabulary, 24], Format::Dense)?;
        for cap in [None, Some(3.0)] {
            let trained = target_log_probs(&hidden, (&head, cap), &targets, true)?;
            let scored = target_log_probs(&hidden, (&head, cap), &targets, false)?;
            let values = [&trained.values, &scored.values].into_iter().chain(&trained.gradients);
            results.extend(values.map(Value::to_vec).collect::<Result<Vec<_>>>()?);
        }
    }
    results.extend(divergences(device, sizes)?);
    Ok(results)
}

fn divergences(device: &Device, sizes: Sizes) -> Results {
    let mut results = Vec::new();
    for (vocabulary, tokens) in sizes.pick((37, 2), [(16, 1), (15, 3), (1100, 3)]) {
        // Each side has other spare columns.
        let student = random(device, 1, [tokens, vocabulary + 3])?;
        let teacher = random(device, 2, [tokens, vocabulary + 1])?;
        for (beta, caps) in [(0.0, [None, Some(0.8)]), (0.3, [None; 2]), (1.0, [Some(0.7), None])] {
            let settings = Divergence { vocabulary, caps, temperature: 0.25, beta, scale: 3.0 };
            let found = divergence::of_logits(&student, &teacher, settings, true)?;
            for values in [&found.values].into_iter().chain(&found.gradient) {
                results.push(values.to_vec()?);
            }
        }
    }
    Ok(results)
}
