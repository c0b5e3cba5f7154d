//! Attention's forward pass. Its cache is the keys and the values.

use peft_kernels::{Activation, Attention};

use super::branch::normalize_heads;
use super::context::{Context, Tokens};
use super::linear::{Linear, project_all, projections, unfused};
use super::reader::BlockReader;
use crate::error::{Error, Result};
use crate::model::parts::{Gate, SelfAttention};
use crate::ops::{self, Heads, Normalizer, Projection, Shared, Tape, Var};

pub struct AttentionLayer {
    block: usize,
    block_path: String,
    shape: SelfAttention,
    /// The layer of a gate for each head comes last.
    inputs: Vec<Linear>,
    pub output: Linear,
    query_norm: Option<Normalizer>,
    key_norm: Option<Normalizer>,
    value_norm: Option<Normalizer>,
    sinks: Option<Vec<f32>>,
    lends_keys: bool,
}

impl AttentionLayer {
    pub fn load(reader: &mut BlockReader, shape: &SelfAttention) -> Result<Self> {
        let [query_norm, key_norm] = shape.own_head_norms();
        let query_norm = reader.optional_norm(query_norm)?;
        let key_norm = reader.optional_norm(key_norm)?;
        let mut value_norm = None;
        if shape.normalizes_values {
            value_norm = Some(reader.norm_of(vec![1.0; shape.head_dim], reader.epsilon())?);
        }
        let mut inputs = reader.linears(shape.own_inputs())?;
        if let Some(Gate::PerHead(path)) = shape.gate {
            inputs.push(reader.linear(path)?);
        }
        Ok(Self {
            block: reader.index,
            block_path: reader.path.clone(),
            shape: shape.clone(),
            inputs,
            output: reader.linear(shape.output)?,
            query_norm,
            key_norm,
            value_norm,
            sinks: shape.sinks.map(|name| reader.floats(name)).transpose()?,
            lends_keys: reader.loader.base.architecture.lends_keys(reader.index),
        })
    }

    pub fn input_layers<'a>(&'a self, context: &'a Context) -> Vec<Projection<'a>> {
        projections(&self.inputs, context, Tokens::All)
    }

    /// What lies between its input layers and [`Self::attend`], if a joined block can do that.
    pub fn joinable_heads<'a>(&'a self, context: &'a Context) -> Option<Heads<'a>> {
        Some(Heads {
            query_channels: self.shape.query_width(),
            key_channels: self.shape.key_width(),
            norms: self.query_norm.as_ref().zip(self.key_norm.as_ref()).map(Into::into),
            rope: context.rope_tables_of(self.block).filter(|_| self.shape.is_plain())?,
        })
    }

