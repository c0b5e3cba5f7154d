//! The check of a joined block. Its reference is the same block as separate operations.

use candle_core::DType;
use peft_kernels::{Activation, Norm};

use super::inputs::{QUANTIZED, Results, Sizes, both_ways, noise, on_host, random_f32};
use crate::error::{Error, Result};
use crate::ops::arrange::{add, reshape, select_rows, split_columns};
use crate::ops::device::{Backend, Device};
use crate::ops::joined::{BlockLayers, Heads, JoinedBlock};
use crate::ops::layers::{Normalizer, RopeTables, activate, normalize, rotate};
use crate::ops::lora::{Lora, Projection};
use crate::ops::parameter::Parameter;
use crate::ops::project::{project, project_onto};
use crate::ops::tape::{Tape, Var};
use crate::ops::value::Value;
use crate::ops::weight::{Format, Weight};

#[derive(Clone, Copy)]
enum Branch {
    Attention,
    Mlp,
}

#[derive(Clone, Copy)]
struct Case {
    /// Only this branch runs, so the other must have no adapters.
    branch: Branch,
    tokens: usize,
    hidden: usize,
    intermediate: usize,
    head_dim: usize,
    format: Format,
    /// The ranks of q, k, v, o, gate, up and down. A layer of rank 0 has no adapter.
    ranks: [usize; 7],
    /// Whether one layer gives q, k and v, and one gives the gate and `up`. They take the ranks of q and the gate.
    is_fused: bool,
    has_biases: bool,
    has_head_norms: bool,
}

pub fn blocks(device: &Device, sizes: Sizes) -> Results {
    let attention = Case {
        branch: Branch::Attention,
        tokens: 7,
        hidden: 24,
        intermediate: 40,
        head_dim: sizes.head_dims()[0].next_multiple_of(2),
        format: QUANTIZED[0],
        ranks: [8, 0, 3, 4, 0, 0, 0],
        is_fused: false,
        has_biases: true,
        has_head_norms: false,
    };
    let normed = Case {
        format: Format::Int8,
        ranks: [4, 0, 0, 0, 0, 0, 0],
        is_fused: true,
        has_biases: false,
        has_head_norms: true,
        ..attention
    };
    let mlp = Case { branch: Branch::Mlp, head_dim: 8, ranks: [0, 0, 0, 0, 5, 16, 8], ..attention };
    let over_a_block = 8 * (sizes.tiles.row_threads + 1);
    let more = [
        // A dense weight is joined only for as many tokens as it has inputs.
        Case { tokens: 24, head_dim: 6, format: Format::Dense, ranks: [30, 30, 5, 0, 0, 0, 0], ..attention },
        // These heads have more groups of channels than a warp has lanes.
        Case { head_dim: 66, format: QUANTIZED[1], ..normed },
        Case { head_dim: 528, ..normed },
        Case { intermediate: over_a_block, ranks: [0, 0, 0, 0, 0, 0, 8], is_fused: true, ..mlp },
    ];
    let mut cases = sizes.pick(attention, more);
    cases.extend([normed, mlp]);

    // A branch rounds many times, so a reference that rounded too would use up much of the tolerance.
    let reference = device.variant(Backend::Portable, DType::F32);
    let device = if device.is_gpu() { device } else { &reference };
    let mut results = Vec::new();
    for case in cases {
        results.extend(case.results(device)?);
    }
    Ok(results)
}

struct Linear {
    weight: Weight,
    bias: Option<Value>,
    lora: Option<Lora>,
}

impl Linear {
    fn projection(&self) -> Projection<'_> {
        Projection { weight: &self.weight, bias: self.bias.as_ref(), lora: self.lora.as_ref(), dropout: None }
    }
}

