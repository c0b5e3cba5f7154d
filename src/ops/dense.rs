//! A linear layer that is trained whole.

use candle_core::{DType, Device::Cpu, Tensor};

use super::matmul::{Left, accumulate, sum, sum_with_bias};
use super::{Parameter, Tape, Value, Var};
use crate::error::Result;

pub struct Dense {
    /// [outputs, inputs]
    pub weight: Parameter,
    /// [1, outputs]
    pub bias: Option<Parameter>,
}

/// `x·Wᵀ + bias`
pub fn dense<'a>(tape: &mut Tape<'a>, x: &Var, layer: &'a Dense) -> Result<Var> {
    let (Dense { weight, bias }, input) = (layer, x.clone());
    let value = sum_with_bias(
        None,
        bias.as_ref().map(|bias| &bias.value),
        &[Left::new(&x.value).times_transposed(weight.operand())],
    )?;
    let [slot] = tape.push([x], true, move |[dy]| {
        accumulate(&weight.gradient, Left::transposed(&dy).times(&input.value))?;
        if let Some(bias) = bias {
            let ones = Value::activations(dy.device(), &Tensor::ones((1, dy.shape()[0]), DType::F32, &Cpu)?)?;
            accumulate(&bias.gradient, Left::new(&ones).times(&dy))?;
        }
        Ok([input.slot.map(|_| sum(None, &[Left::new(&dy).times(weight.operand())])).transpose()?])
    });
    Ok(Var { value, slot })
}
