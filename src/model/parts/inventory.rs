//! What every kind of part tells of itself: its tensors, and the memory that a token takes in it.

use crate::adapter::{Kind, Module};

/// The paths start at the block.
#[derive(Default)]
pub struct Inventory {
    /// In the order of use.
    pub modules: Vec<Module>,
    /// Each norm's path and width.
    pub norms: Vec<(&'static str, usize)>,
    /// The whole name and the shape of each other tensor.
    pub others: Vec<(String, Vec<usize>)>,
}

impl Inventory {
    /// Adds a linear layer of [outputs, inputs] that is quantized.
    pub fn linear(&mut self, path: &str, shape: [usize; 2], has_bias: bool) {
        self.module(path, shape, Kind::Quantized, has_bias);
    }

    pub fn module(&mut self, path: &str, shape: [usize; 2], kind: Kind, has_bias: bool) {
        self.modules.push(Module { path: path.to_owned(), shape, kind, has_bias, transposed: false });
    }

    /// Adds the layers that give `widths` from `hidden` channels: one for each, or one for all.
    pub fn inputs(&mut self, paths: &[&str], widths: &[usize], hidden: usize, has_bias: bool) {
        for (path, fused) in paths.iter().zip(widths.chunks(widths.len() / paths.len())) {
            self.linear(path, [fused.iter().sum(), hidden], has_bias);
        }
    }

    pub fn other(&mut self, name: impl Into<String>, shape: &[usize]) {
        self.others.push((name.into(), shape.to_vec()));
    }
}

/// The channels that a part has for each token, besides its input, its norms and its adapters.
#[derive(Debug, Clone, Copy, Default)]
pub struct Widths {
    /// What its forward pass keeps for the backward pass.
    pub recorded: usize,
    /// What it keeps in f32, whatever the storage type.
    pub recorded_floats: usize,
    /// What its backward pass adds.
    pub gradient: usize,
    /// What a GPU's backward pass adds in f32.
    pub gpu_gradient_floats: usize,
    /// What its first layers give.
    pub projected: usize,
    /// What its last layer takes.
    pub inner: usize,
    /// What generation keeps of every token.
    pub cache: usize,
}
