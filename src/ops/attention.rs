//! Attention over segments laid end to end, with no padding.

use candle_core::DType;
use peft_kernels::Attention;
use peft_kernels::cpu::attention as cpu;

use super::device::{Backend, Device};
use super::host::{self, try_map};
use super::profile::Work;
use super::tape::{Tape, Var};
use super::value::{Value, expect_shape};
use crate::backend::calls::{Attend, AttendBackward};
use crate::backend::{Operation, portable};
use crate::error::{Error, Result};

/// What the kernels' backward pass needs of their forward pass.
struct Saved {
    out: Value,
    log_sums: Value,
}

impl Saved {
    fn scratch(spec: &Attention, queries: &Value) -> Result<Self> {
        let [tokens, _] = queries.shape();
        Ok(Self {
            out: Value::scratch(queries.device(), queries.shape())?,
            log_sums: Value::scratch_as(queries.device(), [tokens, spec.heads], DType::F32)?,
        })
    }

    fn call<'a>(&'a self, spec: &'a Attention, [q, k, v]: [&'a Value; 3]) -> Result<Attend<'a>> {
        Ok(Attend {
            spec,
            out: self.out.buffer()?,
            log_sums: self.log_sums.buffer()?,
            q: q.buffer()?,
            k: k.buffer()?,
            v: v.buffer()?,
        })
    }
}

/// `inputs` are the queries, the keys and the values.
pub fn attend<'a>(tape: &mut Tape<'a>, spec: Attention<'a>, inputs: [Var; 3]) -> Result<Var> {
    let values = inputs.each_ref().map(|input| input.value.clone());
    let (out, saved) = forward(&spec, values.each_ref())?;
    Ok(tape.output(inputs.each_ref(), out, move |d_out| backward(&spec, values.each_ref(), saved, &d_out)))
}

fn forward(spec: &Attention, inputs: [&Value; 3]) -> Result<(Value, Option<Saved>)> {
    check_shapes(spec, inputs)?;
    let device = inputs[0].device();
    let _timer = device.time(Work::Attention, 2 * matmul_operations(spec));
    match backend_for(device, spec) {
        Backend::Portable => Ok((host::forward(inputs, |inputs| portable::attention(spec, inputs))?, None)),
        Backend::Cpu { isa, integers } => {
            let saved = Saved::scratch(spec, inputs[0])?;
            host::with_mats(inputs, |[q, k, v]| {
                host::with_outputs(&[&saved.out, &saved.log_sums], |outs| {
                    let [out, log_sums] = host::to_array(outs)?;
                    cpu::forward(*isa, *integers, spec, cpu::Inputs { q, k, v }, out, log_sums);
                    Ok(())
                })
            })?;
            Ok((saved.out.clone(), Some(saved)))
        }
        Backend::Gpu(gpu) => {
            let saved = Saved::scratch(spec, inputs[0])?;
            let _bias = device.charge(bias_bytes(spec))?;
            gpu.attend(saved.call(spec, inputs)?)?;
            Ok((saved.out.clone(), Some(saved)))
        }
    }
}

fn backward(
    spec: &Attention,
    inputs: [&Value; 3],
    saved: Option<Saved>,
    d_out: &Value,
) -> Result<[Value; 3]> {
    let device = d_out.device();
    let _timer = device.time(Work::Attention, 5 * matmul_operations(spec));
    match (backend_for(device, spec), saved) {
        (Backend::Cpu { isa, integers }, Some(saved)) => {
            let [q, k, v] = inputs;
            let gradients = try_map(inputs, |input| Value::scratch(device, input.shape()))?;
            let values = [q, k, v, &saved.out, &saved.log_sums, d_out];
            host::with_mats(values, |[q, k, v, out, log_sums, d_out]| {
                let inputs = cpu::Inputs { q, k, v };
                let outputs = cpu::Outputs { out, log_sums, d_out };
                host::with_outputs(&gradients.each_ref(), |outs| {
                    let [dq, dk, dv] = host::to_array(outs)?;
                    cpu::backward(*isa, *integers, spec, inputs, outputs, cpu::Gradients { dq, dk, dv });
                    Ok(())
                })
            })?;
            Ok(gradients)
        }
        (Backend::Gpu(gpu), Some(saved)) => {
            let [dq, dk, dv] = try_map(inputs, |input| Value::scratch(device, input.shape()))?;
            let scratch = Value::scratch_as(device, saved.log_sums.shape(), DType::F32)?;
            let _bias = device.charge(bias_bytes(spec))?;
            gpu.attend_backward(AttendBackward {
                forward: saved.call(spec, inputs)?,
                d_out: d_out.buffer()?,
                dq: dq.buffer()?,
                dk: dk.buffer()?,
                dv: dv.buffer()?,
                scratch: scratch.buffer()?,
            })?;
            Ok([dq, dk, dv])
        }
        _ => host::backward(inputs, d_out, |inputs| portable::attention(spec, inputs)),
    }
}

/// A GPU holds a copy of the bias while its kernels run.
fn bias_bytes(spec: &Attention) -> usize {
    spec.bias.unwrap_or_default().iter().map(|bias| size_of_val(&bias[..])).sum()
}

fn backend_for<'d>(device: &'d Device, spec: &Attention) -> &'d Backend {
    match device.backend_for(Operation::Attention) {
        Backend::Gpu(gpu) if !gpu.can_attend(spec, device.dtype()) => {
            device.portable_for(Operation::Attention)
        }
        backend => backend,
    }
}

fn check_shapes(spec: &Attention, [q, k, v]: [&Value; 3]) -> Result<()> {
    let [tokens, _] = q.shape();
    let [keys, _] = k.shape();
    expect_shape("attention", q.shape(), [tokens, spec.heads * spec.head_dim])?;
    q.expect_beside("attention", k, [keys, spec.kv_heads * spec.head_dim])?;
    q.expect_beside("attention", v, k.shape())?;

    expect_shape("attention's sinks", [1, spec.sinks.map_or(spec.heads, <[_]>::len)], [1, spec.heads])?;

    let mut covered = 0;
    for (index, segment) in spec.segments.iter().enumerate() {
        let bias_len = spec.heads * segment.queries.len() * segment.context_len();
        let fits = segment.queries.start == covered
            && segment.keys.len() == segment.queries.len()
            && segment.keys.end.max(segment.parent.end) <= keys
            && spec.bias.is_none_or(|bias| bias.get(index).is_some_and(|bias| bias.len() == bias_len));
        if !fits {
            return Err(Error::failure(format!("attention got {segment:?}, which does not fit its inputs")));
        }
        covered = segment.queries.end;
    }
    if covered != tokens || spec.dropout.is_some_and(|dropout| dropout.token_keys.len() < tokens) {
        return Err(Error::failure("attention's segments or dropout keys do not cover its queries"));
    }
    Ok(())
}

/// The operations of one matmul over the scores that are not masked. The forward pass has two such matmuls, and
/// the backward pass five.
fn matmul_operations(spec: &Attention) -> usize {
    let scores = spec.segments.iter().flat_map(|segment| {
        let len = segment.context_len();
        (len - segment.queries.len()..len).map(move |position| spec.visible(position, len).len())
    });
    2 * scores.sum::<usize>() * spec.heads * spec.head_dim
}
