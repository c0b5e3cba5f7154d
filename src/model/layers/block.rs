//! One block, of any family: a forward pass over `ops`, from which its backward pass follows.

use std::sync::{Mutex, PoisonError};

use crate::error::{Error, Result};
use crate::model::Pass;
use crate::model::load::loader::{Linear, Loader};
use crate::ops::{self, Deferred, Normalizer, Tape, Value, Var};
use peft_kernels::Attention;

/// One block's keys and values of the tokens so far, while text is generated.
#[derive(Default)]
pub struct LayerKvCache(Mutex<Option<[Value; 2]>>);

impl LayerKvCache {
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

/// The attention or the MLP, with all that surrounds it.
struct Branch {
    input_norm: Option<Normalizer>,
    inputs: Vec<Linear>,
    /// Of what `inputs` give, once a fused layer's output is split.
    widths: Vec<usize>,
    output: Linear,
    output_norm: Option<Normalizer>,
    dropout: Option<f32>,
    sum_norm: Option<Normalizer>,
}

fn normalize<'a>(tape: &mut Tape<'a>, x: &Var, norm: &'a Option<Normalizer>) -> Result<Var> {
    norm.as_ref().map_or_else(|| Ok(x.clone()), |norm| ops::normalize(tape, x, norm))
}

impl Branch {
    fn enter<'a>(&'a self, tape: &mut Tape<'a>, pass: &'a Pass, x: &Var) -> Result<Vec<Var>> {
        let x = &normalize(tape, x, &self.input_norm)?;
        let layers: Vec<_> = self.inputs.iter().map(|linear| linear.under(pass)).collect();
        let outputs = match layers[..] {
            [a] => ops::project(tape, x, [a])?.to_vec(),
            [a, b] => ops::project(tape, x, [a, b])?.to_vec(),
            [a, b, c] => ops::project(tape, x, [a, b, c])?.to_vec(),
            _ => return Err(Error::failure("a block has too many layers")),
        };
        match (&outputs[..], &self.widths[..]) {
            ([fused], &[a, b]) => ops::split_columns(tape, fused, [a, b]).map(Vec::from),
            ([fused], &[a, b, c]) => ops::split_columns(tape, fused, [a, b, c]).map(Vec::from),
            _ => Ok(outputs),
        }
    }

    fn leave<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        pass: &'a Pass,
        inner: &Var,
        residual: &Var,
    ) -> Result<Deferred<'a>> {
        let (layer, dropout) =
            (self.output.under(pass), pass.dropout(self.dropout, &self.output.path, "output"));
        let sum = if self.output_norm.is_none() && dropout.is_none() {
            ops::project_onto(tape, inner, layer, residual)?
        } else {
            let [output] = ops::project(tape, inner, [layer])?;
            let output = normalize(tape, &output, &self.output_norm)?;
            let output = ops::dropout(tape, output, dropout)?;
            ops::add(tape, &output, residual)?.into()
        };
        if self.sum_norm.is_none() {
            Ok(sum)
        } else {
            Ok(normalize(tape, &sum.get()?, &self.sum_norm)?.into())
        }
    }
}

pub struct Block {
    index: usize,
    pub path: String,
    attention: Branch,
    head_norms: [Option<Normalizer>; 2],
    mlp: Branch,
}

impl Block {
    pub fn load(loader: &mut Loader, index: usize) -> Result<Self> {
        let shape = &loader.base.architecture;
        let (names, path) = (shape.names, shape.block_path(index));
        // Read in this order, they give the fingerprint that checkpoints hold.
        let mut pair = |names: Option<[&str; 2]>| -> Result<[Option<Normalizer>; 2]> {
            let mut norm =
                |at: usize| names.map(|names| loader.norm(&format!("{path}{}", names[at]))).transpose();
            Ok([norm(0)?, norm(1)?])
        };
        let (mut input_norms, mut output_norms) = (pair(names.input_norms)?, pair(names.output_norms)?);
        let (mut sum_norms, head_norms) = (pair(names.sum_norms)?, pair(names.head_norms)?);
        let mut linears = shape.linears(index).into_iter().map(|module| loader.linear(&module));
        let mut branch = |at: usize, inputs: usize, widths: Vec<usize>| -> Result<Branch> {
            Ok(Branch {
                input_norm: input_norms[at].take(),
                inputs: linears.by_ref().take(inputs).collect::<Result<_>>()?,
                widths,
                output: linears.next().ok_or_else(|| Error::failure("a block has too few layers"))??,
                output_norm: output_norms[at].take(),
                dropout: shape.dropout.outputs[at],
                sum_norm: sum_norms[at].take(),
            })
        };
        let attention = branch(0, names.attention_in.len(), shape.attention_widths().into())?;
        let mlp = branch(1, names.mlp_in.len(), shape.mlp_widths())?;
        Ok(Self { index, path, attention, head_norms, mlp })
    }

    pub fn forward<'a>(&'a self, tape: &mut Tape<'a>, pass: &'a Pass, x: Var) -> Result<Deferred<'a>> {
        let projected = self.attention.enter(tape, pass, &x)?.try_into();
        let attended =
            self.attend(tape, pass, projected.map_err(|_| Error::failure("attention has three inputs"))?)?;
        let x = self.attention.leave(tape, pass, &attended, &x)?.get()?;

        let mut projected = self.mlp.enter(tape, pass, &x)?;
        let gate = projected.remove(0);
        let activated = ops::activate(tape, pass.model.architecture.activation, gate, projected.pop())?;
        self.mlp.leave(tape, pass, &activated, &x)
    }

    fn attend<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        pass: &'a Pass,
        [queries, keys, values]: [Var; 3],
    ) -> Result<Var> {
        let (shape, window) = (&pass.model.architecture, pass.model.architecture.windows[self.index]);
        let mut prepare = |mut x: Var, norm: &'a Option<Normalizer>| {
            if let Some(norm) = norm {
                let [tokens, channels] = x.value.shape();
                let by_head = ops::reshape(tape, &x, [tokens * channels / shape.head_dim, shape.head_dim])?;
                let normed = ops::normalize(tape, &by_head, norm)?;
                x = ops::reshape(tape, &normed, [tokens, channels])?;
            }
            match pass.rotation_at(self.index, window.is_some()) {
                Some(rotation) => ops::rotate(tape, x, rotation),
                None => Ok(x),
            }
        };
        let queries = prepare(queries, &self.head_norms[0])?;
        let mut context = [prepare(keys, &self.head_norms[1])?, values];
        if let Some(cache) = pass.cache {
            context = cache.0[self.index].extend(context)?;
        }
        let attention = Attention {
            segments: &pass.input.segments,
            heads: shape.heads,
            kv_heads: shape.kv_heads,
            head_dim: shape.head_dim,
            scale: shape.attention_scale,
            causal: shape.causal,
            window,
            score_cap: shape.score_cap,
            bias: pass.pages.as_ref().and_then(|pages| pages.attention_bias.as_deref()),
            dropout: pass.dropout(shape.dropout.attention, &self.path, ""),
        };
        let [keys, values] = context;
        ops::attend(tape, attention, [queries, keys, values])
    }
}
