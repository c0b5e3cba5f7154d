//! The arguments of the kernels that mix tokens without attention. The conventions are those of `calls`.

use peft_kernels::{DeltaRule, SparseRows};

use super::buffer::Buffer;

/// Each row is the bias, plus its entries' rows of `x`. Each of those is multiplied, channel by channel, by the row
/// of `filter` that the entry's tap names.
pub struct Convolve<'a> {
    pub out: &'a Buffer,
    /// It has any number of rows.
    pub x: &'a Buffer,
    pub mixing: &'a SparseRows,
    pub taps: &'a [u32],
    /// The filter and the bias, which is one row, are f32.
    pub filter: &'a Buffer,
    pub bias: Option<&'a Buffer>,
}

/// The inputs of the gated delta rule, or their gradients.
#[derive(Clone, Copy)]
pub struct DeltaInputs<'a> {
    pub q: &'a Buffer,
    pub k: &'a Buffer,
    pub v: &'a Buffer,
    pub a: &'a Buffer,
    pub b: &'a Buffer,
}

pub struct Recur<'a> {
    pub spec: &'a DeltaRule<'a>,
    pub out: &'a Buffer,
    /// In f32. It has a row for each slot, with all heads' states side by side.
    pub states: &'a Buffer,
    pub inputs: DeltaInputs<'a>,
}

pub struct RecurBackward<'a> {
    pub spec: &'a DeltaRule<'a>,
    pub gradients: DeltaInputs<'a>,
    pub d_out: &'a Buffer,
    /// As the forward pass left them.
    pub states: &'a Buffer,
    pub inputs: DeltaInputs<'a>,
    /// Working memory in f32: two of [tokens, value_heads × key_dim], and two with the shape of the values.
    pub key_scratch: [&'a Buffer; 2],
    pub value_scratch: [&'a Buffer; 2],
    /// Zeros with the shape and type of `states`.
    pub d_states: &'a Buffer,
}
