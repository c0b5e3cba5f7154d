//! Linear layers with adapters: `y = x·Wᵀ + bias + scale × dropout(x)·Aᵀ·Bᵀ`. `W` gets no gradient.

use peft_kernels::Dropout;

use super::dora::Rescaled;
use super::host::{to_array, try_map};
use super::lora::{Lora, Projection};
use super::matmul::{Left, Start, accumulate, sum, sum_from};
use super::rows::{self, drop_out, subtract};
use super::tape::{Deferred, Tape, Var};
use super::value::Value;
use crate::error::Result;

/// Applies several layers to one input, which is prepared for their matmuls once.
pub fn project<'a, const N: usize>(
    tape: &mut Tape<'a>,
    x: &Var,
    layers: [Projection<'a>; N],
) -> Result<[Var; N]> {
    if let Some(decoding) = tape.decoding {
        return Ok(to_array(decoding.project(&x.value, &layers, None)?)?.map(Var::constant));
    }
    let left = Left::new(&x.value);
    // The adapters without dropout have the same input as the frozen weights.
    let undropped = |layer: &Projection<'a>| layer.lora.filter(|_| layer.dropout.is_none());
    let terms = layers.iter().filter_map(undropped).map(|lora| left.times_transposed(lora.a.operand()));
    let meets_frozen = layers.iter().any(|layer| layer.lora.is_none_or(|lora| lora.magnitude.is_none()));
    let mut reduced = left.thin_matmuls(&Vec::from_iter(terms), meets_frozen)?.into_iter();
    let layers = try_map(layers, |layer| {
        let known = if undropped(&layer).is_some() { reduced.next() } else { None };
        Started::new(layer, &x.value, known)
    })?;
    let values = try_map(layers.each_ref(), |layer| layer.finish(&x.value, &left, None))?;
    let trains = layers.iter().any(|layer| layer.reduced.is_some());
    let input = x.clone();
    let slots: [_; N] = tape.push([x], trains, move |d_outs| Ok([backward(&input, &layers, &d_outs)?]));
    Ok(std::array::from_fn(|index| Var { value: values[index].clone(), slot: slots[index] }))
}

/// `residual + dropout(layer(x))`
pub fn project_onto<'a>(
    tape: &mut Tape<'a>,
    x: &Var,
    layer: Projection<'a>,
    dropout: Option<Dropout<'a>>,
    residual: &Var,
) -> Result<Deferred<'a>> {
    if let Some(decoding) = tape.decoding {
        let [sum] = to_array(decoding.project(&x.value, &[layer], Some(&residual.value))?)?;
        return Ok(Var::constant(sum).into());
    }
    let started = Started::new(layer, &x.value, None)?;
    let layers = [started.clone()];
    let input = x.clone();
    let [slot] = tape.push([x, residual], layer.lora.is_some(), move |[d_sum]| {
        let dx = backward(&input, &layers, &[drop_out(&d_sum, dropout)?])?;
        Ok([dx, Some(d_sum)])
    });
    let x = x.value.clone();
    let residual = residual.value.clone();
    let compute = move || {
        if dropout.is_none() {
            return started.finish(&x, &Left::new(&x), Some(&residual));
        }
        let output = started.finish(&x, &Left::new(&x), None)?;
        rows::add(&drop_out(&output, dropout)?, &residual)
    };
    Ok(Deferred { slot, compute: Box::new(compute) })
}

/// A layer with the one matmul that its backward pass needs: `dropout(x)·Aᵀ`, [tokens, rank].
#[derive(Clone)]
struct Started<'a> {
    layer: Projection<'a>,
    reduced: Option<(&'a Lora, Value)>,
    /// DoRA needs these results too.
    rescaled: Option<Rescaled<'a>>,
}

/// The gradients of a layer's results.
struct Gradients<'a> {
    out: &'a Value,
    /// The gradient of the sum of the base and the adapter. It differs from that of the output only in DoRA.
    adapted: &'a Value,
    reduced: &'a Value,
}

impl<'a> Started<'a> {
    /// `reduced` is given if it is known already.
    fn new(layer: Projection<'a>, x: &Value, reduced: Option<Value>) -> Result<Self> {
        let Some(lora) = layer.lora else { return Ok(Self { layer, reduced: None, rescaled: None }) };
        let dropped = drop_out(x, layer.dropout)?;
        let reduced = match reduced {
            Some(reduced) => reduced,
            None => sum(&[Left::new(&dropped).times_transposed(lora.a.operand())])?,
        };
        let rescaled = Rescaled::new(layer.weight, lora, &dropped, &reduced)?;
        Ok(Self { layer, reduced: Some((lora, reduced)), rescaled })
    }

