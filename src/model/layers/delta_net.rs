//! The gated delta net's forward pass. Its cache is the last few rows of the filter's input, and the heads' states.

use peft_kernels::{Activation, DeltaRule, Runs};

use super::branch::normalize_heads;
use super::context::{Context, Tokens};
use super::convolution::continued;
use super::linear::Linear;
use super::reader::BlockReader;
use crate::error::Result;
use crate::model::parts::DeltaNet;
use crate::ops::{self, Convolution, Normalizer, Tape, Value, Var};

/// What is added to the squared length of a query or a key before it is divided by that length.
const LENGTH_EPSILON: f32 = 1e-6;

pub struct DeltaLayer {
    block: usize,
    shape: DeltaNet,
    inputs: [Linear; 4],
    filter: Convolution,
    rates: Vec<f32>,
    biases: Vec<f32>,
    query_norm: Normalizer,
    key_norm: Normalizer,
    output_norm: Normalizer,
    pub output: Linear,
}

impl DeltaLayer {
    pub fn load(reader: &mut BlockReader, shape: &DeltaNet) -> Result<Self> {
        let [mixed, gates, b, a] = DeltaNet::INPUTS.map(|path| reader.linear(path));
        let output_weight = reader.floats(DeltaNet::NORM)?;
        // An RMSNorm gives a length of the root of `dim`. Keys get a length of 1, and queries one over that root.
        let dim = shape.key_dim as f32;
        Ok(Self {
            block: reader.index,
            shape: shape.clone(),
            inputs: [mixed?, gates?, b?, a?],
            filter: reader.convolution(DeltaNet::FILTER, false)?,
            rates: reader.floats(DeltaNet::LOG_RATES)?.into_iter().map(f32::exp).collect(),
            biases: reader.floats(DeltaNet::BIASES)?,
            query_norm: reader.norm_of(vec![dim.recip(); shape.key_dim], LENGTH_EPSILON / dim)?,
            key_norm: reader.norm_of(vec![dim.sqrt().recip(); shape.key_dim], LENGTH_EPSILON / dim)?,
            output_norm: reader.norm_of(output_weight, reader.epsilon())?,
            output: reader.linear(DeltaNet::OUTPUT)?,
        })
    }

    fn rule<'a>(&'a self, runs: &'a Runs) -> DeltaRule<'a> {
        let DeltaNet { key_heads, value_heads, key_dim, value_dim, .. } = self.shape;
        DeltaRule {
            runs,
            key_heads,
            value_heads,
            key_dim,
            value_dim,
            rates: &self.rates,
            biases: &self.biases,
        }
    }

    /// Gives the input of its output layer.
    pub fn mix<'a>(&'a self, tape: &mut Tape<'a>, context: &'a Context, x: Var) -> Result<Var> {
        let layers = self.inputs.each_ref().map(|layer| layer.projection(context, Tokens::All));
        let [mixed, gates, b, a] = ops::project(tape, &x, layers)?;
        drop(x);
        let rule = self.rule(context.runs());
        let (convolved, states) = self.convolve(tape, context, &rule, mixed)?;
        let [queries, keys, values] = self.split(tape, convolved)?;
        let read = ops::delta_rule(tape, rule, [queries, keys, values, a, b], states.as_ref())?;
        let normed = normalize_heads(tape, &read, &self.output_norm)?;
        ops::activate(tape, Activation::Silu, gates, Some(normed))
    }

    /// While text is generated, it also gives the cached states, which the rule then updates in place.
    fn convolve<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        context: &'a Context,
        rule: &DeltaRule,
        mixed: Var,
    ) -> Result<(Var, Option<Value>)> {
        let Some(cache) = context.cache else {
            return Ok((ops::convolve(tape, &mixed, &self.filter, &context.input.segments)?, None));
        };
        let mut cached = cache.take(self.block);
        let states = match cached.pop() {
            Some(states) => states,
            None => ops::empty_states(mixed.value.device(), rule)?,
        };
        let (convolved, tail) = continued(&self.filter, cached.pop(), mixed.value)?;
        cache.put(self.block, vec![tail, states.clone()]);
        Ok((convolved, Some(states)))
    }

    /// The queries, the keys and the values.
    fn split<'a>(&'a self, tape: &mut Tape<'a>, convolved: Var) -> Result<[Var; 3]> {
        let activated = ops::activate(tape, Activation::Silu, convolved, None)?;
        let widths = [self.shape.key_width(), self.shape.key_width(), self.shape.value_width()];
        let [queries, keys, values] = ops::split_columns(tape, &activated, widths)?;
        drop(activated);
        Ok([
            normalize_heads(tape, &queries, &self.query_norm)?,
            normalize_heads(tape, &keys, &self.key_norm)?,
            values,
        ])
    }
}
