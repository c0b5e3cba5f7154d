//! One block, of any family.

use super::attention::AttentionLayer;
use super::branch::{Branch, normalize, select};
use super::context::{Context, Tokens};
use super::convolution::ConvolutionLayer;
use super::delta_net::DeltaLayer;
use super::experts::MixtureLayer;
use super::linear::{Linear, projections};
use super::mlp::MlpLayer;
use super::per_layer::{PerLayerBranch, PerLayerSource};
use super::reader::BlockReader;
use crate::error::Result;
use crate::model::load::Loader;
use crate::model::parts::{BranchNorms, FeedForward, Mixer};
use crate::ops::{self, BlockLayers, Deferred, JoinedBlock, Normalizer, Tape, Var};

enum MixerLayer {
    Attention(Box<AttentionLayer>),
    Convolution(Box<ConvolutionLayer>),
    DeltaNet(Box<DeltaLayer>),
}

impl MixerLayer {
    fn load(reader: &mut BlockReader, shape: &Mixer) -> Result<Self> {
        Ok(match shape {
            Mixer::Attention(shape) => Self::Attention(AttentionLayer::load(reader, shape)?.into()),
            Mixer::Convolution(shape) => Self::Convolution(ConvolutionLayer::load(reader, shape)?.into()),
            Mixer::DeltaNet(shape) => Self::DeltaNet(DeltaLayer::load(reader, shape)?.into()),
        })
    }

    /// Gives the input of [`Self::output`].
    fn mix<'a>(&'a self, tape: &mut Tape<'a>, context: &'a Context, x: Var) -> Result<Var> {
        match self {
            Self::Attention(layer) => layer.mix(tape, context, x),
            Self::Convolution(layer) => layer.mix(tape, context, x),
            Self::DeltaNet(layer) => layer.mix(tape, context, x),
        }
    }

    fn output(&self) -> &Linear {
        match self {
            Self::Attention(layer) => &layer.output,
            Self::Convolution(layer) => &layer.output,
            Self::DeltaNet(layer) => &layer.output,
        }
    }
}

enum FeedForwardLayer {
    Dense(Box<MlpLayer>),
    Experts(Box<MixtureLayer>),
}

pub struct Block {
    mixer: MixerLayer,
    around_mixer: Branch,
    feed_forward: FeedForwardLayer,
    around_feed_forward: Branch,
    per_layer_source: Option<PerLayerSource>,
    per_layer_branch: Option<PerLayerBranch>,
    /// What the output is multiplied by, unless that is 1.
    scalar: Option<f32>,
}

fn load_branches(reader: &mut BlockReader, norms: [BranchNorms; 2]) -> Result<[Branch; 2]> {
    let mut load_pair = |of: fn(BranchNorms) -> Option<&'static str>| -> Result<[Option<Normalizer>; 2]> {
        Ok([reader.optional_norm(of(norms[0]))?, reader.optional_norm(of(norms[1]))?])
    };
    let mut inputs = load_pair(|norms| norms.input)?;
    let mut outputs = load_pair(|norms| norms.output)?;
    let mut sums = load_pair(|norms| norms.sum)?;
    let dropouts = reader.loader.base.architecture.dropout.outputs;
    Ok([0, 1].map(|branch| Branch {
        input_norm: inputs[branch].take(),
        output_norm: outputs[branch].take(),
        dropout: dropouts[branch],
        sum_norm: sums[branch].take(),
    }))
}

impl Block {
    /// The fingerprint that checkpoints hold depends on the order in which weights are read, here and in each part.
    pub fn load(loader: &mut Loader, index: usize) -> Result<Self> {
        let layer = &loader.base.architecture.layers[index];
        let reader = &mut BlockReader::new(loader, index);
        let [around_mixer, around_feed_forward] = load_branches(reader, layer.norms)?;
        let mixer = MixerLayer::load(reader, &layer.mixer)?;
        let feed_forward = match &layer.feed_forward {
            FeedForward::Dense(shape) => FeedForwardLayer::Dense(MlpLayer::load(reader, shape)?.into()),
            FeedForward::Experts(shape) => {
                FeedForwardLayer::Experts(MixtureLayer::load(reader, shape)?.into())
            }
        };
        let scalar = layer.scalar.map(|name| reader.floats(name)).transpose()?;
        Ok(Self {
            mixer,
            around_mixer,
            feed_forward,
            around_feed_forward,
            per_layer_source: PerLayerSource::load(reader)?,
            per_layer_branch: PerLayerBranch::load(reader)?,
            scalar: scalar.map(|values| values[0]).filter(|scalar| *scalar != 1.0),
        })
    }

