//! Brings tensors to their device one at a time, so that the full-precision model is never resident.

use candle_core::{DType, Tensor};

use super::base::Base;
use super::experts::StoredExperts;
use crate::adapter::{Kind, Module};
use crate::error::Result;
use crate::files::tensors::Tensors;
use crate::model::layoutlmv2::fused_biases;
use crate::ops::{Device, Format, Normalizer, Value, Weight};
use peft_kernels::random::Key;

pub struct Loader<'a> {
    pub base: &'a Base,
    /// The next tensors go to this device.
    pub device: Device,
    pub files: &'a dyn Tensors,
    /// A hash of all that was read.
    pub fingerprint: Key,
}

impl Loader<'_> {
    pub fn read(&mut self, name: &str) -> Result<Tensor> {
        let (tensor, hash) = self.files.read_hashed(name)?;
        self.fingerprint = self.fingerprint.with(hash);
        self.base.resized(name, tensor)
    }

    /// The weight of the module at `path`.
    pub fn matrix(&mut self, path: &str, format: Format) -> Result<Weight> {
        let source = self.read(&format!("{path}.weight"))?;
        Weight::new(&self.device, source, format)
    }

    /// The matrices of a tensor that stays as its file has quantized it, and none for any other.
    fn packed(&mut self, name: &str) -> Result<Vec<Weight>> {
        let Some((packed, hash)) = self.base.packed(name)? else { return Ok(Vec::new()) };
        self.fingerprint = self.fingerprint.with(hash);
        packed.into_iter().map(|matrix| Weight::from_packed(&self.device, matrix)).collect()
    }

    pub fn linear_weight(&mut self, Module { path, kind, transposed, .. }: &Module) -> Result<Weight> {
        let name = format!("{path}.weight");
        let is_of_block = *kind == Kind::Quantized;
        if is_of_block && let Some(weight) = self.packed(&name)?.pop() {
            return Ok(weight);
        }
        let source = self.read(&name)?;
        let source = if *transposed { source.t()?.contiguous()? } else { source };
        let format = if is_of_block { self.base.format() } else { Format::Dense };
        Weight::new(&self.device, self.base.init_deltas.apply(path, source)?, format)
    }

    /// Experts are quantized like any weight, also where bitsandbytes has left them out.
    pub fn expert_weights(&mut self, module: &Module) -> Result<Vec<Weight>> {
        let mut weights = self.packed(&module.path)?;
        if !weights.is_empty() {
            return Ok(weights);
        }
        let mut stored = StoredExperts::new(module, self.files)?;
        let format = self.base.format_under(self.base.quant);
        for expert in 0..module.count() {
            let matrix = stored.matrix(expert, |name| self.read(name))?;
            weights.push(Weight::new(&self.device, matrix, format)?);
        }
        Ok(weights)
    }

    /// [experts, outputs], if they have biases.
    pub fn expert_biases(&mut self, module: &Module) -> Result<Option<Value>> {
        let Some(experts) = module.experts().filter(|_| module.has_bias) else { return Ok(None) };
        let by_output = self.read(&module.bias_name())?.to_dtype(DType::F32)?.t()?.contiguous()?;
        let biases = experts.deinterleave(&by_output)?.t()?.flatten_all()?.to_vec1()?;
        Value::from_vec(&self.device, biases, [experts.count, module.shape[0]]).map(Some)
    }

    pub fn linear_bias(&mut self, module: &Module) -> Result<Option<Value>> {
        if let Some(names) = fused_biases(&module.path) {
            self.fused_bias(&names).map(Some)
        } else if module.has_bias {
            self.vector(&format!("{}.bias", module.path), 0.0).map(Some)
        } else {
            Ok(None)
        }
    }

    /// Joins the biases of the queries and the values, with zeros between them for the keys.
    fn fused_bias(&mut self, [queries, values]: &[String; 2]) -> Result<Value> {
        let queries = self.read(queries)?.to_dtype(DType::F32)?;
        let values = self.read(values)?.to_dtype(DType::F32)?;
        let bias = Tensor::cat(&[&queries, &queries.zeros_like()?, &values], 2)?.flatten_all()?;
        Value::from_vec(&self.device, bias.to_vec1()?, [1, bias.elem_count()])
    }

    pub fn norm(&mut self, path: &str) -> Result<Normalizer> {
        let norm = self.base.architecture.norm;
        let weight = self.vector(&format!("{path}.weight"), self.base.architecture.norm_offset)?;
        let has_bias = self.base.architecture.norm_has_bias;
        let bias = if has_bias { Some(self.vector(&format!("{path}.bias"), 0.0)?) } else { None };
        Ok(Normalizer { norm, weight, bias })
    }

    /// Reads a vector as [1, length], and adds `offset` to each element.
    fn vector(&mut self, name: &str, offset: f64) -> Result<Value> {
        let values = (self.read(name)?.to_dtype(DType::F32)? + offset)?.to_vec1()?;
        let shape = [1, values.len()];
        Value::from_vec(&self.device, values, shape)
    }
}
