//! A dense MLP's forward pass.

use super::context::{Context, Tokens};
use super::linear::{Linear, project_all, projections, unfused};
use super::reader::BlockReader;
use crate::error::Result;
use crate::model::parts::Mlp;
use crate::ops::{self, Tape, Var};

pub struct MlpLayer {
    pub inputs: Vec<Linear>,
    /// The widths of what `inputs` give, once a fused layer's output is split.
    widths: Vec<usize>,
    pub output: Linear,
}

impl MlpLayer {
    pub fn load(reader: &mut BlockReader, shape: &Mlp) -> Result<Self> {
        Ok(Self {
            inputs: reader.linears(shape.inputs)?,
            widths: shape.input_widths(),
            output: reader.linear(shape.output)?,
        })
    }

    /// Gives the input of its output layer.
    pub fn activate<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        context: &'a Context,
        x: Var,
        tokens: Tokens,
    ) -> Result<Var> {
        let shape = context.architecture;
        let outputs = project_all(tape, &x, &projections(&self.inputs, context, tokens))?;
        drop(x);
        let mut outputs = unfused(tape, outputs, &self.widths)?;
        let gate = outputs.remove(0);
        let activated = ops::activate(tape, shape.activation, gate, outputs.pop())?;
        ops::dropout(
            tape,
            activated,
            context.dropout(shape.dropout.inside_mlp, &self.output.path, "input", tokens),
        )
    }

    pub fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        context: &'a Context,
        x: Var,
        tokens: Tokens,
    ) -> Result<Var> {
        let activated = self.activate(tape, context, x, tokens)?;
        let [output] = ops::project(tape, &activated, [self.output.projection(context, tokens)])?;
        Ok(output)
    }
}
