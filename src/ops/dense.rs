//! A linear layer that is trained whole.

use candle_core::{DType, Device::Cpu, Tensor};

use super::matmul::{Left, Start, accumulate, sum, sum_from};
use super::parameter::Parameter;
use super::tape::{Tape, Var};
use super::value::Value;
use crate::error::Result;

pub struct Dense {
    /// [outputs, inputs]
    pub weight: Parameter,
    /// [1, outputs]
    pub bias: Option<Parameter>,
}

/// `x·Wᵀ + bias`
pub fn dense<'a>(tape: &mut Tape<'a>, x: &Var, layer: &'a Dense) -> Result<Var> {
    let Dense { weight, bias } = layer;
    let bias_row = bias.as_ref().map(|bias| &bias.value);
    let value = sum_from(Start::Zero, bias_row, &[Left::new(&x.value).times_transposed(weight.operand())])?;
    let input = x.clone();
    let [slot] = tape.push([x], true, move |[dy]| {
        accumulate(&weight.gradient, Left::transposed(&dy).times(&input.value))?;
        if let Some(bias) = bias {
            let ones = Value::activations(dy.device(), &Tensor::ones((1, dy.shape()[0]), DType::F32, &Cpu)?)?;
            accumulate(&bias.gradient, Left::new(&ones).times(&dy))?;
        }
        if input.slot.is_none() {
            return Ok([None]);
        }
        Ok([Some(sum(&[Left::new(&dy).times(weight.operand())])?)])
    });
    Ok(Var { value, slot })
}
