//! The causal convolution, and the gated delta rule a token at a time.

use std::ops::Range;

use candle_core::{DType, Device::Cpu, Error, Result, Tensor, Var};
use peft_kernels::{DeltaRule, Run, SparseRows};

use super::rows::{rows_of_entries, sigmoid};

/// Autograd recurses through its graph, so it gets this many tokens at a time.
const PIECE: usize = 16;

/// Each entry of `mixing` is multiplied, channel by channel, by the row of `filter` that its tap names.
pub fn convolve(x: &Tensor, mixing: &SparseRows, taps: &[u32], filter: &Tensor) -> Result<Tensor> {
    let rows_of = |matrix: &Tensor, rows: &[u32]| matrix.index_select(&Tensor::new(rows, &Cpu)?, 0);
    let terms = (rows_of(x, &mixing.sources)? * rows_of(filter, taps)?)?;
    Tensor::zeros((mixing.rows(), x.dim(1)?), x.dtype(), &Cpu)?.index_add(
        &rows_of_entries(mixing)?,
        &terms,
        0,
    )
}

/// `log(1 + eˣ)`, which is `x` itself in f32 long before `eˣ` overflows.
fn softplus(x: &Tensor) -> Result<Tensor> {
    x.gt(30.0)?.where_cond(x, &(x.minimum(40.0)?.exp()? + 1.0)?.log()?)
}

/// The outputs of some tokens and the state after them, given that before them, [value heads, key_dim, value_dim].
fn advance(spec: &DeltaRule, [q, k, v, a, b]: [&Tensor; 5], mut state: Tensor) -> Result<(Tensor, Tensor)> {
    let heads = spec.value_heads;
    let tokens = q.dim(0)?;
    let key_head_of = Tensor::from_iter((0..heads).map(|head| (head / spec.group_size()) as u32), &Cpu)?;
    let columns = |x: &Tensor| x.reshape((tokens, (), spec.key_dim, 1))?.index_select(&key_head_of, 1);
    let queries = columns(q)?;
    let keys = columns(k)?;
    let values = v.reshape((tokens, heads, 1, spec.value_dim))?;
    let step_sizes = softplus(&a.broadcast_add(&Tensor::new(spec.biases, &Cpu)?)?)?;
    let alphas = step_sizes.broadcast_mul(&Tensor::new(spec.rates, &Cpu)?)?.neg()?.exp()?;
    let alphas = alphas.reshape((tokens, heads, 1, 1))?;
    let betas = sigmoid(b)?.reshape((tokens, heads, 1, 1))?;

    let mut outputs = Vec::new();
    for token in 0..tokens {
        let key = keys.get(token)?;
        state = state.broadcast_mul(&alphas.get(token)?)?;
        let error = (values.get(token)? - state.broadcast_mul(&key)?.sum_keepdim(1)?)?;
        state = (state + key.broadcast_mul(&error.broadcast_mul(&betas.get(token)?)?)?)?;
        outputs.push(state.broadcast_mul(&queries.get(token)?)?.sum(1)?.reshape((1, ()))?);
    }
    Ok((Tensor::cat(&outputs, 0)?, state))
}

fn rows_of(inputs: [&Tensor; 5], rows: &Range<usize>) -> Result<[Tensor; 5]> {
    let [q, k, v, a, b] = inputs.map(|input| input.narrow(0, rows.start, rows.len()));
    Ok([q?, k?, v?, a?, b?])
}

fn state_in(spec: &DeltaRule, slots: &[Tensor], slot: Option<usize>) -> Result<Tensor> {
    let shape = (spec.value_heads, spec.key_dim, spec.value_dim);
    match slot {
        Some(slot) => slots[slot].reshape(shape),
        None => Tensor::zeros(shape, DType::F32, &Cpu),
    }
}

/// The inputs are the queries, the keys, the values, `a` and `b`. It fills the `slots` that runs end in.
pub fn delta_rule(spec: &DeltaRule, inputs: [&Tensor; 5], slots: &mut [Tensor]) -> Result<Tensor> {
    let mut outputs = Vec::new();
    for Run { rows, from, to } in &spec.runs.runs {
        let (out, state) = advance(spec, rows_of(inputs, rows)?.each_ref(), state_in(spec, slots, *from)?)?;
        outputs.push(out);
        if let Some(slot) = to {
            slots[*slot] = state.flatten_all()?;
        }
    }
    Tensor::cat(&outputs, 0)
}

/// The gradients of the inputs. `slots` are as the forward pass left them.
pub fn delta_rule_backward(
    spec: &DeltaRule,
    inputs: [&Tensor; 5],
    slots: &[Tensor],
    d_out: &Tensor,
) -> Result<Vec<Tensor>> {
    let mut d_slots = slots.iter().map(Tensor::zeros_like).collect::<Result<Vec<_>>>()?;
    let mut backwards: [Vec<Tensor>; 5] = Default::default();
    for Run { rows, from, to } in spec.runs.runs.iter().rev() {
        let mut state = state_in(spec, slots, *from)?;
        let mut pieces = Vec::new();
        for first in rows.clone().step_by(PIECE) {
            let piece = first..rows.end.min(first + PIECE);
            let (_, next) = advance(spec, rows_of(inputs, &piece)?.each_ref(), state.clone())?;
            pieces.push((piece, std::mem::replace(&mut state, next)));
        }
        let mut d_state = state_in(spec, &d_slots, *to)?;
        for (piece, state) in pieces.into_iter().rev() {
            let d_out = d_out.narrow(0, piece.start, piece.len())?;
            let mut gradients = piece_backward(spec, rows_of(inputs, &piece)?, state, [&d_out, &d_state])?;
            d_state = gradients.remove(5);
            for (all, gradient) in backwards.iter_mut().zip(gradients) {
                all.push(gradient);
            }
        }
        if let Some(slot) = from {
            d_slots[*slot] = (&d_slots[*slot] + d_state.flatten_all()?)?;
        }
    }
    backwards.iter().map(|pieces| Tensor::cat(&Vec::from_iter(pieces.iter().rev()), 0)).collect()
}

/// The gradients of the five inputs and of the first state, given those of the outputs and of the last state.
fn piece_backward(
    spec: &DeltaRule,
    inputs: [Tensor; 5],
    state: Tensor,
    [d_out, d_last_state]: [&Tensor; 2],
) -> Result<Vec<Tensor>> {
    let variables = inputs.iter().chain([&state]).map(Var::from_tensor).collect::<Result<Vec<_>>>()?;
    let inputs = std::array::from_fn(|index| variables[index].as_tensor());
    let (out, last_state) = advance(spec, inputs, variables[5].as_tensor().clone())?;
    let gradients = ((out * d_out)?.sum_all()? + (last_state * d_last_state)?.sum_all()?)?.backward()?;
    let gradient_of = |variable: &Var| gradients.get(variable).map(Tensor::detach);
    let found: Option<Vec<_>> = variables.iter().map(gradient_of).collect();
    found.ok_or_else(|| Error::msg("the delta rule's portable form dropped a gradient"))
}
