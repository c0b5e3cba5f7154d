//! Brings tensors to their place one at a time, so that the full-precision model is never resident.

use candle_core::{DType, Tensor};

use super::Base;
use crate::error::Result;
use crate::files::tensors::TensorFiles;
use crate::kernels::Norm;
use crate::ops::{Format, Normalizer, Place, Value, Weight};
use crate::random::Key;

pub(super) struct Loader<'a> {
    pub base: &'a Base,
    /// Where the next tensors go.
    pub place: Place,
    pub files: &'a TensorFiles,
    /// A hash of all that was read.
    pub fingerprint: Key,
}

impl Loader<'_> {
    fn read(&mut self, name: &str) -> Result<Tensor> {
        let (tensor, hash) = self.files.read_hashed(name)?;
        self.fingerprint = self.fingerprint.with(hash);
        Ok(tensor)
    }

    /// The weight of the module at `path`.
    pub fn matrix(&mut self, path: &str, format: Format) -> Result<Weight> {
        let source = self.read(&format!("{path}.weight"))?;
        Weight::new(&self.place, source, format)
    }

    /// The norm at `path`.
    pub fn norm(&mut self, path: &str) -> Result<Normalizer> {
        let norm = Norm { centred: false, epsilon: self.base.architecture.norm_epsilon };
        Ok(Normalizer { norm, weight: self.vector(&format!("{path}.weight"))?, bias: None })
    }

    /// As [1, length].
    pub fn vector(&mut self, name: &str) -> Result<Value> {
        let values = self.read(name)?.to_dtype(DType::F32)?.to_vec1()?;
        let shape = [1, values.len()];
        Value::from_vec(&self.place, values, shape)
    }
}
