//! The checks of the operations that only some families use.

use peft_kernels::cpu::delta_rule::CHUNK;
use peft_kernels::quant::ggml;
use peft_kernels::{DeltaRule, Router, Runs, Segment};

use super::inputs::{
    QUANTIZED, Results, Sizes, both_ways, ggml_weight, on_host, parameter, random, random_f32,
};
use crate::error::Result;
use crate::ops::arrange::weigh_rows;
use crate::ops::convolution::{Convolution, convolve};
use crate::ops::delta_rule::{delta_rule, empty_states};
use crate::ops::device::Device;
use crate::ops::experts::{ExpertLayer, Routed, collect, dispatch, project_experts, route};
use crate::ops::host::try_map;
use crate::ops::lora::Lora;
use crate::ops::tape::{Tape, Var};
use crate::ops::value::Value;
use crate::ops::weight::{Format, Weight};

/// A row of `len` tokens, two that go on from inside it and from its end, and a row of its own.
fn forked(len: usize) -> Vec<Segment> {
    let mut segments: Vec<Segment> = Vec::new();
    for (own, parent) in [(len, 0), (3, 2), (2, len), (1, 0), (2, 2)] {
        let start = segments.last().map_or(0, |segment| segment.queries.end);
        segments.push(Segment { queries: start..start + own, keys: start..start + own, parent: 0..parent });
    }
    segments
}

pub fn convolution(device: &Device, sizes: Sizes) -> Results {
    let segments = &forked(6);
    let mut results = Vec::new();
    for cols in sizes.widths() {
        for (taps, bias) in [(4, None), (3, Some(random_f32(device, 4, [1, cols])?))] {
            let layer = Convolution { filter: random_f32(device, 3, [taps, cols])?, bias };
            results.extend(both_ways(device, [14, cols], |tape, x| convolve(tape, &x, &layer, segments))?);
        }
    }
    Ok(results)
}

pub fn recurrence(device: &Device, sizes: Sizes) -> Results {
    let mut results = Vec::new();
    for (len, key_dim, value_dim) in sizes.pick((7, 9, 5), [(CHUNK + 1, 3, 4), (3, 128, 17), (3, 8, 128)]) {
        let runs = &Runs::of(&forked(len));
        let rates = &[0.05, 0.5, 2.0, 0.2];
        let biases = &[0.0, -1.0, 0.5, 1.0];
        let spec = DeltaRule { runs, key_heads: 2, value_heads: 4, key_dim, value_dim, rates, biases };
        let inputs = delta_inputs(device, &spec)?;
        let d_out = random(device, 2, inputs[2].shape())?;
        let (out, gradients) =
            Tape::differentiate(inputs, d_out, |tape, inputs| delta_rule(tape, spec, inputs, None))?;
        results.extend(gradients.iter().chain([&out]).map(Value::to_vec).collect::<Results>()?);

        // Generation goes on from the states that its last call has left.
        let spec = DeltaRule { runs: &Runs::continuing(2), ..spec };
        let states = empty_states(device, &spec)?;
        for _ in 0..2 {
            let inputs = delta_inputs(device, &spec)?.map(Var::constant);
            let out = Tape::run(states.clone(), |tape, _| {
                Ok(delta_rule(tape, spec, inputs, Some(&states))?.into())
            })?;
            results.push(out.to_vec()?);
        }
    }
    Ok(results)
}

fn delta_inputs(device: &Device, spec: &DeltaRule) -> Result<[Value; 5]> {
    let keys = spec.key_heads * spec.key_dim;
    let widths = [keys, keys, spec.value_heads * spec.value_dim, spec.value_heads, spec.value_heads];
    try_map([0, 1, 2, 3, 4], |index| {
        // With keys much longer than 1, the state would grow without bound.
        let factor = if index == 1 { (2.0 / spec.key_dim as f64).sqrt() } else { 1.0 };
        Value::activations(
            device,
            &(on_host(10 + index as u64, [spec.runs.tokens(), widths[index]])? * factor)?,
        )
    })
}

pub fn experts(device: &Device, sizes: Sizes) -> Results {
    let mut results = Vec::new();
    let scales = [0.5, 1.0, 2.0, 1.5, 1.0];
    for (renormalizes, scales) in [(true, Some(&scales[..])), (false, None)] {
        let router = Router { experts: 5, chosen: 3, renormalizes, scales };
        for with_shares in [false, true] {
            results.extend(route_both_ways(device, router, with_shares)?);
        }
    }
    // The second leaves experts without rows, and the third gives each more rows than a GPU's tile has.
    for (tokens, experts, shape) in sizes.pick((45, 4, [72, 96]), [(2, 9, [8, 32]), (135, 2, [16, 32])]) {
        results.extend(layer_both_ways(device, tokens, experts, shape)?);
    }
    Ok(results)
}

/// The reference must choose the same experts, so every storage type holds these exactly. Some are equal.
fn logits_of(device: &Device, shape: [usize; 2]) -> Result<Value> {
    Value::activations(device, &((on_host(5, shape)? * 8.0)?.round()? / 4.0)?)
}

/// The weights or the shares, and the gradient of the logits.
fn route_both_ways(device: &Device, router: Router, with_shares: bool) -> Results {
    let tokens = 40;
    let shape = if with_shares { [tokens, 2 * router.experts] } else { [tokens * router.chosen, 1] };
    let logits = [logits_of(device, [tokens, router.experts])?];
    let (out, gradients) = Tape::differentiate(logits, random(device, 2, shape)?, |tape, [logits]| {
        let Routed { routing, weights, shares } = route(tape, &logits, router, with_shares)?;
        let Some(shares) = shares else { return Ok(weights) };
        let totals = collect(tape, &weights, &routing)?;
        weigh_rows(tape, &shares, &totals)
    })?;
    gradients.iter().chain([&out]).map(Value::to_vec).collect()
}

/// The output of a layer of experts, and the gradients of its input and of its adapter.
fn layer_both_ways(device: &Device, tokens: usize, experts: usize, shape: [usize; 2]) -> Results {
    let [outputs, inputs] = shape;
    let weight_of = |expert: usize| {
        let format = match expert % 4 {
            0 => QUANTIZED[0],
            1 => return ggml_weight(device, shape, ggml::Type::MXFP4),
            2 => Format::Int8,
            _ => Format::Dense,
        };
        Weight::new(device, on_host(20 + expert as u64, shape)?.to_dtype(device.dtype())?, format)
    };
    let weights = (0..experts).map(weight_of).collect::<Result<Vec<_>>>()?;
    let rank = 3;
    let a = parameter(device, 7, [experts * rank, inputs])?;
    let b = parameter(device, 8, [experts * outputs, rank])?;
    let lora = Lora { a, b, scale: 0.5, magnitude: None };
    let bias = random_f32(device, 6, [experts, outputs])?;
    let layer = ExpertLayer { weights: &weights, bias: Some(&bias), lora: Some(&lora) };

    let logits = Var::constant(logits_of(device, [tokens, experts])?);
    let router = Router { experts, chosen: 2, renormalizes: true, scales: None };
    let mut results = both_ways(device, [tokens, inputs], |tape, x| {
        let Routed { routing, .. } = route(tape, &logits, router, false)?;
        let sorted = dispatch(tape, &x, &routing)?;
        let projected = project_experts(tape, &sorted, layer, &routing)?;
        collect(tape, &projected, &routing)
    })?;
    results.extend([lora.a.gradient.to_vec()?, lora.b.gradient.to_vec()?]);
    Ok(results)
}
