//! The description of a model, and the tensors that follow from it.

use super::family::{Family, Names, Step};
use super::layoutlmv2::{PageShape, fused_biases};
use super::rope::Rope;
use crate::adapter::{Kind, Module};
use peft_kernels::{Activation, Norm};

pub const HEAD: &str = "lm_head";

#[derive(Debug, Clone)]
pub struct Architecture {
    pub family: &'static Family,
    /// These are the family's, unless a setting of the config changes them.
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
    /// This is added to each stored weight of a norm.
    pub norm_offset: f64,
    /// Whether the tokens' vectors are multiplied by the root of `hidden`.
    pub scales_embeddings: bool,
    pub activation: Activation,
    /// If there are two, the first is for the blocks that see everything, and the second for those with a window.
    pub ropes: Vec<Rope>,
    /// Each block's sliding window, if it has one.
    pub windows: Vec<Option<usize>>,
    pub attention_scale: f32,
    pub score_cap: Option<f32>,
    pub logit_cap: Option<f32>,
    pub biases: Biases,
    pub dropout: Dropouts,
    pub tied: bool,
    /// A classifier's number of labels; `None` for a language model.
    pub labels: Option<usize>,
    /// Only LayoutLMv2 has this.
    pub pages: Option<PageShape>,
}

#[derive(Debug, Clone, Copy)]
pub struct Biases {
    pub attention_in: bool,
    pub attention_out: bool,
    pub mlp: bool,
}

/// A rate is `None` where the family has no dropout.
#[derive(Debug, Clone, Copy, Default)]
pub struct Dropouts {
    pub embedding: Option<f32>,
    pub attention: Option<f32>,
    /// The rates on the outputs of the attention and of the MLP.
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

    /// The path ends in a dot, so that block 1's is no prefix of block 10's.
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

    /// Whether a prefix of a row gives the same activations whatever follows it.
    pub fn can_share_prefixes(&self) -> bool {
        self.causal && self.ropes.iter().all(|rope| rope.long_from().is_none())
    }

    /// The channels of the queries, the keys and the values.
    pub(super) fn attention_widths(&self) -> [usize; 3] {
        [self.heads, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_dim)
    }

    pub(super) fn mlp_widths(&self) -> Vec<usize> {
        vec![self.intermediate; if self.names.is_gated { 2 } else { 1 }]
    }

    /// A block's linear layers, in the order of use.
    pub(super) fn linears(&self, block: usize) -> Vec<Module> {
        let Self { names, biases, hidden, .. } = *self;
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
        let mut modules: Vec<Module> = (0..self.blocks).flat_map(|block| self.linears(block)).collect();
        modules.push(Module {
            path: self.path(self.names.tokens),
            shape: [self.vocabulary, self.hidden],
            kind: Kind::Embedding,
            has_bias: false,
            transposed: false,
        });
        modules.extend(self.head_modules());
        modules
    }

    /// The name and stored shape of every tensor of the base. A classifier's trained layers are not among them.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let names = self.names;
        let mut tensors = Vec::new();
        let mut add = |path: &str, shape: Vec<usize>, bias: Option<usize>| {
            tensors.push((format!("{path}.weight"), shape));
            if let Some(len) = bias {
                tensors.push((format!("{path}.bias"), vec![len]));
            }
        };
        let tables = [
            (Some(names.tokens), self.vocabulary),
            (names.positions, self.first_position + self.max_positions.unwrap_or(0)),
            (names.token_types, self.token_types),
        ];
        for (name, rows) in tables {
            if let Some(name) = name {
                add(&self.path(name), vec![rows, self.hidden], None);
            }
        }
        let outer_norms = [names.embedding_norm, names.final_norm].into_iter().flatten();
        let norms = (0..self.blocks).flat_map(|block| self.norms(block));
        for (path, width) in norms.chain(outer_norms.map(|name| (self.path(name), self.hidden))) {
            add(&path, vec![width], self.norm.centred.then_some(width));
        }
        let modules = self.modules();
        for module in
            modules.iter().filter(|module| !matches!(module.kind, Kind::Embedding | Kind::Classifier))
        {
            let [outputs, inputs] = module.shape;
            let shape = if module.transposed { vec![inputs, outputs] } else { vec![outputs, inputs] };
            add(&module.path, shape, module.has_bias.then_some(outputs));
        }
        if let Some(pages) = &self.pages {
            tensors.extend(pages.tensors());
        }
        for name in modules.iter().filter_map(|module| fused_biases(&module.path)).flatten() {
            tensors.push((name, vec![1, 1, self.hidden]));
        }
        tensors
    }
}
