//! The row kernels of a joined block. Those that feed a group leave room for its spare columns.

use peft_kernels::Activation;

use crate::backend::Accelerator;
use crate::backend::calls::{
    ActivateJoined, ActivateJoinedBackward, HeadLayers, HeadNorms, Normalize, NormalizeBackward, SplitHeads,
    SplitHeadsBackward,
};
use crate::error::{Error, Result};
use crate::ops::host::try_map;
use crate::ops::layers::{Normalizer, RopeTables};
use crate::ops::profile::Work;
use crate::ops::value::{Value, expect_shape, optional_buffer};

/// What lies between the projections and attention.
#[derive(Clone, Copy)]
pub struct Heads<'a> {
    pub query_channels: usize,
    /// The keys have as many channels as the values.
    pub key_channels: usize,
    /// The norms of each query and of each key.
    pub norms: Option<[&'a Normalizer; 2]>,
    pub rope: &'a RopeTables,
}

impl<'a> Heads<'a> {
    /// The kernels take RMSNorms that have one epsilon.
    pub(super) fn can_join(&self) -> bool {
        if !self.rope.turns_whole_heads() {
            return false;
        }
        let is_rms = |layer: &Normalizer| !layer.norm.centred && layer.bias.is_none();
        self.norms.is_none_or(|[of_queries, of_keys]| {
            is_rms(of_queries) && is_rms(of_keys) && of_queries.norm.epsilon == of_keys.norm.epsilon
        })
    }

    fn widths(&self) -> [usize; 3] {
        [self.query_channels, self.key_channels, self.key_channels]
    }

    fn check(&self, joined: &Value) -> Result<()> {
        let [tokens, _] = joined.shape();
        let [_, half] = self.rope.cos.shape();
        expect_shape("splitting heads", joined.shape(), [tokens, self.widths().iter().sum()])?;
        joined.expect_beside("RoPE", &self.rope.cos, [tokens, half])?;
        joined.expect_beside("RoPE", &self.rope.sin, [tokens, half])?;
        for norm in self.norms.into_iter().flatten() {
            joined.expect_beside("a norm", &norm.weight, [1, 2 * half])?;
        }
        match self.widths().into_iter().find(|width| *width == 0 || !width.is_multiple_of(2 * half)) {
            Some(width) => {
                Err(Error::failure(format!("RoPE got {width} channels for heads of {}", 2 * half)))
            }
            None => Ok(()),
        }
    }

    fn layers(&self) -> Result<HeadLayers<'a>> {
        let norms = match self.norms {
            Some([of_queries, of_keys]) => Some(HeadNorms {
                query_weight: of_queries.weight.buffer()?,
                key_weight: of_keys.weight.buffer()?,
                epsilon: of_queries.norm.epsilon,
            }),
            None => None,
        };
        Ok(HeadLayers { norms, cos: self.rope.cos.buffer()?, sin: self.rope.sin.buffer()? })
    }
}

#[derive(Clone, Copy)]
pub struct RowKernels<'a>(pub &'a dyn Accelerator);

impl RowKernels<'_> {
    /// The result has `cols` columns, of which it fills as many as `x` has.
    pub fn normalize(self, layer: &Normalizer, x: &Value, cols: usize) -> Result<Value> {
        layer.check(x)?;
        let _timer = x.device().time(Work::Rows, 0);
        Value::launched(x.device(), [x.shape()[0], cols], |out| {
            self.0.normalize(Normalize {
                out,
                x: x.buffer()?,
                weight: layer.weight.buffer()?,
                bias: optional_buffer(layer.bias.as_ref())?,
                norm: layer.norm,
            })
        })
    }

    /// The gradient of `x` through the norm, plus that which reaches it as a residual.
    pub fn normalize_backward(
        self,
        layer: &Normalizer,
        x: &Value,
        dy: &Value,
        d_residual: &Value,
    ) -> Result<Value> {
        x.expect_beside("a backward pass", d_residual, x.shape())?;
        let _timer = x.device().time(Work::Rows, 0);
        Value::launched(x.device(), x.shape(), |dx| {
            self.0.normalize_backward(NormalizeBackward {
                dx,
                dy: dy.buffer()?,
                x: x.buffer()?,
                weight: layer.weight.buffer()?,
                norm: layer.norm,
                d_residual: Some(d_residual.buffer()?),
            })
        })
    }

    /// The queries, the keys and the values, as attention takes them.
    pub fn split_heads(self, heads: &Heads, joined: &Value) -> Result<[Value; 3]> {
        heads.check(joined)?;
        let device = joined.device();
        let [q, k, v] = try_map(heads.widths(), |cols| Value::scratch(device, [joined.shape()[0], cols]))?;
        let _timer = device.time(Work::Rows, 0);
        self.0.split_heads(SplitHeads {
            q: q.buffer()?,
            k: k.buffer()?,
            v: v.buffer()?,
            joined: joined.buffer()?,
            layers: heads.layers()?,
        })?;
        Ok([q, k, v])
    }

    /// The result has `cols` columns. Only the norms need `joined`.
    pub fn split_heads_backward(
        self,
        heads: &Heads,
        joined: Option<Value>,
        gradients: [Value; 3],
        cols: usize,
    ) -> Result<Value> {
        let cos = &heads.rope.cos;
        let [tokens, _] = cos.shape();
        for (gradient, width) in gradients.iter().zip(heads.widths()) {
            cos.expect_beside("a backward pass", gradient, [tokens, width])?;
        }
        let [dq, dk, dv] = gradients;
        let _timer = cos.device().time(Work::Rows, 0);
        Value::launched(cos.device(), [tokens, cols], |d_joined| {
            self.0.split_heads_backward(SplitHeadsBackward {
                d_joined,
                dq: dq.buffer()?,
                dk: dk.buffer()?,
                dv: dv.buffer()?,
                joined: optional_buffer(joined.as_ref())?,
                layers: heads.layers()?,
            })
        })
    }

    /// The result has `cols` columns, of which it fills half as many as `joined` has.
    pub fn activate(self, activation: Activation, joined: &Value, cols: usize) -> Result<Value> {
        let _timer = joined.device().time(Work::Rows, 0);
        Value::launched(joined.device(), [joined.shape()[0], cols], |out| {
            self.0.activate_joined(ActivateJoined { out, joined: joined.buffer()?, activation })
        })
    }

    /// The result has `cols` columns, of which it fills as many as `joined` has.
    pub fn activate_backward(
        self,
        activation: Activation,
        joined: Value,
        dy: Value,
        cols: usize,
    ) -> Result<Value> {
        let _timer = dy.device().time(Work::Rows, 0);
        Value::launched(dy.device(), [dy.shape()[0], cols], |d_joined| {
            self.0.activate_joined_backward(ActivateJoinedBackward {
                d_joined,
                dy: dy.buffer()?,
                joined: joined.buffer()?,
                activation,
            })
        })
    }
}
