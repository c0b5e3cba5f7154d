//! A block like Llama's on a GPU, in few launches: all of it but attention itself.
//!
//! Layers that have one input share their matmuls with each other and with their adapters, as `group` shows. It
//! computes what the separate operations do, and `check` holds it to their portable forms.

mod group;
mod rows;
mod weights;

use std::sync::Arc;

use peft_kernels::Activation;

use self::group::{Group, Lengths, can_join};
pub use self::group::{is_aligned_for_joining, spare_columns};
pub use self::rows::Heads;
use self::rows::RowKernels;
use self::weights::{Groups, Weights};
use super::layers::Normalizer;
use super::lora::Projection;
use super::tape::{Deferred, Tape, Var};
use crate::error::Result;

/// A block that has a norm before each of its two branches, RoPE, and a gated MLP.
pub struct BlockLayers<'a> {
    pub attention_norm: &'a Normalizer,
    /// Side by side, their outputs are the queries, the keys and the values.
    pub attention_inputs: Vec<Projection<'a>>,
    pub heads: Heads<'a>,
    pub attention_output: Projection<'a>,
    pub mlp_norm: &'a Normalizer,
    /// Side by side, their outputs are the gate and `up`.
    pub mlp_inputs: Vec<Projection<'a>>,
    pub activation: Activation,
    pub mlp_output: Projection<'a>,
}

impl BlockLayers<'_> {
    fn suit_joining(&self, tokens: usize) -> bool {
        let outputs = [self.attention_output, self.mlp_output];
        let groups = [&self.attention_inputs[..], &outputs[..1], &self.mlp_inputs[..], &outputs[1..]];
        let [hidden, intermediate] = self.mlp_output.weight.shape();
        let mlp_channels: usize = self.mlp_inputs.iter().map(|layer| layer.weight.shape()[0]).sum();
        // Joining copies a dense weight. That moves fewer bytes than it saves only if there are more tokens than
        // the weight has inputs.
        let is_worth_it =
            tokens >= hidden || !groups.into_iter().flatten().any(|layer| layer.weight.is_dense());
        is_worth_it
            && groups.into_iter().all(can_join)
            && self.heads.can_join()
            && mlp_channels == 2 * intermediate
    }
}

/// One forward pass through a block. Its three parts run once each, in order, on one tape.
pub struct JoinedBlock<'a> {
    weights: Arc<Weights<'a>>,
    rows: RowKernels<'a>,
    attention_norm: &'a Normalizer,
    heads: Heads<'a>,
    mlp_norm: &'a Normalizer,
    activation: Activation,
}

impl<'a> JoinedBlock<'a> {
    /// It is `None` where the layers must run separately, or are faster so.
    pub fn new(tape: &mut Tape<'a>, layers: BlockLayers<'a>, tokens: usize) -> Result<Option<Self>> {
        let device = layers.mlp_output.weight.device();
        let Some(gpu) = device.gpu_for_joining() else { return Ok(None) };
        if tape.decoding.is_some() || !layers.suit_joining(tokens) {
            return Ok(None);
        }
        let BlockLayers { attention_norm, heads, mlp_norm, activation, .. } = layers;
        let [hidden, intermediate] = layers.mlp_output.weight.shape();
        let mut lengths = Lengths::default();
        let mut group = |layers, inputs| Group::new(gpu, device, layers, inputs, &mut lengths);
        let groups = Groups {
            attention_inputs: group(layers.attention_inputs, hidden)?,
            attention_output: group(vec![layers.attention_output], heads.query_channels)?,
            mlp_inputs: group(layers.mlp_inputs, hidden)?,
            mlp_output: group(vec![layers.mlp_output], intermediate)?,
        };
        let weights = Arc::new(Weights::new(gpu, device, groups, lengths));
        // The block's first step is the last of its backward pass.
        let shared = weights.clone();
        tape.push([], weights.groups.are_trained(), move |[]| shared.add_gradients().map(|()| []));
        Ok(Some(Self { weights, rows: RowKernels(gpu), attention_norm, heads, mlp_norm, activation }))
    }

