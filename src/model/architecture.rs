//! The description of a model, and the tensors that follow from it.

use super::families::names::{Names, Step, fused_biases};
use super::layoutlmv2::PageShape;
use super::rope::Rope;
use crate::adapter::{Kind, Module};
use peft_kernels::{Activation, Norm};

pub const HEAD: &str = "lm_head";

#[derive(Debug, Clone)]
pub struct Architecture {
    pub family: String,
    pub names: &'static Names,
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub blocks: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub causal: bool,
    pub max_positions: Option<usize>,
    /// The row of the table of positions that the first token has.
    pub first_position: usize,
    pub token_types: usize,
    /// A LayerNorm has a bias.
    pub norm: Norm,
    /// Gemma stores its norms' weights less 1, and multiplies its embeddings by the root of `hidden`.
    pub is_gemma: bool,
    pub activation: Activation,
    /// None, one, or that of the blocks that see everything and that of those with a window.
    pub ropes: Vec<Rope>,
    /// For each block.
    pub windows: Vec<Option<usize>>,
    pub attention_scale: f32,
    pub score_cap: Option<f32>,
    pub logit_cap: Option<f32>,
    pub biases: Biases,
    pub dropout: Dropouts,
    pub tied: bool,
    /// A classifier's number of labels; `None` for a language model.
    pub labels: Option<usize>,
    /// Of a model that reads pages.
    pub pages: Option<PageShape>,
}

#[derive(Debug, Clone, Copy)]
pub struct Biases {
    pub attention_in: bool,
    pub attention_out: bool,
    pub mlp: bool,
}

/// `None` where the family has no dropout.
#[derive(Debug, Clone, Copy, Default)]
pub struct Dropouts {
    pub embedding: Option<f32>,
    pub attention: Option<f32>,
    /// On the outputs of the attention and of the MLP.
    pub outputs: [Option<f32>; 2],
    pub classifier: Option<f32>,
}

impl Dropouts {
    pub fn rates(&mut self) -> impl Iterator<Item = &mut f32> {
        let [after_attention, after_mlp] = &mut self.outputs;
        [&mut self.embedding, &mut self.attention, after_attention, after_mlp, &mut self.classifier]
            .into_iter()
            .flatten()
    }

    pub fn is_any_on(mut self) -> bool {
        self.rates().any(|rate| *rate > 0.0)
    }
}

