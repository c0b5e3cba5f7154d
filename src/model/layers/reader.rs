//! Reads one block's tensors, by paths that start at the block.

use candle_core::{DType, Tensor};

use super::linear::Linear;
use crate::adapter::Module;
use crate::error::{Error, Result};
use crate::model::load::Loader;
use crate::ops::{Convolution, Normalizer, Value};
use peft_kernels::Norm;

pub struct BlockReader<'r, 'a> {
    pub loader: &'r mut Loader<'a>,
    pub index: usize,
    pub path: String,
    modules: Vec<Module>,
}

impl<'r, 'a> BlockReader<'r, 'a> {
    pub fn new(loader: &'r mut Loader<'a>, index: usize) -> Self {
        let shape = &loader.base.architecture;
        Self { path: shape.block_path(index), modules: shape.linears(index), loader, index }
    }

    pub fn module(&self, path: &str) -> Result<Module> {
        let found = self.modules.iter().find(|module| module.path.strip_prefix(&self.path) == Some(path));
        found.cloned().ok_or_else(|| Error::failure(format!("a block has no `{path}`")))
    }

    pub fn linear(&mut self, path: &str) -> Result<Linear> {
        let module = self.module(path)?;
        Linear::load(self.loader, &module)
    }

    pub fn linears(&mut self, paths: &[&str]) -> Result<Vec<Linear>> {
        paths.iter().map(|path| self.linear(path)).collect()
    }

    pub fn norm(&mut self, path: &str) -> Result<Normalizer> {
        self.loader.norm(&format!("{}{path}", self.path))
    }

    pub fn optional_norm(&mut self, path: Option<&str>) -> Result<Option<Normalizer>> {
        path.map(|path| self.norm(path)).transpose()
    }

    /// An RMSNorm whose weight is given.
    pub fn norm_of(&self, weight: Vec<f32>, epsilon: f32) -> Result<Normalizer> {
        Ok(Normalizer { norm: Norm { centred: false, epsilon }, weight: self.row(weight)?, bias: None })
    }

    /// The epsilon of the model's norms.
    pub fn epsilon(&self) -> f32 {
        self.loader.base.architecture.norm.epsilon
    }

    fn tensor(&mut self, name: &str) -> Result<Tensor> {
        Ok(self.loader.read(&format!("{}{name}", self.path))?.to_dtype(DType::F32)?)
    }

    /// A small tensor that stays on the host.
    pub fn floats(&mut self, name: &str) -> Result<Vec<f32>> {
        Ok(self.tensor(name)?.flatten_all()?.to_vec1()?)
    }

    fn row(&self, values: Vec<f32>) -> Result<Value> {
        let shape = [1, values.len()];
        Value::from_vec(&self.loader.device, values, shape)
    }

    /// Files hold a filter as [channels, 1, taps].
    pub fn convolution(&mut self, path: &str, has_bias: bool) -> Result<Convolution> {
        let by_tap = self.tensor(&format!("{path}.weight"))?.flatten_from(1)?.t()?;
        let filter =
            Value::from_vec(&self.loader.device, by_tap.flatten_all()?.to_vec1()?, by_tap.dims2()?.into())?;
        if !has_bias {
            return Ok(Convolution { filter, bias: None });
        }
        let bias = self.floats(&format!("{path}.bias"))?;
        Ok(Convolution { filter, bias: Some(self.row(bias)?) })
    }
}
