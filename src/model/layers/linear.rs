//! A frozen linear layer.

use super::context::{Context, Tokens};
use crate::adapter::Module;
use crate::error::{Error, Result};
use crate::model::load::Loader;
use crate::ops::{self, Projection, Tape, Value, Var, Weight};

pub struct Linear {
    pub path: String,
    weight: Weight,
    bias: Option<Value>,
}

impl Linear {
    pub fn load(loader: &mut Loader, module: &Module) -> Result<Self> {
        let weight = loader.linear_weight(module)?;
        let bias = loader.linear_bias(module)?;
        Ok(Self { path: module.path.clone(), weight, bias })
    }

    /// The layer together with its adapter, if it has one.
    pub fn projection<'a>(&'a self, context: &'a Context, tokens: Tokens) -> Projection<'a> {
        let lora = context.adapter.and_then(|adapter| adapter.layer(&self.path));
        let rate = context.adapter.map(|adapter| adapter.settings.dropout as f32);
        let dropout = context.dropout(rate, &self.path, "", tokens);
        Projection { weight: &self.weight, bias: self.bias.as_ref(), lora, dropout }
    }
}

pub fn projections<'a>(layers: &'a [Linear], context: &'a Context, tokens: Tokens) -> Vec<Projection<'a>> {
    layers.iter().map(|linear| linear.projection(context, tokens)).collect()
}

/// Applies up to four layers to one input.
pub fn project_all<'a>(tape: &mut Tape<'a>, x: &Var, layers: &[Projection<'a>]) -> Result<Vec<Var>> {
    match *layers {
        [a] => ops::project(tape, x, [a]).map(Vec::from),
        [a, b] => ops::project(tape, x, [a, b]).map(Vec::from),
        [a, b, c] => ops::project(tape, x, [a, b, c]).map(Vec::from),
        [a, b, c, d] => ops::project(tape, x, [a, b, c, d]).map(Vec::from),
        _ => Err(Error::failure("a block has too many layers")),
    }
}

/// Splits the one output of a fused layer into `widths`. Separate outputs stay as they are.
pub fn unfused(tape: &mut Tape, outputs: Vec<Var>, widths: &[usize]) -> Result<Vec<Var>> {
    match (&outputs[..], widths) {
        ([fused], &[a, b]) => ops::split_columns(tape, fused, [a, b]).map(Vec::from),
        ([fused], &[a, b, c]) => ops::split_columns(tape, fused, [a, b, c]).map(Vec::from),
        _ => Ok(outputs),
    }
}
