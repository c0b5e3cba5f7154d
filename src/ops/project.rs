//! Linear layers with adapters: `y = x·Wᵀ + bias + scale × dropout(x)·Aᵀ·Bᵀ`. `W` gets no gradient.

use candle_core::{DType, Tensor};

use super::dora::{Magnitude, Rescaled};
use super::portable::{self, try_map};
use super::matmul::{Left, accumulate, sum, sum_with_bias};
use super::rowwise::{add_values, drop_out};
use super::{Deferred, Parameter, Tape, Value, Var, Weight};
use crate::error::Result;
use peft_kernels::Dropout;

pub struct Lora {
    /// [rank, inputs]
    pub a: Parameter,
    /// [outputs, rank]
    pub b: Parameter,
    pub scale: f32,
    /// It makes the adapter a DoRA.
    pub magnitude: Option<Magnitude>,
}

impl Lora {
    /// `weight + scale × B·A` in f32, on the host.
    pub fn added_to(&self, weight: &Tensor) -> Result<Tensor> {
        let delta = sum(None, &[Left::new(self.b.operand()).times(self.a.operand()).scaled(self.scale)])?;
        Ok((weight.to_dtype(DType::F32)? + delta.tensor())?)
    }

    /// The one matrix that does what `weight` and the adapter do together.
    pub fn merged_into(&self, weight: &Tensor) -> Result<Tensor> {
        let total = self.added_to(weight)?;
        self.magnitude.iter().try_fold(total, |total, magnitude| magnitude.rescale(&total))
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
    let values = try_map(layers.each_ref(), |layer| layer.finish((&x.value, &left), None))?;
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
    Ok(Deferred { slot, compute: Box::new(move || started.finish((&x, &Left::new(&x)), Some(&residual))) })
}

/// A layer with the one product that its backward pass needs: `dropout(x)·Aᵀ`, [tokens, rank].
#[derive(Clone)]
struct Started<'a> {
    layer: Projection<'a>,
    reduced: Option<(&'a Lora, Value)>,
    /// DoRA needs more.
    rescaled: Option<Rescaled<'a>>,
}

impl<'a> Started<'a> {
    fn new(layer: Projection<'a>, x: &Value) -> Result<Self> {
        let Some(lora) = layer.lora else { return Ok(Self { layer, reduced: None, rescaled: None }) };
        let dropped = drop_out(x, layer.dropout)?;
        let reduced = sum(None, &[Left::new(&dropped).times_transposed(lora.a.operand())])?;
        let rescaled = Rescaled::new(layer.weight, lora, [&dropped, &reduced])?;
        Ok(Self { layer, reduced: Some((lora, reduced)), rescaled })
    }

    fn finish(&self, (x, left): (&Value, &Left<'_>), residual: Option<&Value>) -> Result<Value> {
        if let Some(rescaled) = &self.rescaled {
            let withheld = self.layer.dropout.map(|dropout| subtract(x, &drop_out(x, Some(dropout))?));
            return rescaled.finish(&self.layer, withheld.transpose()?.as_ref(), residual);
        }
        let reduced = self.reduced.as_ref().map(|(lora, reduced)| (lora, Left::new(reduced)));
        let mut terms = vec![left.times_transposed(self.layer.weight)];
        terms.extend(
            reduced.iter().map(|(lora, left)| left.times_transposed(lora.b.operand()).scaled(lora.scale)),
        );
        sum_with_bias(residual, self.layer.bias, &terms)
    }

    /// The gradient of `x` through the adapter's dropout. The mask comes after the products, which
    /// therefore cannot join those of the other layers.
    fn through_dropout(&self, lora: &Lora, [d_out, d_adapted, d_reduced]: [&Value; 3]) -> Result<Value> {
        let d_frozen = self.rescaled.as_ref().map(|_| subtract(d_adapted, d_out)).transpose()?;
        let (d_frozen, d_reduced) = (d_frozen.as_ref().map(Left::new), Left::new(d_reduced));
        let frozen = d_frozen.iter().map(|d_frozen| d_frozen.times(self.layer.weight));
        let terms: Vec<_> = frozen.chain([d_reduced.times(lora.a.operand())]).collect();
        drop_out(&sum(None, &terms)?, self.layer.dropout)
    }
}

fn subtract(a: &Value, b: &Value) -> Result<Value> {
    portable::forward([a, b], |[a, b]| a - b)
}

/// Adds to the adapters' gradients, and returns that of `x` if it has one.
fn backward(x: &Var, layers: &[Started], d_outs: &[Value]) -> Result<Option<Value>> {
    let (mut d_frozen, mut plain) = (d_outs.to_vec(), Vec::new());
    let mut dropped: Option<Value> = None;
    for (started @ Started { layer, reduced, rescaled }, d_out) in layers.iter().zip(&mut d_frozen) {
        let Some((lora, reduced)) = reduced else { continue };
        let d_adapted = rescaled.as_ref().map_or(Ok(d_out.clone()), |rescaled| rescaled.backward(d_out))?;
        accumulate(&lora.b.gradient, Left::transposed(&d_adapted).times(reduced).scaled(lora.scale))?;
        let d_reduced = sum(None, &[Left::new(&d_adapted).times(lora.b.operand()).scaled(lora.scale)])?;
        accumulate(
            &lora.a.gradient,
            Left::transposed(&d_reduced).times(&drop_out(&x.value, layer.dropout)?),
        )?;
        if layer.dropout.is_none() {
            plain.push((d_reduced, lora.a.operand()));
            *d_out = d_adapted;
        } else if x.slot.is_some() {
            let share = started.through_dropout(lora, [d_out, &d_adapted, &d_reduced])?;
            dropped = Some(dropped.map_or(Ok(share.clone()), |earlier| add_values(&earlier, &share))?);
        }
    }
    if x.slot.is_none() {
        return Ok(None);
    }
    let frozen: Vec<_> = d_frozen.iter().map(Left::new).zip(layers).collect();
    let adapted: Vec<_> = plain.iter().map(|(d_reduced, a)| (Left::new(d_reduced), *a)).collect();
    let frozen = frozen.iter().map(|(d_out, started)| d_out.times(started.layer.weight));
    let terms: Vec<_> = frozen.chain(adapted.iter().map(|(d_reduced, a)| d_reduced.times(*a))).collect();
    sum(dropped.as_ref(), &terms).map(Some)
}
