//! Linear layers with adapters: `y = x·Wᵀ + bias + scale × dropout(x)·Aᵀ·Bᵀ`. `W` gets no gradient.

use super::portable::try_map;
use super::product::{Left, accumulate, sum, sum_with_bias};
use super::rowwise::{add_values, drop_out};
use super::{Deferred, Parameter, Tape, Value, Var, Weight};
use crate::error::Result;
use crate::kernels::Dropout;

pub struct Lora {
    /// [rank, inputs]
    pub a: Parameter,
    /// [outputs, rank]
    pub b: Parameter,
    pub scale: f32,
}

impl Lora {
    /// What it adds to its layer's weight: `scale × B·A`.
    pub fn delta(&self) -> Result<Value> {
        sum(None, &[Left::new(self.b.operand()).times(self.a.operand()).scaled(self.scale)])
    }
}

/// A linear layer, as one pass uses it.
#[derive(Clone, Copy)]
pub struct Projection<'a> {
    pub weight: &'a Weight,
    /// [1, outputs]
    pub bias: Option<&'a Value>,
    pub lora: Option<&'a Lora>,
    /// On the adapter's input.
    pub dropout: Option<Dropout<'a>>,
}

/// Applies several layers to one input, which is prepared for their products once.
pub fn project<'a, const N: usize>(
    tape: &mut Tape<'a>,
    x: &Var,
    layers: [Projection<'a>; N],
) -> Result<[Var; N]> {
    let layers = try_map(layers, |layer| Started::new(layer, &x.value))?;
    let left = Left::new(&x.value);
    let values = try_map(layers.each_ref(), |layer| layer.finish(&left, None))?;
    let (trains, input) = (layers.iter().any(|layer| layer.reduced.is_some()), x.clone());
    let slots: [_; N] = tape.push([x], trains, move |d_outs| Ok([backward(&input, &layers, &d_outs)?]));
    Ok(std::array::from_fn(|index| Var { value: values[index].clone(), slot: slots[index] }))
}

/// `residual + layer(x)`
pub fn project_onto<'a>(
    tape: &mut Tape<'a>,
    x: &Var,
    layer: Projection<'a>,
    residual: &Var,
) -> Result<Deferred<'a>> {
    let started = Started::new(layer, &x.value)?;
    let (layers, input) = ([started.clone()], x.clone());
    let [slot] = tape.push([x, residual], layer.lora.is_some(), move |d_out| {
        let dx = backward(&input, &layers, &d_out)?;
        let [d_residual] = d_out;
        Ok([dx, Some(d_residual)])
    });
    let (x, residual) = (x.value.clone(), residual.value.clone());
    Ok(Deferred { slot, compute: Box::new(move || started.finish(&Left::new(&x), Some(&residual))) })
}

/// A layer with the one product that its backward pass needs: `dropout(x)·Aᵀ`, [tokens, rank].
#[derive(Clone)]
struct Started<'a> {
    layer: Projection<'a>,
    reduced: Option<(&'a Lora, Value)>,
}

impl<'a> Started<'a> {
    fn new(layer: Projection<'a>, x: &Value) -> Result<Self> {
        let Some(lora) = layer.lora else { return Ok(Self { layer, reduced: None }) };
        let reduced =
            sum(None, &[Left::new(&drop_out(x, layer.dropout)?).times_transposed(lora.a.operand())])?;
        Ok(Self { layer, reduced: Some((lora, reduced)) })
    }

    fn finish(&self, left: &Left<'_>, residual: Option<&Value>) -> Result<Value> {
        let reduced = self.reduced.as_ref().map(|(lora, reduced)| (lora, Left::new(reduced)));
        let mut terms = vec![left.times_transposed(self.layer.weight)];
        terms.extend(
            reduced.iter().map(|(lora, left)| left.times_transposed(lora.b.operand()).scaled(lora.scale)),
        );
        sum_with_bias(residual, self.layer.bias, &terms)
    }
}

/// Adds to the adapters' gradients, and returns that of `x` if it has one.
fn backward(x: &Var, layers: &[Started], d_outs: &[Value]) -> Result<Option<Value>> {
    let mut plain = Vec::new();
    let mut dropped: Option<Value> = None;
    for (Started { layer, reduced }, d_out) in layers.iter().zip(d_outs) {
        let Some((lora, reduced)) = reduced else { continue };
        accumulate(&lora.b.gradient, Left::transposed(d_out).times(reduced).scaled(lora.scale))?;
        let d_reduced = sum(None, &[Left::new(d_out).times(lora.b.operand()).scaled(lora.scale)])?;
        accumulate(
            &lora.a.gradient,
            Left::transposed(&d_reduced).times(&drop_out(&x.value, layer.dropout)?),
        )?;
        if layer.dropout.is_none() {
            plain.push((d_reduced, lora.a.operand()));
        } else if x.slot.is_some() {
            // The mask comes after the product, which therefore cannot join the sum below.
            let share =
                drop_out(&sum(None, &[Left::new(&d_reduced).times(lora.a.operand())])?, layer.dropout)?;
            dropped = Some(dropped.map_or(Ok(share.clone()), |earlier| add_values(&earlier, &share))?);
        }
    }
    if x.slot.is_none() {
        return Ok(None);
    }
    let frozen: Vec<_> = d_outs.iter().map(Left::new).zip(layers).collect();
    let adapted: Vec<_> = plain.iter().map(|(d_reduced, a)| (Left::new(d_reduced), *a)).collect();
    let frozen = frozen.iter().map(|(d_out, started)| d_out.times(started.layer.weight));
    let terms: Vec<_> = frozen.chain(adapted.iter().map(|(d_reduced, a)| d_reduced.times(*a))).collect();
    sum(dropped.as_ref(), &terms).map(Some)
}
