//! Brings tensors to their device one at a time, so that the full-precision model is never resident.

use candle_core::{DType, Tensor};

use crate::adapter::{Kind, Module};
use crate::error::Result;
use crate::files::tensors::Tensors;
use crate::model::families::names::fused_biases;
use crate::model::{Base, Pass};
use crate::ops::{Device, Format, Normalizer, Projection, Value, Weight};
use peft_kernels::random::Key;

/// A frozen linear layer.
pub struct Linear {
    pub path: String,
    weight: Weight,
    bias: Option<Value>,
}

impl Linear {
    /// With its adapter, if it has one.
    pub fn under<'a>(&'a self, pass: &'a Pass) -> Projection<'a> {
        let lora = pass.adapter.and_then(|adapter| adapter.layer(&self.path));
        let dropout =
            pass.dropout(pass.adapter.map(|adapter| adapter.settings.dropout as f32), &self.path, "");
        Projection { weight: &self.weight, bias: self.bias.as_ref(), lora, dropout }
    }
}

pub struct Loader<'a> {
    pub base: &'a Base,
    /// Where the next tensors go.
    pub device: Device,
    pub files: &'a dyn Tensors,
    /// A hash of all that was read.
    pub fingerprint: Key,
}

impl Loader<'_> {
    fn read(&mut self, name: &str) -> Result<Tensor> {
        let (tensor, hash) = self.files.read_hashed(name)?;
        self.fingerprint = self.fingerprint.with(hash);
        self.base.resized(name, tensor)
    }

    /// The weight of the module at `path`.
    pub fn matrix(&mut self, path: &str, format: Format) -> Result<Weight> {
        let source = self.read(&format!("{path}.weight"))?;
        Weight::new(&self.device, source, format)
    }

    fn linear_weight(&mut self, Module { path, kind, transposed, .. }: &Module) -> Result<Weight> {
        let (name, is_of_block) = (format!("{path}.weight"), *kind == Kind::Quantized);
        if is_of_block && let Some((packed, hash)) = self.base.packed(&name)? {
            self.fingerprint = self.fingerprint.with(hash);
            return Weight::from_packed(&self.device, packed);
        }
        let source = self.read(&name)?;
        let source = if *transposed { source.t()?.contiguous()? } else { source };
        let format = if is_of_block { self.base.format() } else { Format::Dense };
        Weight::new(&self.device, self.base.init_deltas.apply(path, source)?, format)
    }

    pub fn linear(&mut self, module @ Module { path, has_bias, .. }: &Module) -> Result<Linear> {
        let weight = self.linear_weight(module)?;
        let bias = match fused_biases(path) {
            Some(names) => Some(self.fused_bias(&names)?),
            None => has_bias.then(|| self.vector(&format!("{path}.bias"), 0.0)).transpose()?,
        };
        Ok(Linear { path: path.clone(), weight, bias })
    }

    /// Of the queries, the keys, which have none, and the values.
    fn fused_bias(&mut self, [queries, values]: &[String; 2]) -> Result<Value> {
        let [queries, values] =
            [self.read(queries)?.to_dtype(DType::F32)?, self.read(values)?.to_dtype(DType::F32)?];
        let bias = Tensor::cat(&[&queries, &queries.zeros_like()?, &values], 2)?.flatten_all()?;
        Value::from_vec(&self.device, bias.to_vec1()?, [1, bias.elem_count()])
    }

    /// The norm at `path`.
    pub fn norm(&mut self, path: &str) -> Result<Normalizer> {
        let (norm, offset) = (self.base.architecture.norm, f64::from(self.base.architecture.is_gemma));
        let weight = self.vector(&format!("{path}.weight"), offset)?;
        Ok(Normalizer {
            norm,
            weight,
            bias: norm.centred.then(|| self.vector(&format!("{path}.bias"), 0.0)).transpose()?,
        })
    }

    /// Plus `offset`, as [1, length].
    fn vector(&mut self, name: &str, offset: f64) -> Result<Value> {
        let values = (self.read(name)?.to_dtype(DType::F32)? + offset)?.to_vec1()?;
        let shape = [1, values.len()];
        Value::from_vec(&self.device, values, shape)
    }
}
