//! Matmuls that read each weight once, in its stored format, for all rows.

use candle_core::DType;
use peft_kernels::cpu::Isa;
use peft_kernels::cpu::matmul::{self, decoding as cpu};

use crate::backend::calls::{DecodeMatmul, DecodeTerm, Source};
use crate::backend::cpu::Locked;
use crate::backend::{Accelerator, Operation};
use crate::error::Result;
use crate::ops::device::Backend;
use crate::ops::host::with_outputs;
use crate::ops::lora::Lora;
use crate::ops::matmul::{Left, LockedRight, Right, Start, sum_from};
use crate::ops::value::{Value, expect_shape, optional_buffer};

/// `x·weightᵀ + scale × reduced·Bᵀ + bias + residual`
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    pub weight: Right<'a>,
    /// What the first term is multiplied by.
    pub scale: f32,
    /// `x·Aᵀ`, and the adapter.
    pub adapter: Option<(&'a Value, &'a Lora)>,
    /// [1, outputs], in f32.
    pub bias: Option<&'a Value>,
    pub residual: Option<&'a Value>,
}

impl<'a> Layer<'a> {
    pub fn plain(weight: impl Into<Right<'a>>) -> Self {
        Self { weight: weight.into(), scale: 1.0, adapter: None, bias: None, residual: None }
    }

    fn output_shape(&self, x: &Value) -> [usize; 2] {
        [x.shape()[0], self.weight.shape()[0]]
    }

    fn check(&self, x: &Value) -> Result<()> {
        let shape @ [rows, outputs] = self.output_shape(x);
        x.device().expect_same("decoding", self.weight.device())?;
        expect_shape("decoding", self.weight.shape(), [outputs, x.shape()[1]])?;
        if let Some((reduced, lora)) = self.adapter {
            let [_, rank] = reduced.shape();
            x.expect_beside("decoding", reduced, [rows, rank])?;
            x.expect_beside("decoding", lora.b.operand(), [outputs, rank])?;
        }
        if let Some(bias) = self.bias {
            x.expect_beside("decoding", bias, [1, outputs])?;
        }
        self.residual.map_or(Ok(()), |residual| x.expect_beside("decoding", residual, shape))
    }

    /// By training's matmuls, which stand in for the kernel.
    fn without_kernel(&self, x: &Value) -> Result<Value> {
        let x = Left::new(x);
        let adapter = self.adapter.map(|(reduced, lora)| (Left::new(reduced), lora));
        let mut terms = vec![x.times_transposed(self.weight).scaled(self.scale)];
        if let Some((reduced, lora)) = &adapter {
            terms.push(reduced.times_transposed(lora.b.operand()).scaled(lora.scale));
        }
        sum_from(self.residual.map_or(Start::Zero, Start::Large), self.bias, &terms)
    }

    fn on_gpu(&self, gpu: &dyn Accelerator, x: &Value, dtype: DType) -> Result<Value> {
        let expanded;
        let right = match self.weight {
            Right::Value(value) => Source::Dense(value.buffer()?),
            Right::Frozen(weight) if x.shape()[1].is_multiple_of(8) => weight.source()?,
            Right::Frozen(weight) => {
                expanded = weight.expanded()?;
                Source::Dense(expanded.buffer()?)
            }
        };
        let mut terms = vec![DecodeTerm { left: x.buffer()?, right, scale: self.scale }];
        if let Some((reduced, lora)) = self.adapter {
            let right = Source::Dense(lora.b.operand().buffer()?);
            terms.push(DecodeTerm { left: reduced.buffer()?, right, scale: lora.scale });
        }
        let out = Value::scratch_as(x.device(), self.output_shape(x), dtype)?;
        gpu.decode_matmul(DecodeMatmul {
            out: out.buffer()?,
            terms: &terms,
            bias: optional_buffer(self.bias)?,
            residual: optional_buffer(self.residual)?,
        })?;
        Ok(out)
    }
}

/// Applies several layers to one input. A GPU's kernel gives `dtype`: its storage type, or f32.
pub fn multiply(x: &Value, layers: &[Layer], dtype: DType) -> Result<Vec<Value>> {
    for layer in layers {
        layer.check(x)?;
    }
    match x.device().backend_for(Operation::Decoding) {
        Backend::Portable => layers.iter().map(|layer| layer.without_kernel(x)).collect(),
        Backend::Cpu { isa, integers } => on_cpu(*isa, *integers, x, layers),
        Backend::Gpu(gpu) => layers.iter().map(|layer| layer.on_gpu(&**gpu, x, dtype)).collect(),
    }
}

struct LockedLayer<'a> {
    weight: LockedRight<'a>,
    adapter: Option<(Locked<'a>, LockedRight<'a>, f32)>,
    bias: Option<Locked<'a>>,
    residual: Option<Locked<'a>>,
}

impl<'a> LockedLayer<'a> {
    fn new(layer: &Layer<'a>) -> Result<Self> {
        let lock = |value: &'a Value| Locked::new(value.tensor()?);
        let mut adapter = None;
        if let Some((reduced, lora)) = layer.adapter {
            adapter = Some((lock(reduced)?, LockedRight::new(lora.b.operand().into())?, lora.scale));
        }
        Ok(Self {
            weight: LockedRight::new(layer.weight)?,
            adapter,
            bias: layer.bias.map(lock).transpose()?,
            residual: layer.residual.map(lock).transpose()?,
        })
    }
}

fn on_cpu(isa: Isa, integers: bool, x: &Value, layers: &[Layer]) -> Result<Vec<Value>> {
    let locked_x = Locked::new(x.tensor()?)?;
    let left = cpu::Left::new(locked_x.mat()?);
    let locked = layers.iter().map(LockedLayer::new).collect::<Result<Vec<_>>>()?;
    let mut reduced = Vec::new();
    for (values, ..) in locked.iter().filter_map(|layer| layer.adapter.as_ref()) {
        reduced.push(cpu::Left::new(values.mat()?));
    }

    let mut reduced = reduced.iter();
    let mut all_terms = Vec::new();
    let mut results = Vec::new();
    for (layer, locked) in layers.iter().zip(&locked) {
        let mut terms = vec![cpu::Term { left: &left, right: locked.weight.matrix()?, scale: layer.scale }];
        for ((_, b, scale), left) in locked.adapter.iter().zip(&mut reduced) {
            terms.push(cpu::Term { left, right: b.matrix()?, scale: *scale });
        }
        all_terms.push(terms);
        results.push(Value::scratch(x.device(), layer.output_shape(x))?);
    }
    with_outputs(&Vec::from_iter(&results), |outs| {
        let mut sums = Vec::new();
        for ((out, terms), locked) in outs.into_iter().zip(&all_terms).zip(&locked) {
            let start = match &locked.residual {
                Some(residual) => matmul::Start::Copy(residual.mat()?),
                None => matmul::Start::Zero,
            };
            sums.push(cpu::Sum {
                out,
                start,
                bias: locked.bias.as_ref().map(Locked::slice).transpose()?,
                terms,
            });
        }
        cpu::multiply(isa, integers, sums);
        Ok(())
    })?;
    Ok(results)
}
