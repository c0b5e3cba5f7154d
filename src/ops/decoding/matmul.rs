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

/// On a CPU, an `x·Aᵀ` of fewer products than this takes less time than the threads need to meet.
const MIN_SHARED_PRODUCTS: usize = 1 << 15;

/// `x·weightᵀ + the adapter's scale × x·Aᵀ·Bᵀ + bias + residual`
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    pub weight: Right<'a>,
    /// What the first term is multiplied by.
    pub scale: f32,
    pub lora: Option<&'a Lora>,
    /// [1, outputs], in f32.
    pub bias: Option<&'a Value>,
    pub residual: Option<&'a Value>,
}

impl<'a> Layer<'a> {
    pub fn plain(weight: impl Into<Right<'a>>) -> Self {
        Self { weight: weight.into(), scale: 1.0, lora: None, bias: None, residual: None }
    }

    fn output_shape(&self, x: &Value) -> [usize; 2] {
        [x.shape()[0], self.weight.shape()[0]]
    }

    fn check(&self, x: &Value) -> Result<()> {
        let shape @ [_, outputs] = self.output_shape(x);
        x.device().expect_same("decoding", self.weight.device())?;
        expect_shape("decoding", self.weight.shape(), [outputs, x.shape()[1]])?;
        if let Some(lora) = self.lora {
            let [rank, _] = lora.a.operand().shape();
            x.expect_beside("decoding", lora.a.operand(), [rank, x.shape()[1]])?;
            x.expect_beside("decoding", lora.b.operand(), [outputs, rank])?;
        }
        if let Some(bias) = self.bias {
            x.expect_beside("decoding", bias, [1, outputs])?;
        }
        self.residual.map_or(Ok(()), |residual| x.expect_beside("decoding", residual, shape))
    }

    fn has_small_adapter(&self, x: &Value) -> bool {
        let products = |[rank, depth]: [usize; 2]| x.shape()[0] * rank * depth;
        self.lora.is_none_or(|lora| products(lora.a.operand().shape()) < MIN_SHARED_PRODUCTS)
    }

    /// By training's matmuls, which stand in for the kernel.
    fn without_kernel(&self, x: &Value, reduced: Option<&Value>) -> Result<Value> {
        let x = Left::new(x);
        let adapter = reduced.map(Left::new).zip(self.lora);
        let mut terms = vec![x.times_transposed(self.weight).scaled(self.scale)];
        if let Some((reduced, lora)) = &adapter {
            terms.push(reduced.times_transposed(lora.b.operand()).scaled(lora.scale));
        }
        sum_from(self.residual.map_or(Start::Zero, Start::Large), self.bias, &terms)
    }

    fn on_gpu(
        &self,
        gpu: &dyn Accelerator,
        x: &Value,
        reduced: Option<&Value>,
        dtype: DType,
    ) -> Result<Value> {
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
        if let Some((reduced, lora)) = reduced.zip(self.lora) {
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
    let backend = x.device().backend_for(Operation::Decoding);
    let reduces_within =
        matches!(backend, Backend::Cpu { .. }) && layers.iter().all(|layer| layer.has_small_adapter(x));
    let reduced = if reduces_within { Vec::new() } else { reduce(x, layers)? };
    let mut reduced = reduced.iter();
    let pairs = layers.iter().map(|layer| (layer, layer.lora.and_then(|_| reduced.next())));
    match backend {
        Backend::Portable => pairs.map(|(layer, reduced)| layer.without_kernel(x, reduced)).collect(),
        Backend::Gpu(gpu) => pairs.map(|(layer, reduced)| layer.on_gpu(&**gpu, x, reduced, dtype)).collect(),
        Backend::Cpu { isa, integers } => {
            let locked = pairs.map(|(layer, reduced)| LockedLayer::new(layer, reduced));
            on_cpu(*isa, *integers, x, &locked.collect::<Result<Vec<_>>>()?)
        }
    }
}

/// `x·Aᵀ`, for each layer that has an adapter.
fn reduce(x: &Value, layers: &[Layer]) -> Result<Vec<Value>> {
    let thin = Vec::from_iter(layers.iter().filter_map(|layer| Some(Layer::plain(layer.lora?.a.operand()))));
    if thin.is_empty() { Ok(Vec::new()) } else { multiply(x, &thin, x.device().dtype()) }
}

struct LockedLayer<'a> {
    layer: &'a Layer<'a>,
    weight: LockedRight<'a>,
    /// A, B and their scale.
    adapter: Option<(LockedRight<'a>, Locked<'a>, f32)>,
    /// Without it, the kernel works out `x·Aᵀ`.
    reduced: Option<Locked<'a>>,
    bias: Option<Locked<'a>>,
    residual: Option<Locked<'a>>,
}

impl<'a> LockedLayer<'a> {
    fn new(layer: &'a Layer<'a>, reduced: Option<&'a Value>) -> Result<Self> {
        let lock = |value: &'a Value| Locked::new(value.tensor()?);
        let mut adapter = None;
        if let Some(Lora { a, b, scale, .. }) = layer.lora {
            adapter = Some((LockedRight::new(a.operand().into())?, lock(b.operand())?, *scale));
        }
        Ok(Self {
            layer,
            weight: LockedRight::new(layer.weight)?,
            adapter,
            reduced: reduced.map(lock).transpose()?,
            bias: layer.bias.map(lock).transpose()?,
            residual: layer.residual.map(lock).transpose()?,
        })
    }

    fn adapter<'t>(&'t self, x: &'t cpu::Left) -> Result<Option<cpu::Adapter<'t>>> {
        let Some((a, b, scale)) = &self.adapter else { return Ok(None) };
        let reduced = match &self.reduced {
            Some(reduced) => cpu::Reduced::Known(reduced.mat()?),
            None => cpu::Reduced::Product(cpu::Term { left: x, right: a.matrix()?, scale: 1.0 }),
        };
        Ok(Some(cpu::Adapter { reduced, b: b.mat()?, scale: *scale }))
    }
}

fn on_cpu(isa: Isa, integers: bool, x: &Value, layers: &[LockedLayer]) -> Result<Vec<Value>> {
    let locked_x = Locked::new(x.tensor()?)?;
    let left = &cpu::Left::new(locked_x.mat()?);
    let mut terms = Vec::new();
    let mut results = Vec::new();
    for LockedLayer { layer, weight, .. } in layers {
        terms.push([cpu::Term { left, right: weight.matrix()?, scale: layer.scale }]);
        results.push(Value::scratch(x.device(), layer.output_shape(x))?);
    }
    with_outputs(&Vec::from_iter(&results), |outs| {
        let mut sums = Vec::new();
        for ((out, terms), locked) in outs.into_iter().zip(&terms).zip(layers) {
            let start = match &locked.residual {
                Some(residual) => matmul::Start::Copy(residual.mat()?),
                None => matmul::Start::Zero,
            };
            let bias = locked.bias.as_ref().map(Locked::slice).transpose()?;
            sums.push(cpu::Sum { out, start, bias, terms, adapter: locked.adapter(left)? });
        }
        cpu::multiply(isa, integers, sums);
        Ok(())
    })?;
    Ok(results)
}