    /// Gives the queries, the keys and the values, and then `x` again as the residual. The residual's gradient thus
    /// comes back here, where the norm's kernel adds it.
    pub fn before_attention(&self, tape: &mut Tape<'a>, x: Var) -> Result<([Var; 3], Var)> {
        let Self { rows, attention_norm: norm, heads, .. } = *self;
        let group = &self.weights.groups.attention_inputs;
        x.value.expect_beside("a joined block", &norm.weight, [1, group.inputs])?;
        let assembled = self.weights.assembled()?;
        let normed = rows.normalize(norm, &x.value, group.wide_inputs())?;
        group.reduce(&assembled, &normed)?;
        let joined = group.outputs_of(&assembled, &normed, None)?;
        let [q, k, v] = rows.split_heads(&heads, &joined)?;

        let joined = heads.norms.map(|_| joined);
        let weights = self.weights.clone();
        let input = x.clone();
        let [q_slot, k_slot, v_slot, slot] =
            tape.push([&x], group.is_trained(), move |[dq, dk, dv, d_residual]| {
                let group = &weights.groups.attention_inputs;
                let d_joined =
                    rows.split_heads_backward(&heads, joined, [dq, dk, dv], group.wide_outputs())?;
                weights.adapter_gradients(group, &normed, &d_joined)?;
                if input.slot.is_none() {
                    return Ok([None]);
                }
                let d_normed = group.input_gradient(&weights.assembled()?, &d_joined)?;
                Ok([Some(rows.normalize_backward(norm, &input.value, &d_normed, &d_residual)?)])
            });
        let projected =
            [Var { value: q, slot: q_slot }, Var { value: k, slot: k_slot }, Var { value: v, slot: v_slot }];
        Ok((projected, Var { value: x.value, slot }))
    }

    /// `residual + output(attended)`
    pub fn after_attention(&self, tape: &mut Tape<'a>, attended: Var, residual: Var) -> Result<Var> {
        let group = &self.weights.groups.attention_output;
        let [tokens, _] = residual.value.shape();
        let shape = [tokens, group.outputs];
        residual.value.expect_beside("a joined block", &attended.value, [tokens, group.inputs])?;
        self.mlp_norm.weight.expect_beside("a joined block", &residual.value, shape)?;
        let assembled = self.weights.assembled()?;
        let wide = group.widen(&attended.value)?;
        group.reduce(&assembled, &wide)?;
        let value = group.outputs_of(&assembled, &wide, Some(&residual.value))?;

        let weights = self.weights.clone();
        let needs_gradient = attended.slot.is_some();
        let [slot] = tape.push([&attended, &residual], group.is_trained(), move |[d_sum]| {
            let group = &weights.groups.attention_output;
            wide.expect_beside("a backward pass", &d_sum, shape)?;
            let d_wide = group.widen(&d_sum)?;
            weights.adapter_gradients(group, &wide, &d_wide)?;
            if !needs_gradient {
                return Ok([None, Some(d_sum)]);
            }
            Ok([Some(group.input_gradient(&weights.assembled()?, &d_wide)?), Some(d_sum)])
        });
        Ok(Var { value, slot })
    }

    /// `x + mlp(norm(x))`
    ///
    /// A block that is recomputed never asks for this result, and its backward pass follows at once, with the weights
    /// still expanded. Any other block asks, and gives up the weights then, because later blocks run first.
    pub fn mlp(self, tape: &mut Tape<'a>, x: Var) -> Result<Deferred<'a>> {
        let Self { rows, mlp_norm: norm, activation, .. } = self;
        let Groups { mlp_inputs: up, mlp_output: down, .. } = &self.weights.groups;
        x.value.expect_beside("a joined block", &norm.weight, [1, up.inputs])?;
        let assembled = self.weights.assembled()?;
        let normed = rows.normalize(norm, &x.value, up.wide_inputs())?;
        up.reduce(&assembled, &normed)?;
        let joined = up.outputs_of(&assembled, &normed, None)?;
        let activated = rows.activate(activation, &joined, down.wide_inputs())?;
        down.reduce(&assembled, &activated)?;

        let weights = self.weights.clone();
        let input = x.clone();
        let inner = activated.clone();
        let [slot] = tape.push([&x], up.is_trained() || down.is_trained(), move |[d_sum]| {
            let Groups { mlp_inputs: up, mlp_output: down, .. } = &weights.groups;
            input.value.expect_beside("a backward pass", &d_sum, input.value.shape())?;
            let assembled = weights.assembled()?;
            let d_wide = down.widen(&d_sum)?;
            weights.adapter_gradients(down, &inner, &d_wide)?;
            if input.slot.is_none() && !up.is_trained() {
                return Ok([None]);
            }
            // The MLP's matrices are a block's largest, so each is freed as early as it can be.
            drop(inner);
            let d_inner = down.input_gradient(&assembled, &d_wide)?;
            drop(d_wide);
            let d_joined = rows.activate_backward(activation, joined, d_inner, up.wide_outputs())?;
            weights.adapter_gradients(up, &normed, &d_joined)?;
            if input.slot.is_none() {
                return Ok([None]);
            }
            let d_normed = up.input_gradient(&assembled, &d_joined)?;
            Ok([Some(rows.normalize_backward(norm, &input.value, &d_normed, &d_sum)?)])
        });

        let weights = self.weights;
        let compute = move || {
            weights.release();
            weights.groups.mlp_output.outputs_of(&assembled, &activated, Some(&x.value))
        };
        Ok(Deferred { slot, compute: Box::new(compute) })
    }
}
