//! The experts' matrices, which files hold in one tensor for a layer, or in one for each part of each expert.

use candle_core::Tensor;

use crate::adapter::{Experts, Module};
use crate::error::{Error, Result};
use crate::files::tensors::Tensors;

/// One layer of experts in a model's files.
pub struct StoredExperts<'a> {
    module: &'a Module,
    pub experts: Experts,
    /// The tensor of all of them, once it has been read.
    stack: Option<Tensor>,
    is_stacked: bool,
}

impl<'a> StoredExperts<'a> {
    pub fn new(module: &'a Module, files: &dyn Tensors) -> Result<Self> {
        let experts =
            module.experts().ok_or_else(|| Error::failure(format!("`{}` has no experts", module.path)))?;
        let mut stored = Self { module, experts, stack: None, is_stacked: true };
        stored.is_stacked = files.contains(&module.path) || !files.contains(&stored.part_name(0, 0));
        Ok(stored)
    }

    fn part_name(&self, expert: usize, part: usize) -> String {
        format!("{}.{expert}.{}.weight", self.module.parent(), self.experts.parts[part])
    }

    /// The name and the shape of each part of each expert, if those are tensors of their own.
    pub fn parts(&self) -> Option<Vec<(String, Vec<usize>)>> {
        if self.is_stacked {
            return None;
        }
        let [outputs, inputs] = self.module.shape;
        let parts = self.experts.parts.len();
        let names = (0..self.experts.count * parts).map(|index| self.part_name(index / parts, index % parts));
        Some(names.map(|name| (name, vec![outputs / parts, inputs])).collect())
    }

    /// One expert's matrix as [outputs, inputs], with each part whole, in memory of its own. `read` gives a tensor
    /// of the files.
    pub fn matrix(&mut self, expert: usize, mut read: impl FnMut(&str) -> Result<Tensor>) -> Result<Tensor> {
        if !self.is_stacked {
            let parts = (0..self.experts.parts.len()).map(|part| read(&self.part_name(expert, part)));
            return Ok(Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?);
        }
        let stack = match &self.stack {
            Some(stack) => stack,
            None => self.stack.insert(read(&self.module.path)?),
        };
        let stored = stack.get(expert)?;
        let by_output = if self.experts.is_transposed { stored.t()? } else { stored };
        self.experts.deinterleave(&by_output.force_contiguous()?)
    }

    /// Undoes what [`Self::matrix`] does to an expert of a stack.
    pub fn as_stacked(&self, matrix: &Tensor) -> Result<Tensor> {
        let by_output = self.experts.interleave(matrix)?;
        Ok(if self.experts.is_transposed { by_output.t()?.contiguous()? } else { by_output })
    }
}
