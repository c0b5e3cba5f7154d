//! The gated delta rule over segments laid end to end.

use candle_core::{DType, Tensor};
use peft_kernels::DeltaRule;
use peft_kernels::cpu::delta_rule as cpu;

use super::device::{Backend, Device};
use super::host::{self, to_array, try_map};
use super::profile::Work;
use super::tape::{Tape, Var};
use super::value::Value;
use crate::backend::calls::{DeltaInputs, Recur, RecurBackward};
use crate::backend::{Operation, portable};
use crate::error::Result;

fn states_shape(spec: &DeltaRule) -> [usize; 2] {
    // Memory cannot be empty, so there is a row even where no run forks.
    [spec.runs.slots().max(1), spec.value_heads * spec.state_len()]
}

/// The states before a text's first token.
pub fn empty_states(device: &Device, spec: &DeltaRule) -> Result<Value> {
    Value::zeros(device, states_shape(spec))
}

/// `inputs` are the queries, the keys, the values, `a` and `b`. Runs that continue a text need its `states`, and
/// update them in place.
pub fn delta_rule<'a>(
    tape: &mut Tape<'a>,
    spec: DeltaRule<'a>,
    inputs: [Var; 5],
    states: Option<&Value>,
) -> Result<Var> {
    let values = inputs.each_ref().map(|input| input.value.clone());
    let states = match states {
        Some(states) => states.clone(),
        None => Value::scratch_as(values[0].device(), states_shape(&spec), DType::F32)?,
    };
    let out = forward(&spec, values.each_ref(), &states)?;
    Ok(tape.output(inputs.each_ref(), out, move |d_out| backward(&spec, values.each_ref(), &states, &d_out)))
}

fn check_shapes(spec: &DeltaRule, inputs: [&Value; 5], states: &Value) -> Result<()> {
    let keys = spec.key_heads * spec.key_dim;
    let widths = [keys, keys, spec.value_heads * spec.value_dim, spec.rates.len(), spec.biases.len()];
    for (input, width) in inputs.into_iter().zip(widths) {
        inputs[0].expect_beside("the delta rule", input, [spec.runs.tokens(), width])?;
    }
    inputs[3].expect_beside("the delta rule", inputs[4], [spec.runs.tokens(), spec.value_heads])?;
    inputs[0].expect_beside("the delta rule", states, states_shape(spec))
}

/// The operations of one matmul of every token with a state.
fn state_operations(spec: &DeltaRule) -> usize {
    2 * spec.runs.tokens() * spec.value_heads * spec.state_len()
}

fn buffers_of(values: [&Value; 5]) -> Result<DeltaInputs<'_>> {
    let [q, k, v, a, b] = try_map(values, Value::buffer)?;
    Ok(DeltaInputs { q, k, v, a, b })
}

fn slots_of(states: &Value) -> Result<Vec<Tensor>> {
    let all = states.widened()?;
    (0..states.shape()[0]).map(|slot| Ok(all.get(slot)?.force_contiguous()?)).collect()
}

fn forward(spec: &DeltaRule, inputs: [&Value; 5], states: &Value) -> Result<Value> {
    check_shapes(spec, inputs, states)?;
    let device = states.device();
    let shape = inputs[2].shape();
    let _timer = device.time(Work::Recurrence, 3 * state_operations(spec));
    match device.backend_for(Operation::Recurrence) {
        Backend::Portable => {
            let mut slots = slots_of(states)?;
            let out = host::forward(inputs, |inputs| portable::delta_rule(spec, inputs, &mut slots))?;
            states.assign(&Tensor::stack(&slots, 0)?)?;
            Ok(out)
        }
        Backend::Cpu { isa, .. } => {
            let out = Value::scratch(device, shape)?;
            host::with_mats(inputs, |[q, k, v, a, b]| {
                host::with_outputs(&[&out, states], |outs| {
                    let [out, states] = to_array(outs)?;
                    cpu::forward(*isa, spec, cpu::Inputs { q, k, v, a, b }, out, states);
                    Ok(())
                })
            })?;
            Ok(out)
        }
        Backend::Gpu(gpu) => Value::launched(device, shape, |out| {
            gpu.recur(Recur { spec, out, states: states.buffer()?, inputs: buffers_of(inputs)? })
        }),
    }
}

fn backward(spec: &DeltaRule, inputs: [&Value; 5], states: &Value, d_out: &Value) -> Result<[Value; 5]> {
    let device = d_out.device();
    let empty_gradients = || try_map(inputs, |input| Value::scratch(device, input.shape()));
    let _timer = device.time(Work::Recurrence, 8 * state_operations(spec));
    match device.backend_for(Operation::Recurrence) {
        Backend::Portable => {
            let tensors = try_map(inputs, Value::widened)?;
            let gradients = portable::delta_rule_backward(
                spec,
                tensors.each_ref(),
                &slots_of(states)?,
                &d_out.widened()?,
            )?;
            try_map(to_array(gradients)?, |gradient| Value::activations(device, &gradient))
        }
        Backend::Cpu { isa, .. } => {
            let gradients = empty_gradients()?;
            let [q, k, v, a, b] = inputs;
            host::with_mats([q, k, v, a, b, states, d_out], |[q, k, v, a, b, states, d_out]| {
                host::with_outputs(&gradients.each_ref(), |outs| {
                    let [dq, dk, dv, da, db] = to_array(outs)?;
                    let gradients = cpu::Gradients { dq, dk, dv, da, db };
                    cpu::backward(*isa, spec, cpu::Inputs { q, k, v, a, b }, [states, d_out], gradients);
                    Ok(())
                })
            })?;
            Ok(gradients)
        }
        Backend::Gpu(gpu) => {
            let gradients = empty_gradients()?;
            let scratch = |dim: usize| {
                Value::scratch_as(device, [spec.runs.tokens(), spec.value_heads * dim], DType::F32)
            };
            let key_scratch = try_map([spec.key_dim; 2], scratch)?;
            let value_scratch = try_map([spec.value_dim; 2], scratch)?;
            let d_states = Value::scratch_as(device, states.shape(), DType::F32)?;
            d_states.clear()?;
            gpu.recur_backward(RecurBackward {
                spec,
                gradients: buffers_of(gradients.each_ref())?,
                d_out: d_out.buffer()?,
                states: states.buffer()?,
                inputs: buffers_of(inputs)?,
                key_scratch: try_map(key_scratch.each_ref(), Value::buffer)?,
                value_scratch: try_map(value_scratch.each_ref(), Value::buffer)?,
                d_states: d_states.buffer()?,
            })?;
            Ok(gradients)
        }
    }
}
