//! The experts' linear layers, with an adapter for each expert.

use super::grouped::{self, Stack, Term};
use super::routing::Routing;
use crate::error::Result;
use crate::ops::lora::Lora;
use crate::ops::tape::{Tape, Var};
use crate::ops::value::Value;
use crate::ops::weight::Weight;

/// One linear layer of all experts, as one pass uses it.
#[derive(Clone, Copy)]
pub struct ExpertLayer<'a> {
    pub weights: &'a [Weight],
    /// [experts, outputs]
    pub bias: Option<&'a Value>,
    /// The experts' matrices lie one below the other: A is [experts × rank, inputs], and B [experts × outputs, rank].
    pub lora: Option<&'a Lora>,
}

/// `x` has a row for each of the routing's places.
pub fn project_experts<'a>(
    tape: &mut Tape<'a>,
    x: &Var,
    layer: ExpertLayer<'a>,
    routing: &Routing,
) -> Result<Var> {
    let mut terms = vec![Term::transposed(&x.value, Stack::Frozen(layer.weights))];
    let mut reduced = None;
    if let Some(lora) = layer.lora {
        let to_reduced = Term::transposed(&x.value, Stack::Trained(&lora.a.value, 1.0));
        let reduced = reduced.insert(grouped::sum(routing, &[to_reduced], None)?);
        terms.push(Term::transposed(reduced, Stack::Trained(&lora.b.value, lora.scale)));
    }
    let value = grouped::sum(routing, &terms, layer.bias)?;

    // Only an adapter's gradient needs the input.
    let adapted =
        layer.lora.zip(reduced).map(|(lora, reduced)| Adapted { lora, x: x.value.clone(), reduced });
    let has_input_gradient = x.slot.is_some();
    let routing = routing.clone();
    let [slot] = tape.push([x], adapted.is_some(), move |[dy]| {
        let d_reduced = adapted.as_ref().map(|adapted| adapted.add_gradients(&routing, &dy)).transpose()?;
        if !has_input_gradient {
            return Ok([None]);
        }
        let mut terms = vec![Term::straight(&dy, Stack::Frozen(layer.weights))];
        if let Some((lora, d_reduced)) = layer.lora.zip(d_reduced.as_ref()) {
            terms.push(Term::straight(d_reduced, Stack::Trained(&lora.a.value, 1.0)));
        }
        Ok([Some(grouped::sum(&routing, &terms, None)?)])
    });
    Ok(Var { value, slot })
}

struct Adapted<'a> {
    lora: &'a Lora,
    x: Value,
    /// `x·Aᵀ`
    reduced: Value,
}

impl Adapted<'_> {
    /// Returns the gradient of `x·Aᵀ`.
    fn add_gradients(&self, routing: &Routing, dy: &Value) -> Result<Value> {
        let Lora { a, b, scale, .. } = self.lora;
        let d_reduced = grouped::sum(routing, &[Term::straight(dy, Stack::Trained(&b.value, *scale))], None)?;
        grouped::accumulate(routing, &b.gradient, [dy, &self.reduced], *scale)?;
        grouped::accumulate(routing, &a.gradient, [&d_reduced, &self.x], 1.0)?;
        Ok(d_reduced)
    }
}
