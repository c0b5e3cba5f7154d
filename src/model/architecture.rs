//! The description of a model, and the tensors that follow from it.

use std::collections::BTreeSet;

use super::family::{Family, Names, Step, Wrapper};
use super::head_kind::HeadKind;
use super::layoutlmv2::{PageShape, fused_biases};
use super::parts::{Inventory, Layer, Mixer, PerLayerInputs, SelfAttention};
use super::rope::Rope;
use super::sentences::{Pooling, Sentences};
use crate::adapter::{Adapter, Kind, Module};
use crate::ops::Operation;
use peft_kernels::{Activation, Norm};

pub const HEAD: &str = "lm_head";

#[derive(Debug, Clone)]
pub struct Architecture {
    pub family: &'static Family,
    /// These are the family's.
    pub names: &'static Names,
    /// The model of several towers that this text model is a part of.
    pub wrapper: Option<&'static Wrapper>,
    pub vocabulary: usize,
    pub hidden: usize,
    pub layers: Vec<Layer>,
    pub causal: bool,
    pub max_positions: Option<usize>,
    /// The row of the table of positions that the first token has.
    pub first_position: usize,
    pub token_types: usize,
    pub norm: Norm,
    pub norm_has_bias: bool,
    /// This is added to each stored weight of a norm.
    pub norm_offset: f64,
    /// Whether the tokens' vectors are multiplied by the root of `hidden`.
    pub scales_embeddings: bool,
    pub per_layer_inputs: Option<PerLayerInputs>,
    pub activation: Activation,
    /// If there are two, the first is for the blocks that see everything, and the second for those with a window.
    pub ropes: Vec<Rope>,
    pub logit_cap: Option<f32>,
    pub dropout: Dropouts,
    pub tied: bool,
    /// The coefficient of the routers' loss, in a family that has one.
    pub router_loss: Option<f32>,
    pub head: HeadKind,
    /// How many scores a head for rows or for tokens gives.
    pub labels: usize,
    /// Whether a head for rows reads the mean of their tokens, and not just one of them.
    pub classifies_by_mean: bool,
    /// The dropout before a head for tokens, where it is not that before a head for rows.
    pub token_dropout: Option<f32>,
    /// A reward model's score is that of the last token other than this one.
    pub pad_token: Option<u32>,
    /// Only a model of embeddings has this.
    pub sentences: Option<Sentences>,
    /// Only LayoutLMv2 has this.
    pub pages: Option<PageShape>,
}

/// A rate is `None` where the family has no dropout.
#[derive(Debug, Clone, Copy, Default)]
pub struct Dropouts {
    pub embedding: Option<f32>,
    pub attention: Option<f32>,
    /// The rates on the outputs of the attention and of the MLP.
    pub outputs: [Option<f32>; 2],
    /// The rate on the input of an MLP's last layer.
    pub inside_mlp: Option<f32>,
    pub classifier: Option<f32>,
}

impl Dropouts {
    pub fn rates(&mut self) -> impl Iterator<Item = &mut f32> {
        let [after_attention, after_mlp] = &mut self.outputs;
        [
            &mut self.embedding,
            &mut self.attention,
            after_attention,
            after_mlp,
            &mut self.inside_mlp,
            &mut self.classifier,
        ]
        .into_iter()
        .flatten()
    }

    pub fn is_any_on(mut self) -> bool {
        self.rates().any(|rate| *rate > 0.0)
    }
}

impl Architecture {
    pub fn blocks(&self) -> usize {
        self.layers.len()
    }

