//! The short convolution's forward pass. Its cache is the last few rows of the filter's input.

use peft_kernels::{Activation, Segment};

use super::context::{Context, Tokens};
use super::linear::Linear;
use super::reader::BlockReader;
use crate::error::Result;
use crate::model::parts::ShortConvolution;
use crate::ops::{self, Convolution, Tape, Value, Var};

pub struct ConvolutionLayer {
    block: usize,
    input: Linear,
    filter: Convolution,
    pub output: Linear,
}

impl ConvolutionLayer {
    pub fn load(reader: &mut BlockReader, shape: &ShortConvolution) -> Result<Self> {
        Ok(Self {
            block: reader.index,
            input: reader.linear(ShortConvolution::INPUT)?,
            filter: reader.convolution(ShortConvolution::FILTER, shape.has_bias)?,
            output: reader.linear(ShortConvolution::OUTPUT)?,
        })
    }

    /// Gives the input of its output layer.
    pub fn mix<'a>(&'a self, tape: &mut Tape<'a>, context: &'a Context, x: Var) -> Result<Var> {
        let [fused] = ops::project(tape, &x, [self.input.projection(context, Tokens::All)])?;
        let [input_gate, output_gate, values] =
            ops::split_columns(tape, &fused, [context.architecture.hidden; 3])?;
        drop(fused);
        let gated = ops::activate(tape, Activation::Identity, input_gate, Some(values))?;
        let convolved = match context.cache {
            Some(cache) => {
                Var::constant(cache.continue_each(self.block, &context.input.segments, |rows, kept| {
                    let (convolved, tail) = continued(&self.filter, kept.pop(), gated.value.rows_in(rows)?)?;
                    kept.push(tail);
                    Ok(convolved.value)
                })?)
            }
            None => ops::convolve(tape, &gated, &self.filter, &context.input.segments)?,
        };
        ops::activate(tape, Activation::Identity, output_gate, Some(convolved))
    }
}

/// Convolves the `new` rows of a text whose last rows were `tail`. It also returns the text's new tail.
pub fn continued(filter: &Convolution, tail: Option<Value>, new: Value) -> Result<(Var, Value)> {
    let [count, _] = new.shape();
    let all = match tail {
        Some(tail) => Value::concatenated(&[&tail, &new])?,
        None => new,
    };
    let [rows, _] = all.shape();
    let segments = [Segment { queries: 0..count, keys: rows - count..rows, parent: 0..rows - count }];
    let convolved =
        Tape::run(all.clone(), |tape, all| Ok(ops::convolve(tape, &all, filter, &segments)?.into()))?;
    let [taps, _] = filter.filter.shape();
    let last_rows = Vec::from_iter(rows.saturating_sub(taps) as u32..rows as u32);
    let tail = Tape::run(all, |tape, all| Ok(ops::select_rows(tape, &all, &last_rows)?.into()))?;
    Ok((Var::constant(convolved), tail))
}
