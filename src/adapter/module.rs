//! The parts of a base model, as an adapter sees them.

use candle_core::{Device::Cpu, Tensor};

use crate::error::{Error, Result};

/// A part of the base model that has a weight matrix.
#[derive(Debug, Clone)]
pub struct Module {
    /// The name that transformers gives it, such as `model.layers.0.mlp.up_proj`.
    pub path: String,
    /// [outputs, inputs], of one expert where there are many; of an embedding, [vocabulary, channels].
    pub shape: [usize; 2],
    pub kind: Kind,
    pub has_bias: bool,
    /// Whether its file holds it as [inputs, outputs], as GPT-2's does.
    pub transposed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A block's linear layer. Only these and experts are quantized.
    Quantized,
    /// Another linear layer, such as BERT's pooler.
    Plain,
    Embedding,
    LanguageHead,
    /// A layer of a classifier's head, which is always trained whole.
    Classifier,
    /// The router of a mixture. To PEFT it is a bare parameter, which `target_modules` reach only if it `is_target`.
    Router {
        is_target: bool,
    },
    /// One layer of all experts of a mixture. It is a bare parameter too, and its path is that parameter's name.
    Experts(Experts),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Experts {
    pub count: usize,
    /// What an expert's matrix is made of, one below the other, where files have each part as a tensor of its own.
    pub parts: &'static [&'static str],
    /// Whether `target_modules` reach it, by the names of its `parts`.
    pub is_target: bool,
    /// Whether the tensor of all experts holds each matrix as [inputs, outputs].
    pub is_transposed: bool,
    /// Whether the parts' outputs take turns in files, the adapter's too.
    pub is_interleaved: bool,
}

impl Module {
    /// Whether PEFT takes it for a linear layer.
    pub fn is_linear(&self) -> bool {
        matches!(self.kind, Kind::Quantized | Kind::Plain)
    }

    /// Whether PEFT adapts it through `target_parameters`.
    pub fn is_parameter(&self) -> bool {
        matches!(self.kind, Kind::Router { .. } | Kind::Experts(_))
    }

    pub fn is_table(&self) -> bool {
        matches!(self.kind, Kind::Embedding | Kind::LanguageHead)
    }

    pub fn is_quantized(&self) -> bool {
        matches!(self.kind, Kind::Quantized | Kind::Experts(_))
    }

    pub fn experts(&self) -> Option<Experts> {
        if let Kind::Experts(experts) = self.kind { Some(experts) } else { None }
    }

    /// The weights of one of its matrices.
    pub fn len(&self) -> usize {
        self.shape[0] * self.shape[1]
    }

    /// How many matrices of its shape it has.
    pub fn count(&self) -> usize {
        self.experts().map_or(1, |experts| experts.count)
    }

    pub fn weight_name(&self) -> String {
        if self.experts().is_some() { self.path.clone() } else { format!("{}.weight", self.path) }
    }

    pub fn bias_name(&self) -> String {
        format!("{}{}bias", self.path, if self.experts().is_some() { '_' } else { '.' })
    }

    /// The path of the module around it.
    pub fn parent(&self) -> &str {
        self.path.rsplit_once('.').map_or("", |(parent, _)| parent)
    }

    /// The name and the stored shape of its weight, and of its bias if it has one.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let [outputs, inputs] = self.shape;
        let is_transposed = self.experts().map_or(self.transposed, |experts| experts.is_transposed);
        let matrix = if is_transposed { [inputs, outputs] } else { [outputs, inputs] };
        let stacked = |shape: &[usize]| {
            Vec::from_iter(self.experts().map(|experts| experts.count).iter().chain(shape).copied())
        };
        let mut tensors = vec![(self.weight_name(), stacked(&matrix))];
        if self.has_bias {
            tensors.push((self.bias_name(), stacked(&[outputs])));
        }
        tensors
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