    /// `left` is `x` as a factor.
    fn finish(&self, x: &Value, left: &Left<'_>, residual: Option<&Value>) -> Result<Value> {
        let Projection { weight, bias, dropout, .. } = self.layer;
        if let Some(rescaled) = &self.rescaled {
            let withheld = match dropout {
                Some(_) => Some(subtract(x, &drop_out(x, dropout)?)?),
                None => None,
            };
            return rescaled.finish(&self.layer, withheld.as_ref(), residual);
        }
        let start = residual.map_or(Start::Zero, Start::Large);
        let base = left.times_transposed(weight);
        let Some((lora, reduced)) = &self.reduced else { return sum_from(start, bias, &[base]) };
        sum_from(
            start,
            bias,
            &[base, Left::new(reduced).times_transposed(lora.b.operand()).scaled(lora.scale)],
        )
    }

    /// The gradient of `x` through the adapter's dropout. The mask comes after the matmuls, which
    /// therefore cannot join those of the other layers.
    fn through_dropout(&self, lora: &Lora, gradients: Gradients) -> Result<Value> {
        let d_reduced = Left::new(gradients.reduced);
        let adapter = d_reduced.times(lora.a.operand());
        let d_dropped = if self.rescaled.is_some() {
            let d_frozen = subtract(gradients.adapted, gradients.out)?;
            sum(&[Left::new(&d_frozen).times(self.layer.weight), adapter])?
        } else {
            sum(&[adapter])?
        };
        drop_out(&d_dropped, self.layer.dropout)
    }
}

/// Adds to the adapters' gradients, and returns that of `x` if it has one.
fn backward(x: &Var, layers: &[Started], d_outs: &[Value]) -> Result<Option<Value>> {
    let mut d_adapted = Vec::new();
    for (started, d_out) in layers.iter().zip(d_outs) {
        d_adapted.push(match &started.rescaled {
            Some(rescaled) => rescaled.backward(d_out)?,
            None => d_out.clone(),
        });
    }

    // The gradient of `x` is the sum of these three parts: through the frozen weights, through the adapters
    // without dropout, and through those with it.
    let mut d_frozen = Vec::new();
    let mut without_dropout = Vec::new();
    let mut with_dropout: Option<Value> = None;

    for ((started, d_out), d_adapted) in layers.iter().zip(d_outs).zip(&d_adapted) {
        let dropout = started.layer.dropout;
        let left = Left::new(d_adapted);
        let Some((lora, reduced)) = &started.reduced else {
            d_frozen.push(left);
            continue;
        };
        // Under dropout, DoRA rescales only what passes the mask.
        let is_frozen_gradient = started.rescaled.is_none() || dropout.is_none();
        let to_reduced = left.times(lora.b.operand()).scaled(lora.scale);
        let [d_reduced] =
            to_array(left.thin_matmuls(&[to_reduced], is_frozen_gradient && x.slot.is_some())?)?;
        d_frozen.push(if is_frozen_gradient { left } else { Left::new(d_out) });
        accumulate(&lora.b.gradient, Left::transposed(d_adapted).times(reduced).scaled(lora.scale))?;
        accumulate(&lora.a.gradient, Left::transposed(&d_reduced).times(&drop_out(&x.value, dropout)?))?;
        if dropout.is_none() {
            without_dropout.push((d_reduced, lora.a.operand()));
        } else if x.slot.is_some() {
            let gradients = Gradients { out: d_out, adapted: d_adapted, reduced: &d_reduced };
            let share = started.through_dropout(lora, gradients)?;
            with_dropout = Some(match with_dropout {
                Some(earlier) => rows::add(&earlier, &share)?,
                None => share,
            });
        }
    }
    if x.slot.is_none() {
        return Ok(None);
    }

    let adapters: Vec<_> = without_dropout.iter().map(|(d_reduced, a)| (Left::new(d_reduced), *a)).collect();
    let mut terms: Vec<_> =
        d_frozen.iter().zip(layers).map(|(d_out, started)| d_out.times(started.layer.weight)).collect();
    terms.extend(adapters.iter().map(|(d_reduced, a)| d_reduced.times(*a)));
    let start = with_dropout.as_ref().map_or(Start::Zero, Start::Small);
    sum_from(start, None, &terms).map(Some)
}
