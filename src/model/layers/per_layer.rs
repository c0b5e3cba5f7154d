//! The forward pass of Gemma 4's per-layer embeddings.

use std::f32::consts::FRAC_1_SQRT_2;

use candle_core::DType;

use super::branch::{normalize_heads, select};
use super::context::{Context, Tokens};
use super::linear::Linear;
use super::reader::BlockReader;
use crate::error::Result;
use crate::model::parts::PerLayerInputs;
use crate::ops::{self, Normalizer, Shared, Tape, Value, Var};

/// Makes all blocks' vectors from the first block's input.
pub struct PerLayerSource {
    projection: Linear,
    norm: Normalizer,
}

impl PerLayerSource {
    /// Only the first block has it.
    pub fn load(reader: &mut BlockReader) -> Result<Option<Self>> {
        let shape = &reader.loader.base.architecture;
        let Some(module) = shape.per_layer_projection().filter(|_| reader.index == 0) else {
            return Ok(None);
        };
        let projection = Linear::load(reader.loader, &module)?;
        Ok(Some(Self { projection, norm: reader.loader.norm(&shape.path(PerLayerInputs::PROJECTION_NORM))? }))
    }

    pub fn publish<'a>(&'a self, tape: &mut Tape<'a>, context: &'a Context, embedded: &Var) -> Result<()> {
        let shape = context.architecture;
        let tokens = &context.input.tokens;
        let [mut x] = ops::project(tape, embedded, [self.projection.projection(context, Tokens::All)])?;
        x = ops::scale(tape, &x, vec![(shape.hidden as f32).sqrt().recip(); tokens.len()])?;
        x = normalize_heads(tape, &x, &self.norm)?;

        let [_, width] = self.norm.weight.shape();
        let rows = context.files.read_rows(&(shape.path(PerLayerInputs::TABLE) + ".weight"), tokens)?;
        let rows = (rows.to_dtype(DType::F32)? * (width as f64).sqrt())?;
        x = ops::add(tape, &x, &Var::constant(Value::activations(embedded.value.device(), &rows)?))?;
        x = ops::scale(tape, &x, vec![FRAC_1_SQRT_2; tokens.len()])?;
        Shared::publish(tape, &x, &context.per_layer_inputs)
    }
}

/// A block's third branch.
pub struct PerLayerBranch {
    block: usize,
    gate: Linear,
    output: Linear,
    output_norm: Normalizer,
}

impl PerLayerBranch {
    pub fn load(reader: &mut BlockReader) -> Result<Option<Self>> {
        if reader.loader.base.architecture.per_layer_inputs.is_none() {
            return Ok(None);
        }
        Ok(Some(Self {
            block: reader.index,
            gate: reader.linear(PerLayerInputs::GATE)?,
            output: reader.linear(PerLayerInputs::OUTPUT)?,
            output_norm: reader.norm(PerLayerInputs::OUTPUT_NORM)?,
        }))
    }

    /// Gives the residual sum. `x` has rows for `tokens`.
    pub fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        context: &'a Context,
        x: &Var,
        tokens: Tokens,
    ) -> Result<Var> {
        let own = context.per_layer_inputs[self.block].fetch(tape, x.value.device())?;
        let own = select(tape, context, own, tokens)?;
        let [gate] = ops::project(tape, x, [self.gate.projection(context, tokens)])?;
        let gated = ops::activate(tape, context.architecture.activation, gate, Some(own))?;
        let [output] = ops::project(tape, &gated, [self.output.projection(context, tokens)])?;
        let output = ops::normalize(tape, &output, &self.output_norm)?;
        ops::add(tape, &output, x)
    }
}