    /// Gives the input of its output layer.
    pub fn mix<'a>(&'a self, tape: &mut Tape<'a>, context: &'a Context, x: Var) -> Result<Var> {
        let mut outputs = project_all(tape, &x, &self.input_layers(context))?;
        drop(x);
        let head_gates = outputs.pop_if(|_| matches!(self.shape.gate, Some(Gate::PerHead(_))));
        let mut outputs = unfused(tape, outputs, &self.shape.input_widths())?;
        let (queries, channel_gates) = self.split_gates(tape, outputs.remove(0))?;
        let queries = self.normalize_and_rotate(tape, context, queries, &self.query_norm)?;
        let [keys, values] = match self.shape.lender() {
            Some(lender) => {
                let [keys, values] = &context.lent_keys[lender];
                [keys.fetch(tape, queries.value.device())?, values.fetch(tape, queries.value.device())?]
            }
            None => self.keys_and_values(tape, context, outputs)?,
        };
        let attended = self.attend(tape, context, [queries, keys, values])?;
        match (channel_gates, head_gates) {
            (Some(gates), _) => ops::activate(tape, Activation::Sigmoid, gates, Some(attended)),
            (None, Some(gates)) => self.gate_heads(tape, &attended, gates),
            (None, None) => Ok(attended),
        }
    }

    /// The queries, and the gates if their layer gives those too.
    fn split_gates(&self, tape: &mut Tape, projected: Var) -> Result<(Var, Option<Var>)> {
        if self.shape.gate != Some(Gate::InQueries) {
            return Ok((projected, None));
        }
        let SelfAttention { heads, head_dim, .. } = self.shape;
        let [tokens, _] = projected.value.shape();
        let by_head = ops::reshape(tape, &projected, [tokens * heads, 2 * head_dim])?;
        let [queries, gates] = ops::split_columns(tape, &by_head, [head_dim; 2])?;
        let shape = [tokens, heads * head_dim];
        Ok((ops::reshape(tape, &queries, shape)?, Some(ops::reshape(tape, &gates, shape)?)))
    }

    fn gate_heads(&self, tape: &mut Tape, attended: &Var, gates: Var) -> Result<Var> {
        let rows = attended.value.shape()[0] * self.shape.heads;
        let factors = ops::activate(tape, Activation::Sigmoid, gates, None)?;
        let factors = ops::reshape(tape, &factors, [rows, 1])?;
        let by_head = ops::reshape(tape, attended, [rows, self.shape.head_dim])?;
        let gated = ops::weigh_rows(tape, &by_head, &factors)?;
        ops::reshape(tape, &gated, attended.value.shape())
    }

    /// `projected` has the keys, and then the values unless those are the same.
    fn keys_and_values<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        context: &'a Context,
        mut projected: Vec<Var>,
    ) -> Result<[Var; 2]> {
        let mut values = projected.pop().ok_or_else(|| Error::failure("attention has no keys"))?;
        let keys = projected.pop().unwrap_or_else(|| values.clone());
        if let Some(norm) = &self.value_norm {
            values = normalize_heads(tape, &values, norm)?;
        }
        Ok([self.normalize_and_rotate(tape, context, keys, &self.key_norm)?, values])
    }

    /// Prepares the queries or the keys.
    fn normalize_and_rotate<'a>(
        &self,
        tape: &mut Tape<'a>,
        context: &'a Context,
        mut x: Var,
        head_norm: &'a Option<Normalizer>,
    ) -> Result<Var> {
        if let Some(norm) = head_norm {
            x = normalize_heads(tape, &x, norm)?;
        }
        match context.rope_tables_of(self.block) {
            Some(tables) => ops::rotate(tape, x, tables),
            None => Ok(x),
        }
    }

    pub fn attend<'a>(&'a self, tape: &mut Tape<'a>, context: &'a Context, inputs: [Var; 3]) -> Result<Var> {
        let shape = &self.shape;
        let [mut queries, keys, values] = inputs;
        if let Some(scaling) = shape.query_scaling {
            let factors =
                Vec::from_iter(context.input.positions.iter().map(|position| scaling.at(*position)));
            if factors.iter().any(|factor| *factor != 1.0) {
                queries = ops::scale(tape, &queries, factors)?;
            }
        }
        if self.lends_keys {
            let slots = &context.lent_keys[self.block];
            Shared::publish(tape, &keys, &slots[..1])?;
            Shared::publish(tape, &values, &slots[1..])?;
        }
        let attention = Attention {
            segments: &context.input.segments,
            heads: shape.heads,
            kv_heads: shape.kv_heads,
            head_dim: shape.head_dim,
            scale: shape.scale,
            causal: context.architecture.causal,
            window: shape.window,
            score_cap: shape.score_cap,
            bias: context.pages.as_ref().and_then(|pages| pages.attention_bias.as_deref()),
            sinks: self.sinks.as_deref(),
            dropout: context.dropout(
                context.architecture.dropout.attention,
                &self.block_path,
                "",
                Tokens::All,
            ),
        };
        let Some(cache) = context.cache else { return ops::attend(tape, attention, [queries, keys, values]) };
        let own_pages = cache.keys.pages_of(self.block);
        if let Some(pages) = own_pages {
            pages.store(attention.segments, cache.slots, [&keys.value, &values.value])?;
        }
        let pages = own_pages.or_else(|| cache.keys.pages_of(shape.lender()?));
        let pages = pages.ok_or_else(|| Error::failure("attention has no KV cache"))?;
        pages.attend(&attention, cache.slots, &queries.value).map(Var::constant)
    }
}