impl Case {
    /// Layer number `index` of the seven. Its base and its adapter both keep the size of their input, so that no
    /// term of the block hides another.
    fn linear(self, device: &Device, index: usize, [outputs, inputs]: [usize; 2]) -> Result<Linear> {
        let seed = 10 * (index as u64 + 1);
        let matrix = |seed, shape: [usize; 2]| -> Result<_> {
            Ok((on_host(seed, shape)? / (shape[1] as f64).sqrt())?)
        };
        let weight =
            Weight::new(device, matrix(seed, [outputs, inputs])?.to_dtype(DType::BF16)?, self.format)?;
        let bias = if self.has_biases { Some(random_f32(device, seed + 1, [1, outputs])?) } else { None };
        let rank = self.ranks[index];
        if rank == 0 {
            return Ok(Linear { weight, bias, lora: None });
        }
        let parameter =
            |seed, shape| Parameter::new(device, matrix(seed, shape)?.flatten_all()?.to_vec1()?, shape);
        let a = parameter(seed + 2, [rank, inputs])?;
        let b = parameter(seed + 3, [outputs, rank])?;
        let scale = 1.25 + 0.125 * index as f32;
        Ok(Linear { weight, bias, lora: Some(Lora { a, b, scale, magnitude: None }) })
    }

    /// The layers that give `widths`, of which the first has the number `first`.
    fn inputs(self, device: &Device, first: usize, widths: &[usize]) -> Result<Vec<Linear>> {
        if self.is_fused {
            return Ok(vec![self.linear(device, first, [widths.iter().sum(), self.hidden])?]);
        }
        (first..)
            .zip(widths)
            .map(|(index, width)| self.linear(device, index, [*width, self.hidden]))
            .collect()
    }

    fn results(self, device: &Device) -> Results {
        let Self { tokens, hidden, intermediate, head_dim, .. } = self;
        // There are several heads of keys, and the layers' sizes are multiples of 8.
        let keys = if head_dim.is_multiple_of(4) { 2 * head_dim } else { 4 * head_dim };
        let attention_inputs = self.inputs(device, 0, &[2 * keys, keys, keys])?;
        let attention_output = self.linear(device, 3, [hidden, 2 * keys])?;
        let mlp_inputs = self.inputs(device, 4, &[intermediate; 2])?;
        let mlp_output = self.linear(device, 6, [hidden, intermediate])?;
        let attention_norm = norm(device, 3, hidden)?;
        let mlp_norm = norm(device, 4, hidden)?;
        let head_norms = [norm(device, 5, head_dim)?, norm(device, 6, head_dim)?];
        let angles = [tokens, head_dim / 2];
        let rope =
            RopeTables { cos: random_f32(device, 7, angles)?, sin: random_f32(device, 8, angles)?, head_dim };
        let layers = BlockLayers {
            attention_norm: &attention_norm,
            attention_inputs: attention_inputs.iter().map(Linear::projection).collect(),
            heads: Heads {
                query_channels: 2 * keys,
                key_channels: keys,
                norms: self.has_head_norms.then_some(head_norms.each_ref()),
                rope: &rope,
            },
            attention_output: attention_output.projection(),
            mlp_norm: &mlp_norm,
            mlp_inputs: mlp_inputs.iter().map(Linear::projection).collect(),
            activation: if self.is_fused { Activation::GeluTanh } else { Activation::Silu },
            mlp_output: mlp_output.projection(),
        };

        let linears = attention_inputs.iter().chain(&mlp_inputs).chain([&attention_output, &mlp_output]);
        let adapters = linears.filter_map(|linear| linear.lora.as_ref());
        let gradients: Vec<_> = adapters.flat_map(|lora| [&lora.a.gradient, &lora.b.gradient]).collect();
        // The pass must add to the gradients that are there.
        for gradient in &gradients {
            gradient.assign(&(on_host(9, gradient.shape())? * 0.25)?)?;
        }
        let twice: Vec<u32> = (0..tokens as u32).flat_map(|token| [token; 2]).collect();
        let mut results = both_ways(device, [tokens, hidden], |tape, x| match self.branch {
            _ if device.is_gpu() => joined(tape, layers, self.branch, x, &twice),
            Branch::Attention => separate_attention(tape, layers, x, &twice),
            Branch::Mlp => separate_mlp(tape, layers, x),
        })?;
        for gradient in gradients {
            results.push(gradient.to_vec()?);
        }
        Ok(results)
    }
}

