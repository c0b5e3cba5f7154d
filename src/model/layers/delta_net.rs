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
        let read = match context.cache {
            Some(cache) => {
                Var::constant(cache.continue_each(self.block, &context.input.segments, |rows, kept| {
                    let own = |all: &Var| all.value.rows_in(rows.clone());
                    self.continued(kept, [own(&mixed)?, own(&a)?, own(&b)?])
                })?)
            }
            None => {
                let convolved = ops::convolve(tape, &mixed, &self.filter, &context.input.segments)?;
                drop(mixed);
                let [queries, keys, values] = self.split(tape, convolved)?;
                ops::delta_rule(tape, self.rule(context.runs()), [queries, keys, values, a, b], None)?
            }
        };
        let normed = normalize_heads(tape, &read, &self.output_norm)?;
        ops::activate(tape, Activation::Silu, gates, Some(normed))
    }

    /// The rule's result for the new rows of a text. `kept` has the filter's tail and the heads' states.
    fn continued(&self, kept: &mut Vec<Value>, [mixed, a, b]: [Value; 3]) -> Result<Value> {
        let runs = Runs::continuing(mixed.shape()[0]);
        let rule = self.rule(&runs);
        let states = match kept.pop() {
            Some(states) => states,
            None => ops::empty_states(mixed.device(), &rule)?,
        };
        let (convolved, tail) = continued(&self.filter, kept.pop(), mixed)?;
        kept.extend([tail, states.clone()]);
        Tape::run(convolved.value, |tape, convolved| {
            let [queries, keys, values] = self.split(tape, convolved)?;
            let inputs = [queries, keys, values, Var::constant(a), Var::constant(b)];
            Ok(ops::delta_rule(tape, rule, inputs, Some(&states))?.into())
        })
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
