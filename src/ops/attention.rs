//! Attention over segments laid end to end, with no padding.

use candle_core::{D, Tensor};

use super::portable::{self, try_map};
use super::value::{compute, shared_place, with_mats};
use super::{Form, Tape, Value, Var};
use crate::error::Result;
use crate::kernels::Attention;
use crate::kernels::cpu::{MatMut, attention as cpu};

/// `inputs` are the queries, the keys and the values.
pub fn attend<'a>(tape: &mut Tape<'a>, spec: Attention<'a>, inputs: [Var; 3]) -> Result<Var> {
    let values = inputs.each_ref().map(|input| input.value.clone());
    let form = shared_place("attention", values.each_ref())?.form();
    let shapes = values.each_ref().map(Value::shape);
    let out = match form {
        Form::Portable => portable::forward(values.each_ref(), |inputs| reference(&spec, inputs))?,
        Form::Cpu { isa, .. } => compute(values.each_ref(), |out, inputs| {
            cpu::forward(isa, &spec, MatMut::new(out, shapes[0][0], shapes[0][1]), inputs);
        })?,
    };
    Ok(tape.output(inputs.each_ref(), out, move |d_out| {
        let Form::Cpu { isa, .. } = form else {
            return portable::backward(values.each_ref(), &d_out, |inputs| reference(&spec, inputs));
        };
        let [dq, dk, dv] = try_map(shapes, |shape| Value::scratch(d_out.place(), shape))?;
        with_mats([&d_out, &values[0], &values[1], &values[2]], |[d_out, q, k, v]| {
            let kernel = |dq: &mut [f32], dk: &mut [f32], dv: &mut [f32]| {
                let outs =
                    [(dq, q), (dk, k), (dv, v)].map(|(out, like)| MatMut::new(out, like.rows(), like.cols()));
                cpu::backward(isa, &spec, outs, d_out, [q, k, v]);
            };
            dq.write(|dq| dk.write(|dk| dv.write(|dv| kernel(dq, dk, dv))))??
        })?;
        Ok([dq, dk, dv])
    }))
}

/// The portable form. It holds a segment's scores whole.
fn reference(spec: &Attention, [q, k, v]: [&Tensor; 3]) -> candle_core::Result<Tensor> {
    let device = q.device();
    // [tokens, heads × dim] to [heads, tokens, dim]
    let by_head = |x: Tensor| x.reshape((x.dim(0)?, (), spec.head_dim))?.transpose(0, 1)?.contiguous();
    let groups =
        Tensor::from_iter((0..spec.heads).map(|head| (head / (spec.heads / spec.kv_heads)) as u32), device)?;
    let mut outputs = Vec::new();
    for (index, segment) in spec.segments.iter().enumerate() {
        let (rows, len) = (segment.queries.len(), segment.context_len());
        let context = Tensor::from_iter(segment.context().map(|row| row as u32), device)?;
        let seen = |x: &Tensor| by_head(x.index_select(&context, 0)?)?.index_select(&groups, 0);
        let queries = by_head(q.narrow(0, segment.queries.start, rows)?)?;
        let mut scores = (queries.matmul(&seen(k)?.t()?)? * f64::from(spec.scale))?;
        if let Some(cap) = spec.score_cap.map(f64::from) {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        if let Some(bias) = spec.bias {
            scores = (scores + Tensor::from_slice(&bias[index], (spec.heads, rows, len), device)?)?;
        }
        let mask = (segment.parent.len()..len).flat_map(|query| {
            (0..len).map(move |key| {
                let in_window = spec.window.is_none_or(|window| query.abs_diff(key) < window);
                if in_window && (key <= query || !spec.causal) { 0.0 } else { f32::NEG_INFINITY }
            })
        });
        let scores = scores.broadcast_add(&Tensor::from_iter(mask, device)?.reshape((rows, len))?)?;
        let weights = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?.detach())?.exp()?;
        let mut weights = weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?;
        if let Some(dropout) = spec.dropout {
            let factors = (0..spec.heads).flat_map(|head| {
                segment
                    .queries
                    .clone()
                    .flat_map(move |token| (0..len).map(dropout.for_head(head).factors(token)))
            });
            weights = (weights * Tensor::from_iter(factors, device)?.reshape((spec.heads, rows, len))?)?;
        }
        outputs.push(weights.matmul(&seen(v)?)?.transpose(0, 1)?.reshape((rows, ()))?);
    }
    Tensor::cat(&outputs, 0)
}
