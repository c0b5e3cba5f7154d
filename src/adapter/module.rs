//! The parts of a base model, as an adapter sees them.

use candle_core::{Device::Cpu, Tensor};

use crate::error::{Error, Result};

/// A part of the base model that has a weight matrix.
#[derive(Debug, Clone)]
pub struct Module {
    /// The name that transformers gives it, such as `model.layers.0.mlp.up_proj`.
    pub path: String,
    /// [outputs, inputs]; of an embedding, [vocabulary, channels].
    pub shape: [usize; 2],
    pub kind: Kind,
    pub has_bias: bool,
    /// Whether its file holds it as [inputs, outputs], as GPT-2's does.
    pub transposed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A block's linear layer; only these are quantized.
    Quantized,
    /// Another linear layer, such as BERT's pooler.
    Plain,
    Embedding,
    LanguageHead,
    /// A layer of a classifier's head, which is always trained whole.
    Classifier,
}

impl Module {
    /// Whether `all-linear` means it.
    pub fn is_linear(&self) -> bool {
        matches!(self.kind, Kind::Quantized | Kind::Plain)
    }

    /// [outputs, inputs] as its adapter sees them: an embedding's inputs are the tokens.
    pub(super) fn mapping(&self) -> [usize; 2] {
        let [rows, cols] = self.shape;
        if self.kind == Kind::Embedding { [cols, rows] } else { [rows, cols] }
    }

    /// The module's weight, in the layout of its file.
    pub(super) fn weight_in(&self, base: BaseTensors) -> Result<Vec<f32>> {
        let name = format!("{}.weight", self.path);
        let [rows, cols] = self.shape;
        let shape = if self.transposed { [cols, rows] } else { [rows, cols] };
        base(&name, &shape)?.ok_or_else(|| {
            let cause = format!("the model has no `{name}` of the shape {shape:?}");
            Error::input(cause, "check that its weights belong to its config.json")
        })
    }

    /// The module's weight as a matrix of [`Self::shape`].
    pub(super) fn matrix_in(&self, base: BaseTensors) -> Result<Tensor> {
        let values = self.weight_in(base)?;
        let [rows, cols] = self.shape;
        if self.transposed {
            Ok(Tensor::from_vec(values, (cols, rows), &Cpu)?.t()?.contiguous()?)
        } else {
            Ok(Tensor::from_vec(values, (rows, cols), &Cpu)?)
        }
    }
}

/// Gives the base model's tensor of a name and a shape as f32, if it has that.
pub type BaseTensors<'a> = &'a dyn Fn(&str, &[usize]) -> Result<Option<Vec<f32>>>;
