//! The part of a base's weights that PiSSA and LoftQ move into the adapter when they initialize it.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::{DType, Tensor};

use crate::error::Result;

/// The matrix `scale × B·A` of a layer's initial A and B, on the host.
pub(super) struct InitDelta {
    pub a: Tensor,
    pub b: Tensor,
    pub scale: f32,
}

impl InitDelta {
    pub fn taken_from(&self, weight: &Tensor) -> Result<Tensor> {
        let delta = (&self.b * f64::from(self.scale))?.matmul(&self.a)?;
        Ok((weight.to_dtype(DType::F32)? - delta)?)
    }
}

/// What to subtract from some layers' weights, because the adapter's initial weights hold it instead.
#[derive(Clone, Default)]
pub struct InitDeltas(Arc<BTreeMap<String, InitDelta>>);

impl InitDeltas {
    pub(super) fn new(deltas: BTreeMap<String, InitDelta>) -> Self {
        Self(Arc::new(deltas))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn of(&self, path: &str) -> Option<&InitDelta> {
        self.0.get(path)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&String, &InitDelta)> {
        self.0.iter()
    }

    /// What is left of the linear layer at `path`, whose `weight` is [outputs, inputs].
    pub fn apply(&self, path: &str, weight: Tensor) -> Result<Tensor> {
        match self.of(path) {
            Some(delta) => delta.taken_from(&weight),
            None => Ok(weight),
        }
    }
}
