//! The sizes and the seeded inputs of the checks.

use candle_core::{Device::Cpu, Tensor};
use peft_kernels::quant::four_bit::{FP4, NF4};
use peft_kernels::quant::ggml;
use peft_kernels::random::Key;

use crate::backend::Tiles;
use crate::error::Result;
use crate::ops::device::Device;
use crate::ops::lora::Lora;
use crate::ops::parameter::Parameter;
use crate::ops::tape::{Tape, Var};
use crate::ops::value::Value;
use crate::ops::weight::{Format, Packed, Weight};

/// Each list is compared with the reference's by itself.
pub type Results = Result<Vec<Vec<f32>>>;

pub const QUANTIZED: [Format; 3] = [
    Format::FourBit { levels: &NF4, double: true },
    Format::FourBit { levels: &FP4, double: false },
    Format::Int8,
];

#[derive(Debug, Clone, Copy)]
pub enum Scope {
    /// The kernels that a model with such heads would use.
    Quick { head_dim: usize },
    /// Every variant, across the edges of its tiles.
    Thorough,
}

#[derive(Clone, Copy)]
pub struct Sizes {
    pub scope: Scope,
    pub tiles: Tiles,
}

impl Sizes {
    /// The quick case, and in a thorough check `more` too.
    pub fn pick<T>(self, quick: T, more: impl IntoIterator<Item = T>) -> Vec<T> {
        let mut cases = vec![quick];
        if let Scope::Thorough = self.scope {
            cases.extend(more);
        }
        cases
    }

    /// The lengths of rows: with and without 16-byte loads, under one warp and over one block.
    pub fn widths(self) -> Vec<usize> {
        let over_a_block = self.tiles.row_threads + 1;
        self.pick(8 * 40, [2, 7, 8, 17, 33, over_a_block, 8 * over_a_block])
    }

    pub fn head_dims(self) -> Vec<usize> {
        match self.scope {
            Scope::Quick { head_dim } => vec![head_dim],
            Scope::Thorough => vec![64, 5, 128, 200],
        }
    }
}

pub fn noise(seed: u64, [rows, cols]: [usize; 2]) -> Vec<f32> {
    Key::new(seed).uniform(rows * cols, 1.0)
}

pub fn on_host(seed: u64, shape: [usize; 2]) -> Result<Tensor> {
    Ok(Tensor::from_vec(noise(seed, shape), &shape, &Cpu)?)
}

pub fn random(device: &Device, seed: u64, shape: [usize; 2]) -> Result<Value> {
    Value::activations(device, &on_host(seed, shape)?)
}

pub fn random_f32(device: &Device, seed: u64, shape: [usize; 2]) -> Result<Value> {
    Value::from_vec(device, noise(seed, shape), shape)
}

pub fn parameter(device: &Device, seed: u64, shape: [usize; 2]) -> Result<Parameter> {
    Parameter::new(device, noise(seed, shape), shape)
}

pub fn weight(device: &Device, shape: [usize; 2], format: Format) -> Result<Weight> {
    Weight::new(device, on_host(9, shape)?.to_dtype(device.dtype())?, format)
}

/// Random blocks, with scales that keep their values near 1.
pub fn ggml_weight(device: &Device, shape: [usize; 2], kind: ggml::Type) -> Result<Weight> {
    let block_of = |number: u64| {
        let key = Key::new(kind as u64).with(number);
        let mut block = Vec::from_iter((0..kind.block_bytes()).map(|at| key.with(at as u64).bits() as u8));
        if kind == ggml::Type::MXFP4 {
            block[0] = 122 + block[0] % 4;
        }
        for at in kind.scale_places() {
            // These are the high bits of a scale of about 2^-8, of either sign.
            block[at + 1] = block[at + 1] & 0x83 | 0x1c;
        }
        block
    };
    let blocks = (0..(shape[0] * shape[1] / kind.block_len()) as u64).flat_map(block_of);
    let parts = vec![Tensor::from_iter(blocks, &Cpu)?];
    Weight::from_packed(device, Packed { shape, format: Format::Ggml(kind), parts, nested_offset: 0.0 })
}

/// An adapter for a weight of [outputs, inputs].
pub fn lora(device: &Device, [outputs, inputs]: [usize; 2], rank: usize) -> Result<Lora> {
    let a = parameter(device, 7, [rank, inputs])?;
    let b = parameter(device, 8, [outputs, rank])?;
    Ok(Lora { a, b, scale: 0.5, magnitude: None })
}

pub fn token_keys(count: usize) -> Vec<u32> {
    noise(5, [1, count]).into_iter().map(f32::to_bits).collect()
}

/// The output of `forward` on random input, and the input's gradient.
pub fn both_ways<'a>(
    device: &Device,
    shape: [usize; 2],
    forward: impl FnOnce(&mut Tape<'a>, Var) -> Result<Var>,
) -> Results {
    let input = random(device, 1, shape)?;
    let (output, recording) = Tape::record(input, true, |tape, x| Ok(forward(tape, x)?.into()))?;
    let output = output.get()?.value;
    let gradient = recording.backward(random(device, 2, output.shape())?)?;
    [output].iter().chain(&gradient).map(Value::to_vec).collect()
}