/// An RMSNorm whose weights are between 0.5 and 1.5.
fn norm(device: &Device, seed: u64, channels: usize) -> Result<Normalizer> {
    let weights = noise(seed, [1, channels]).into_iter().map(|value| 1.0 + 0.5 * value);
    let weight = Value::from_vec(device, weights.collect(), [1, channels])?;
    Ok(Normalizer { norm: Norm { centred: false, epsilon: 1e-2 }, weight, bias: None })
}

/// It stands in for attention, which has a check of its own. `twice` has each token's number twice.
fn mix<'a>(tape: &mut Tape<'a>, [q, k, v]: [Var; 3], twice: &'a [u32]) -> Result<Var> {
    // The values count double, so that a swap of their gradient with the keys' shows.
    let doubled = add(tape, &v, &v)?;
    let sum = add(tape, &k, &doubled)?;
    let repeated = select_rows(tape, &sum, twice)?;
    let as_wide = reshape(tape, &repeated, q.value.shape())?;
    add(tape, &q, &as_wide)
}

fn joined<'a>(
    tape: &mut Tape<'a>,
    layers: BlockLayers<'a>,
    branch: Branch,
    x: Var,
    twice: &'a [u32],
) -> Result<Var> {
    let block = JoinedBlock::new(tape, layers, x.value.shape()[0])?;
    let block = block.ok_or_else(|| Error::failure("the check's layers cannot be joined"))?;
    if let Branch::Mlp = branch {
        return block.mlp(tape, x)?.get();
    }
    let (projected, residual) = block.before_attention(tape, x)?;
    let attended = mix(tape, projected, twice)?;
    block.after_attention(tape, attended, residual)
}

fn separate_attention<'a>(
    tape: &mut Tape<'a>,
    layers: BlockLayers<'a>,
    x: Var,
    twice: &'a [u32],
) -> Result<Var> {
    let Heads { query_channels, key_channels, norms, rope } = layers.heads;
    let normed = normalize(tape, &x, layers.attention_norm)?;
    let widths = [query_channels, key_channels, key_channels];
    let mut projected = project_separately(tape, &normed, &layers.attention_inputs, widths)?;
    for (index, part) in projected[..2].iter_mut().enumerate() {
        if let Some(norms) = norms {
            let head_dim = norms[index].weight.len();
            let by_head = reshape(tape, part, [part.value.len() / head_dim, head_dim])?;
            let normed = normalize(tape, &by_head, norms[index])?;
            *part = reshape(tape, &normed, part.value.shape())?;
        }
        *part = rotate(tape, part.clone(), rope)?;
    }
    let attended = mix(tape, projected, twice)?;
    project_onto(tape, &attended, layers.attention_output, None, &x)?.get()
}

fn separate_mlp<'a>(tape: &mut Tape<'a>, layers: BlockLayers<'a>, x: Var) -> Result<Var> {
    let normed = normalize(tape, &x, layers.mlp_norm)?;
    let [_, intermediate] = layers.mlp_output.weight.shape();
    let [gate, up] = project_separately(tape, &normed, &layers.mlp_inputs, [intermediate; 2])?;
    let activated = activate(tape, layers.activation, gate, Some(up))?;
    project_onto(tape, &activated, layers.mlp_output, None, &x)?.get()
}

fn project_separately<'a, const N: usize>(
    tape: &mut Tape<'a>,
    x: &Var,
    layers: &[Projection<'a>],
    widths: [usize; N],
) -> Result<[Var; N]> {
    if let Ok(layers) = layers.try_into() {
        return project(tape, x, layers);
    }
    let [fused] = project(tape, x, [layers[0]])?;
    split_columns(tape, &fused, widths)
}
