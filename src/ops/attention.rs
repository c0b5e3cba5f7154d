//! Attention over segments laid end to end, with no padding.

use candle_core::{D, DType, Tensor};

use super::portable::{self, try_map};
use super::value::{compute, shared_device, with_mats};
use super::{Backend, Device, Operation, Tape, Value, Var, Work};
use crate::error::Result;
use peft_kernels::Attention;
use peft_kernels::cpu::{MatMut, attention as cpu};

fn form_for<'p>(device: &'p Device, spec: &Attention) -> &'p Backend {
    match device.backend_for(Operation::Attention) {
        Backend::Gpu(gpu) if !gpu.can_attend(spec, device.dtype()) => &Backend::Portable,
        form => form,
    }
}

/// Of one product over the scores that are not masked. The forward pass has two, the backward pass five.
fn product_operations(spec: &Attention) -> usize {
    let scores = spec.segments.iter().flat_map(|segment| {
        let len = segment.context_len();
        (len - segment.queries.len()..len).map(move |position| spec.visible(position, len).len())
    });
    2 * scores.sum::<usize>() * spec.heads * spec.head_dim
}

/// `inputs` are the queries, the keys and the values.
pub fn attend<'a>(tape: &mut Tape<'a>, spec: Attention<'a>, inputs: [Var; 3]) -> Result<Var> {
    let values = inputs.each_ref().map(|input| input.value.clone());
    let (device, [tokens, channels]) = (shared_device("attention", values.each_ref())?, values[0].shape());
    let (mut kept, timer) = (None, device.time(Work::Attention, 2 * product_operations(&spec)));
    let out = match form_for(device, &spec) {
        Backend::Portable => portable::forward(values.each_ref(), |inputs| reference(&spec, inputs))?,
        Backend::Cpu { isa, .. } => compute(values.each_ref(), |out, inputs| {
            cpu::forward(*isa, &spec, MatMut::new(out, tokens, channels), inputs);
        })?,
        Backend::Gpu(gpu) => {
            let out = Value::scratch(device, [tokens, channels])?;
            let log_sums = Value::scratch_as(device, [tokens, spec.heads], DType::F32)?;
            gpu.attend(&spec, [out.tensor(), log_sums.tensor()], values.each_ref().map(Value::tensor))?;
            kept = Some([out.clone(), log_sums]);
            out
        }
    };
    drop(timer);
    Ok(tape.output(inputs.each_ref(), out, move |d_out| backward(&spec, values.each_ref(), kept, &d_out)))
}

/// `kept` is what the CUDA kernel needs of its forward pass: the output, and the softmax's denominators.
fn backward(
    spec: &Attention,
    inputs: [&Value; 3],
    kept: Option<[Value; 2]>,
    d_out: &Value,
) -> Result<[Value; 3]> {
    let device = d_out.device();
    let _timer = device.time(Work::Attention, 5 * product_operations(spec));
    let scratch = || try_map(inputs, |input| Value::scratch(device, input.shape()));
    match (form_for(device, spec), kept) {
        (Backend::Cpu { isa, .. }, _) => {
            let [dq, dk, dv] = scratch()?;
            with_mats([d_out, inputs[0], inputs[1], inputs[2]], |[d_out, q, k, v]| {
                let kernel = |dq: &mut [f32], dk: &mut [f32], dv: &mut [f32]| {
                    let outs = [(dq, q), (dk, k), (dv, v)]
                        .map(|(out, like)| MatMut::new(out, like.rows(), like.cols()));
                    cpu::backward(*isa, spec, outs, d_out, [q, k, v]);
                };
                dq.write(|dq| dk.write(|dk| dv.write(|dv| kernel(dq, dk, dv))))??
            })?;
            Ok([dq, dk, dv])
        }
        (Backend::Gpu(gpu), Some([out, log_sums])) => {
            let ([dq, dk, dv], means) =
                (scratch()?, Value::scratch_as(device, log_sums.shape(), DType::F32)?);
            let (outs, kept) = ([&dq, &dk, &dv, &means], [d_out, &out, &log_sums]);
            gpu.attend_backward(
                spec,
                outs.map(Value::tensor),
                kept.map(Value::tensor),
                inputs.map(Value::tensor),
            )?;
            Ok([dq, dk, dv])
        }
        _ => portable::backward(inputs, d_out, |inputs| reference(spec, inputs)),
    }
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
