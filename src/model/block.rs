//! One decoder block: a forward pass over `ops`, from which its backward pass follows.

use std::sync::{Mutex, PoisonError};

use super::Pass;
use super::architecture::{BLOCK_NORMS, block_path};
use super::loader::Loader;
use crate::error::Result;
use crate::kernels::{Activation, Attention};
use crate::ops::{self, Deferred, Normalizer, Projection, Tape, Value, Var, Weight};

struct Linear {
    path: String,
    weight: Weight,
    bias: Option<Value>,
}

impl Linear {
    fn under<'a>(&'a self, pass: &'a Pass) -> Projection<'a> {
        let lora = pass.adapter.and_then(|adapter| adapter.layer(&self.path));
        let dropout =
            pass.adapter.and_then(|adapter| pass.dropout(adapter.settings.dropout as f32, &self.path));
        Projection { weight: &self.weight, bias: self.bias.as_ref(), lora, dropout }
    }
}

/// One block's keys and values of the tokens so far, while text is generated.
#[derive(Default)]
pub(super) struct Past(Mutex<Option<[Value; 2]>>);

impl Past {
    fn extend(&self, [keys, values]: [Var; 2]) -> Result<[Var; 2]> {
        let mut past = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let all = match past.take() {
            Some([old_keys, old_values]) => {
                [old_keys.extended(&keys.value)?, old_values.extended(&values.value)?]
            }
            None => [keys.value, values.value],
        };
        Ok(past.insert(all).clone().map(Var::constant))
    }
}

pub(super) struct Block {
    index: usize,
    pub path: String,
    norms: Vec<Normalizer>,
    /// In the order of `Architecture::linears`.
    linears: Vec<Linear>,
}

impl Block {
    pub fn load(loader: &mut Loader, index: usize) -> Result<Self> {
        let path = block_path(index);
        let norms =
            BLOCK_NORMS.iter().map(|norm| loader.norm(&format!("{path}{norm}"))).collect::<Result<_>>()?;
        let mut linears = Vec::new();
        for (module, bias) in loader.base.architecture.linears(index) {
            let weight = loader.matrix(&module.path, loader.base.format())?;
            let bias = bias.then(|| loader.vector(&format!("{}.bias", module.path))).transpose()?;
            linears.push(Linear { path: module.path, weight, bias });
        }
        Ok(Self { index, path, norms, linears })
    }

    pub fn forward<'a>(&'a self, tape: &mut Tape<'a>, pass: &'a Pass, x: Var) -> Result<Deferred<'a>> {
        let shape = &pass.model.architecture;
        let rotation = pass.rotation_at(self.index);
        let [q, k, v, o, gate, up, down] = std::array::from_fn(|index| self.linears[index].under(pass));

        let normed = ops::normalize(tape, &x, &self.norms[0])?;
        let [queries, keys, values] = ops::project(tape, &normed, [q, k, v])?;
        let queries = ops::rotate(tape, queries, rotation)?;
        let mut context = [ops::rotate(tape, keys, rotation)?, values];
        if let Some(cache) = pass.cache {
            context = cache.0[self.index].extend(context)?;
        }
        let attention = Attention {
            segments: &pass.input.segments,
            heads: shape.heads,
            kv_heads: shape.kv_heads,
            head_dim: shape.head_dim,
            scale: (shape.head_dim as f32).sqrt().recip(),
            causal: true,
            window: shape.window,
            score_cap: None,
            bias: None,
            dropout: pass.dropout(shape.attention_dropout, &self.path),
        };
        let [keys, values] = context;
        let attended = ops::attend(tape, attention, [queries, keys, values])?;
        let x = ops::project_onto(tape, &attended, o, &x)?.get()?;

        let normed = ops::normalize(tape, &x, &self.norms[1])?;
        let [gate, up] = ops::project(tape, &normed, [gate, up])?;
        let gated = ops::activate(tape, Activation::Silu, gate, Some(up))?;
        ops::project_onto(tape, &gated, down, &x)
    }
}