    pub fn root(&self) -> &'static str {
        match (self.head, self.wrapper) {
            // transformers' class without a head is what lies under the others' root.
            (HeadKind::Embedding, _) => "",
            (_, Some(_)) => Wrapper::ROOT,
            (_, None) => self.names.root,
        }
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.root())
    }

    /// The path ends in a dot, so that block 1's is no prefix of block 10's.
    pub fn block_path(&self, index: usize) -> String {
        format!("{}{index}.", self.path(self.names.blocks))
    }

    /// The most tokens that a row can have, where positions are learned.
    pub fn position_limit(&self) -> Option<usize> {
        self.names.positions.and(self.max_positions)
    }

    /// Whether every token sees the whole row. Such a model writes no text.
    pub fn is_encoder(&self) -> bool {
        !self.causal
    }

    pub fn writes_text(&self) -> bool {
        self.head == HeadKind::Language
    }

    /// The tokens that stand for a whole row, or `None` if the head reads each token.
    pub fn pooling(&self) -> Option<Pooling> {
        match self.head {
            HeadKind::Language | HeadKind::Token => None,
            HeadKind::Embedding => self.sentences.as_ref().map(|sentences| sentences.pooling),
            HeadKind::Sequence if self.classifies_by_mean => Some(Pooling::Mean),
            HeadKind::Sequence if self.is_encoder() => Some(Pooling::First),
            HeadKind::Sequence => Some(Pooling::Last),
        }
    }

    /// The numbers that the model gives for each output.
    pub fn output_width(&self) -> usize {
        match self.head {
            HeadKind::Language => self.vocabulary,
            HeadKind::Sequence | HeadKind::Token => self.labels,
            HeadKind::Embedding => self.hidden,
        }
    }

    pub(super) fn summarizes_pages(&self) -> bool {
        self.pages.is_some() && self.head == HeadKind::Sequence
    }

    /// Whether the head needs all of the last block's tokens.
    pub(super) fn summarizes_rows(&self) -> bool {
        self.pooling() == Some(Pooling::Mean) || self.summarizes_pages()
    }

    /// Whether a prefix of a row gives the same activations whatever follows it.
    pub fn can_share_prefixes(&self) -> bool {
        self.causal && self.ropes.iter().all(|rope| rope.long_from().is_none())
    }

    pub fn attentions(&self) -> impl Iterator<Item = &SelfAttention> {
        self.layers.iter().filter_map(Layer::attention)
    }

    pub(super) fn attentions_mut(&mut self) -> impl Iterator<Item = &mut SelfAttention> {
        self.layers.iter_mut().filter_map(Layer::attention_mut)
    }

    /// Whether a later block attends to this one's keys and values.
    pub(super) fn lends_keys(&self, block: usize) -> bool {
        self.attentions().any(|attention| attention.lender() == Some(block))
    }

    /// The distinct sizes of its attention's heads.
    pub(super) fn head_dims(&self) -> Vec<usize> {
        Vec::from_iter(BTreeSet::from_iter(self.attentions().map(|attention| attention.head_dim)))
    }

    /// Those of [`Operation::OF_SOME_MODELS`] that it uses.
    pub(super) fn special_operations(&self) -> Vec<Operation> {
        let mut operations = Vec::new();
        for layer in &self.layers {
            operations.extend(match layer.mixer {
                Mixer::Attention(_) => &[][..],
                Mixer::Convolution(_) => &[Operation::Convolution],
                Mixer::DeltaNet(_) => &[Operation::Convolution, Operation::Recurrence],
            });
            operations.extend(layer.mixture().map(|_| Operation::Experts));
        }
        operations
    }

    fn inventory(&self, block: usize) -> Inventory {
        let mut inventory = self.layers[block].inventory(self.hidden);
        if let Some(inputs) = &self.per_layer_inputs {
            inputs.list(self.hidden, &mut inventory);
        }
        inventory
    }

    /// The modules that a block computes, in the order of use. The per-layer inputs' projection is the first block's
    /// last.
    pub(super) fn linears(&self, block: usize) -> Vec<Module> {
        let mut modules = self.inventory(block).modules;
        for module in &mut modules {
            module.path.insert_str(0, &self.block_path(block));
            module.transposed = self.names.is_transposed;
        }
        modules.extend(self.per_layer_projection().filter(|_| block == 0));
        modules
    }

    pub(super) fn per_layer_projection(&self) -> Option<Module> {
        Some(Module {
            path: self.path(PerLayerInputs::PROJECTION),
            shape: [self.blocks() * self.per_layer_inputs?.width, self.hidden],
            kind: Kind::Quantized,
            has_bias: false,
            transposed: false,
        })
    }

    /// The paths of a block's modules start with one of these.
    pub(super) fn prefixes_of(&self, block: usize) -> Vec<String> {
        let projection = self.per_layer_projection().filter(|_| block == 0);
        [self.block_path(block)].into_iter().chain(projection.map(|module| module.path)).collect()
    }

    /// The number of weights that `adapter` trains in a block.
    pub fn trained_in(&self, block: usize, adapter: &Adapter) -> usize {
        self.prefixes_of(block).iter().map(|prefix| adapter.weights_under(prefix)).sum()
    }

    /// The names of the tables that stay on disk, unless one is also the head.
    pub(super) fn tables_on_disk(&self) -> Vec<String> {
        let per_layer = self.per_layer_inputs.map(|_| PerLayerInputs::TABLE);
        [self.names.tokens].into_iter().chain(per_layer).map(|name| self.path(name) + ".weight").collect()
    }

    pub(super) fn head_steps(&self) -> &'static [Step] {
        match self.head {
            HeadKind::Language | HeadKind::Embedding => &[],
            HeadKind::Sequence => self.names.classifier,
            HeadKind::Token => self.names.token_classifier,
        }
    }

    /// The path of the last layer of its head for tokens, if it has one, and else of a head for rows.
    pub fn label_layer(&self) -> &'static str {
        let steps =
            if self.head == HeadKind::Token { self.names.token_classifier } else { self.names.classifier };
        let path = |step: &Step| if let Step::Trained(path) = step { Some(*path) } else { None };
        steps.iter().rev().find_map(path).unwrap_or_default()
    }

    /// The language head, or the layers of the classifier's.
    pub(super) fn head_modules(&self) -> Vec<Module> {
        let inputs = self.hidden * if self.summarizes_pages() { PageShape::SUMMARY_PARTS } else { 1 };
        let module = |path: &str, outputs, kind| Module {
            path: path.to_owned(),
            shape: [outputs, inputs],
            kind,
            has_bias: self.is_encoder() || self.head == HeadKind::Token,
            transposed: false,
        };
        if self.writes_text() {
            return vec![module(HEAD, self.vocabulary, Kind::LanguageHead)];
        }
        let layer = |step: &Step| match *step {
            Step::Frozen(path) => Some(module(path, self.hidden, Kind::Plain)),
            Step::Unbiased(path) => {
                Some(Module { has_bias: false, ..module(path, self.hidden, Kind::Plain) })
            }
            Step::Trained(path) if path == self.label_layer() => {
                Some(module(path, self.labels, Kind::Classifier))
            }
            Step::Trained(path) => Some(module(path, self.hidden, Kind::Classifier)),
            _ => None,
        };
        self.head_steps().iter().filter_map(layer).collect()
    }

    pub fn modules(&self) -> Vec<Module> {
        let mut modules: Vec<Module> = (0..self.blocks()).flat_map(|block| self.linears(block)).collect();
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

    /// The name and stored shape of every tensor of the base. A classifier's trained layers are not among them, and
    /// each layer of experts is one tensor.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let names = self.names;
        let mut tensors = Vec::new();
        let per_layer = self.per_layer_inputs;
        let tables = [
            Some((names.tokens, [self.vocabulary, self.hidden])),
            names
                .positions
                .map(|name| (name, [self.first_position + self.max_positions.unwrap_or(0), self.hidden])),
            names.token_types.map(|name| (name, [self.token_types, self.hidden])),
            per_layer
                .map(|inputs| (PerLayerInputs::TABLE, [inputs.vocabulary, self.blocks() * inputs.width])),
        ];
        for (name, shape) in tables.into_iter().flatten() {
            tensors.push((self.path(name) + ".weight", shape.to_vec()));
        }
        for (path, width) in self.norms() {
            tensors.push((format!("{path}.weight"), vec![width]));
            if self.norm_has_bias {
                tensors.push((format!("{path}.bias"), vec![width]));
            }
        }
        let modules = self.modules();
        for module in &modules {
            if !matches!(module.kind, Kind::Embedding | Kind::Classifier) {
                tensors.extend(module.tensors());
            }
        }
        for block in 0..self.blocks() {
            let others = self.inventory(block).others.into_iter();
            tensors.extend(others.map(|(name, shape)| (self.block_path(block) + &name, shape)));
        }
        if let Some(pages) = &self.pages {
            tensors.extend(pages.tensors());
        }
        for name in modules.iter().filter_map(|module| fused_biases(&module.path)).flatten() {
            tensors.push((name, vec![1, 1, self.hidden]));
        }
        tensors
    }

    /// The path and the width of every norm.
    fn norms(&self) -> Vec<(String, usize)> {
        let mut norms = Vec::new();
        for block in 0..self.blocks() {
            let own = self.inventory(block).norms.into_iter();
            norms.extend(own.map(|(name, width)| (self.block_path(block) + name, width)));
        }
        let outer = [self.names.embedding_norm, self.names.final_norm].into_iter().flatten();
        norms.extend(outer.map(|name| (self.path(name), self.hidden)));
        norms.extend(
            self.per_layer_inputs.map(|inputs| (self.path(PerLayerInputs::PROJECTION_NORM), inputs.width)),
        );
        norms.extend(self.head_norm().map(|path| (path.to_owned(), self.hidden)));
        norms
    }

    /// The path of the norm in a classifier's head.
    pub(super) fn head_norm(&self) -> Option<&'static str> {
        let path = |step: &Step| if let Step::Norm(path) = step { Some(*path) } else { None };
        self.head_steps().iter().find_map(path)
    }

    /// The number of the base's parameters, as transformers counts those of a text model.
    pub fn parameters(&self) -> usize {
        let head = format!("{HEAD}.weight");
        let counted = self.tensors().into_iter().filter(|(name, _)| !(self.tied && *name == head));
        let all: usize = counted.map(|(_, shape)| shape.iter().product::<usize>()).sum();
        // A layer's scalar is a buffer there.
        all - self.layers.iter().filter(|layer| layer.scalar.is_some()).count()
    }
}