impl Architecture {
    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.names.root)
    }

    /// It ends in a dot.
    pub fn block_path(&self, index: usize) -> String {
        format!("{}{index}.", self.path(self.names.blocks))
    }

    /// The most tokens that a row can have, where positions are learned.
    pub fn position_limit(&self) -> Option<usize> {
        self.names.positions.and(self.max_positions)
    }

    /// Whether every token sees the whole row. Such a model can only classify.
    pub fn is_encoder(&self) -> bool {
        !self.causal
    }

    /// Whether the start of a row gives the same activations whatever follows it.
    pub fn can_share_prefixes(&self) -> bool {
        self.causal && self.ropes.iter().all(|rope| rope.long_from().is_none())
    }

    /// The channels of the queries, the keys and the values.
    pub(super) fn attention_widths(&self) -> [usize; 3] {
        [self.heads, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_dim)
    }

    pub(super) fn mlp_widths(&self) -> Vec<usize> {
        vec![self.intermediate; 1 + usize::from(self.names.is_gated)]
    }

    /// A block's linear layers, in the order of use.
    pub(super) fn linears(&self, block: usize) -> Vec<Module> {
        let (names, biases, hidden) = (self.names, self.biases, self.hidden);
        let module = |name: &str, shape, has_bias| Module {
            path: self.block_path(block) + name,
            shape,
            kind: Kind::Quantized,
            has_bias,
            transposed: names.is_transposed,
        };
        let from_hidden = |names: &[&str], widths: &[usize], has_bias| -> Vec<Module> {
            let widths = widths.chunks(widths.len() / names.len()).map(|fused| fused.iter().sum());
            names.iter().zip(widths).map(|(name, width)| module(name, [width, hidden], has_bias)).collect()
        };
        let mut modules = from_hidden(names.attention_in, &self.attention_widths(), biases.attention_in);
        modules.push(module(names.attention_out, [hidden, self.attention_widths()[0]], biases.attention_out));
        modules.extend(from_hidden(names.mlp_in, &self.mlp_widths(), biases.mlp));
        modules.push(module(names.mlp_out, [hidden, self.intermediate], biases.mlp));
        modules
    }

    /// The paths and widths of a block's norms.
    fn norms(&self, block: usize) -> impl Iterator<Item = (String, usize)> {
        let Names { input_norms, output_norms, sum_norms, head_norms, .. } = self.names;
        let pairs = [
            (input_norms, self.hidden),
            (output_norms, self.hidden),
            (sum_norms, self.hidden),
            (head_norms, self.head_dim),
        ];
        pairs.into_iter().flat_map(move |(pair, width)| {
            pair.iter().flatten().map(move |name| (self.block_path(block) + name, width))
        })
    }

    /// The path of a classifier's last layer.
    pub fn label_layer(&self) -> &'static str {
        let path = |step: &Step| if let Step::Trained(path) = step { Some(*path) } else { None };
        self.names.classifier.iter().rev().find_map(path).unwrap_or_default()
    }

    /// The language head, or the layers of the classifier's.
    pub(super) fn head_modules(&self) -> Vec<Module> {
        let inputs = self.hidden * if self.pages.is_some() { PageShape::SUMMARY_PARTS } else { 1 };
        let module = |path: &str, outputs, kind| Module {
            path: path.to_owned(),
            shape: [outputs, inputs],
            kind,
            has_bias: self.is_encoder(),
            transposed: false,
        };
        let Some(labels) = self.labels else {
            return vec![module(HEAD, self.vocabulary, Kind::LanguageHead)];
        };
        let layer = |step: &Step| match *step {
            Step::Frozen(path) => Some(module(path, self.hidden, Kind::Plain)),
            Step::Trained(path) if path == self.label_layer() => Some(module(path, labels, Kind::Classifier)),
            Step::Trained(path) => Some(module(path, self.hidden, Kind::Classifier)),
            _ => None,
        };
        self.names.classifier.iter().filter_map(layer).collect()
    }

    pub fn modules(&self) -> Vec<Module> {
        let (path, shape) = (self.path(self.names.tokens), [self.vocabulary, self.hidden]);
        let embedding = Module { path, shape, kind: Kind::Embedding, has_bias: false, transposed: false };
        (0..self.blocks)
            .flat_map(|block| self.linears(block))
            .chain([embedding])
            .chain(self.head_modules())
            .collect()
    }

    /// The name and stored shape of every tensor of the base. A classifier's trained layers are not among them.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let (names, positions) = (self.names, self.first_position + self.max_positions.unwrap_or(0));
        let tables = [
            (Some(names.tokens), self.vocabulary),
            (names.positions, positions),
            (names.token_types, self.token_types),
        ];
        let table = |(name, rows): (Option<&str>, usize)| {
            Some((self.path(name?) + ".weight", vec![rows, self.hidden]))
        };
        let mut tensors: Vec<_> = tables.into_iter().filter_map(table).collect();
        let mut add = |path: &str, shape: Vec<usize>, bias: Option<usize>| {
            tensors.push((format!("{path}.weight"), shape));
            tensors.extend(bias.map(|len| (format!("{path}.bias"), vec![len])));
        };
        let outer_norms = [names.embedding_norm, names.final_norm].into_iter().flatten();
        let norms = (0..self.blocks).flat_map(|block| self.norms(block));
        for (path, width) in norms.chain(outer_norms.map(|name| (self.path(name), self.hidden))) {
            add(&path, vec![width], self.norm.centred.then_some(width));
        }
        for Module { path, shape: [outputs, inputs], kind, has_bias, transposed } in self.modules() {
            if ![Kind::Embedding, Kind::Classifier].contains(&kind) {
                add(
                    &path,
                    if transposed { vec![inputs, outputs] } else { vec![outputs, inputs] },
                    has_bias.then_some(outputs),
                );
            }
        }
        tensors.extend(self.pages.iter().flat_map(PageShape::tensors));
        let fused_biases = self.modules().into_iter().filter_map(|module| fused_biases(&module.path));
        tensors.extend(fused_biases.flatten().map(|name| (name, vec![1, 1, self.hidden])));
        tensors
    }
}