    /// The result has rows for the `wanted` tokens. After the mixer, no token needs another, so the rest are dropped.
    pub fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        context: &'a Context,
        x: Var,
        wanted: Tokens,
    ) -> Result<Deferred<'a>> {
        let sum = self.forward_to_sum(tape, context, x, wanted)?;
        if self.around_feed_forward.sum_norm.is_none() {
            return Ok(sum);
        }
        Ok(self.normalize_sum(tape, &sum.get()?)?.into())
    }

    /// Applies the norm with which an encoder's block ends, if there is one.
    pub fn normalize_sum<'a>(&'a self, tape: &mut Tape<'a>, sum: &Var) -> Result<Var> {
        normalize(tape, sum, &self.around_feed_forward.sum_norm)
    }

    /// All of [`Self::forward`] but [`Self::normalize_sum`].
    pub fn forward_to_sum<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        context: &'a Context,
        x: Var,
        wanted: Tokens,
    ) -> Result<Deferred<'a>> {
        if let Some(source) = &self.per_layer_source {
            source.publish(tape, context, &x)?;
        }
        let sum = self.run_branches(tape, context, x, wanted)?;
        if self.per_layer_branch.is_none() && self.scalar.is_none() {
            return Ok(sum);
        }
        let mut x = sum.get()?;
        if let Some(branch) = &self.per_layer_branch {
            x = branch.forward(tape, context, &x, wanted)?;
        }
        if let Some(scalar) = self.scalar {
            x = ops::scale(tape, &x, vec![scalar; x.value.shape()[0]])?;
        }
        Ok(x.into())
    }

    fn run_branches<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        context: &'a Context,
        x: Var,
        wanted: Tokens,
    ) -> Result<Deferred<'a>> {
        if let MixerLayer::Attention(attention) = &self.mixer
            && let Some(layers) = self.joinable_layers(context, attention, wanted)
            && let Some(joined) = JoinedBlock::new(tape, layers, x.value.shape()[0])?
        {
            let (projected, residual) = joined.before_attention(tape, x)?;
            let attended = attention.attend(tape, context, projected)?;
            let attended = select(tape, context, attended, wanted)?;
            let residual = select(tape, context, residual, wanted)?;
            let x = joined.after_attention(tape, attended, residual)?;
            return joined.mlp(tape, x);
        }
        let x = self.run_mixer(tape, context, x, wanted)?;
        self.run_feed_forward(tape, context, &x, wanted)
    }

    /// The layers, if they are arranged as a joined block's are.
    fn joinable_layers<'a>(
        &'a self,
        context: &'a Context,
        attention: &'a AttentionLayer,
        wanted: Tokens,
    ) -> Option<BlockLayers<'a>> {
        let FeedForwardLayer::Dense(mlp) = &self.feed_forward else { return None };
        if context.architecture.is_encoder() {
            return None;
        }
        Some(BlockLayers {
            attention_norm: self.around_mixer.only_norm(context, &attention.output, wanted)?,
            attention_inputs: attention.input_layers(context),
            heads: attention.joinable_heads(context)?,
            attention_output: attention.output.projection(context, wanted),
            mlp_norm: self.around_feed_forward.only_norm(context, &mlp.output, wanted)?,
            mlp_inputs: projections(&mlp.inputs, context, wanted),
            activation: context.architecture.activation,
            mlp_output: mlp.output.projection(context, wanted),
        })
    }

    fn run_mixer<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        context: &'a Context,
        x: Var,
        wanted: Tokens,
    ) -> Result<Var> {
        let branch = &self.around_mixer;
        let normed = normalize(tape, &x, &branch.input_norm)?;
        let mixed = self.mixer.mix(tape, context, normed)?;
        let mixed = select(tape, context, mixed, wanted)?;
        let x = select(tape, context, x, wanted)?;
        let sum = branch.project_out(tape, context, self.mixer.output(), [&mixed, &x], wanted)?.get()?;
        normalize(tape, &sum, &branch.sum_norm)
    }

    fn run_feed_forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        context: &'a Context,
        x: &Var,
        tokens: Tokens,
    ) -> Result<Deferred<'a>> {
        let branch = &self.around_feed_forward;
        let normed = normalize(tape, x, &branch.input_norm)?;
        match &self.feed_forward {
            FeedForwardLayer::Dense(mlp) => {
                let activated = mlp.activate(tape, context, normed, tokens)?;
                branch.project_out(tape, context, &mlp.output, [&activated, x], tokens)
            }
            FeedForwardLayer::Experts(mixture) => {
                let output = mixture.forward(tape, context, [&normed, x], tokens)?;
                let output = normalize(tape, &output, &branch.output_norm)?;
                Ok(ops::add(tape, &output, x)?.into())
            }
        }
    }
}
