//! What surrounds a mixer or a feed-forward part: its norms, its dropout and its residual sum.

use peft_kernels::Dropout;

use super::context::{Context, Tokens};
use super::linear::Linear;
use crate::error::Result;
use crate::ops::{self, Deferred, Normalizer, Tape, Var};

pub struct Branch {
    pub input_norm: Option<Normalizer>,
    pub output_norm: Option<Normalizer>,
    pub dropout: Option<f32>,
    pub sum_norm: Option<Normalizer>,
}

pub fn normalize<'a>(tape: &mut Tape<'a>, x: &Var, norm: &'a Option<Normalizer>) -> Result<Var> {
    match norm {
        Some(norm) => ops::normalize(tape, x, norm),
        None => Ok(x.clone()),
    }
}

/// Applies `norm` to each stretch of a row that is as wide as its weight.
pub fn normalize_heads<'a>(tape: &mut Tape<'a>, x: &Var, norm: &'a Normalizer) -> Result<Var> {
    let [tokens, channels] = x.value.shape();
    let [_, head_dim] = norm.weight.shape();
    let by_head = ops::reshape(tape, x, [tokens * channels / head_dim, head_dim])?;
    let normed = ops::normalize(tape, &by_head, norm)?;
    ops::reshape(tape, &normed, [tokens, channels])
}

/// The rows of the `wanted` tokens.
pub fn select<'a>(tape: &mut Tape<'a>, context: &'a Context, x: Var, wanted: Tokens) -> Result<Var> {
    match wanted {
        Tokens::All => Ok(x),
        Tokens::Outputs => ops::select_rows(tape, &x, &context.input.outputs),
    }
}

impl Branch {
    /// `last` is the branch's last layer.
    fn dropout_after<'a>(&self, context: &'a Context, last: &Linear, tokens: Tokens) -> Option<Dropout<'a>> {
        context.dropout(self.dropout, &last.path, "output", tokens)
    }

    /// The input's norm, if nothing lies between the `last` layer and the residual sum, and nothing follows it.
    pub fn only_norm(&self, context: &Context, last: &Linear, tokens: Tokens) -> Option<&Normalizer> {
        let dropout = self.dropout_after(context, last, tokens);
        let is_plain = self.output_norm.is_none() && self.sum_norm.is_none() && dropout.is_none();
        self.input_norm.as_ref().filter(|_| is_plain)
    }

    /// Applies the `last` layer to `inner`, and gives the residual sum, before `sum_norm`.
    pub fn project_out<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        context: &'a Context,
        last: &'a Linear,
        [inner, residual]: [&Var; 2],
        tokens: Tokens,
    ) -> Result<Deferred<'a>> {
        let layer = last.projection(context, tokens);
        let dropout = self.dropout_after(context, last, tokens);
        let Some(norm) = &self.output_norm else {
            return ops::project_onto(tape, inner, layer, dropout, residual);
        };
        let [output] = ops::project(tape, inner, [layer])?;
        let output = ops::normalize(tape, &output, norm)?;
        let output = ops::dropout(tape, output, dropout)?;
        Ok(ops::add(tape, &output, residual)?.into())
    }
}
