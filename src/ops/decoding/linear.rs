//! Linear layers with adapters, while text is generated.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use candle_core::DType;

use super::matmul::{Layer, multiply};
use crate::error::Result;
use crate::ops::dora::Gains;
use crate::ops::lora::{Lora, Magnitude, Projection};
use crate::ops::value::Value;
use crate::ops::weight::Weight;

/// What generation works out once for its adapters, which may neither change nor move while it lives.
#[derive(Default)]
pub struct Decoding {
    /// DoRA's gains, by the address of their layer's adapter.
    gains: Mutex<HashMap<usize, Gains>>,
}

impl Decoding {
    /// Applies several layers to one input, and adds `residual` to each.
    pub fn project(&self, x: &Value, layers: &[Projection], residual: Option<&Value>) -> Result<Vec<Value>> {
        self.project_as(x.device().dtype(), x, layers, residual)
    }

    /// A language head's logits, before any cap.
    pub fn logits(&self, hidden: &Value, head: Projection) -> Result<Value> {
        // In 16 bits, the likeliest tokens would often tie.
        Ok(self.project_as(DType::F32, hidden, &[head], None)?.remove(0))
    }

    fn project_as(
        &self,
        dtype: DType,
        x: &Value,
        layers: &[Projection],
        residual: Option<&Value>,
    ) -> Result<Vec<Value>> {
        let stored = x.device().dtype();
        let mut sums = Vec::new();
        for layer in layers {
            let sum = Layer { lora: layer.lora, ..Layer::plain(layer.weight) };
            // DoRA adds the bias and the residual after its gains.
            sums.push(if dora_of(layer).is_some() {
                sum
            } else {
                Layer { bias: layer.bias, residual, ..sum }
            });
        }
        let has_dora = layers.iter().any(|layer| dora_of(layer).is_some());
        let mut results = multiply(x, &sums, if has_dora { stored } else { dtype })?;
        for (result, layer) in results.iter_mut().zip(layers) {
            if let Some((lora, magnitude)) = dora_of(layer) {
                *result =
                    self.gains(layer.weight, lora, magnitude)?.scale_columns(result, residual, layer.bias)?;
            }
        }
        Ok(results)
    }

    fn gains(&self, weight: &Weight, lora: &Lora, magnitude: &Magnitude) -> Result<Gains> {
        let known = || self.gains.lock().unwrap_or_else(PoisonError::into_inner);
        let address = std::ptr::from_ref(lora).addr();
        if let Some(gains) = known().get(&address) {
            return Ok(gains.clone());
        }
        let gains = Gains::new(weight, lora, magnitude)?;
        known().insert(address, gains.clone());
        Ok(gains)
    }
}

fn dora_of<'a>(layer: &Projection<'a>) -> Option<(&'a Lora, &'a Magnitude)> {
    layer.lora.and_then(|lora| Some((lora, lora.magnitude.as_ref()?)))
}
