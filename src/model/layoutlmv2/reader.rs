//! Reads tensors to the host as f32, and hashes all that it reads.

use candle_core::{DType, Tensor};
use peft_kernels::random::Key;

use crate::error::Result;
use crate::files::tensors::{TensorFiles, Tensors};

pub struct Reader<'a> {
    pub files: &'a TensorFiles,
    pub fingerprint: Key,
}

impl Reader<'_> {
    pub fn read(&mut self, name: &str) -> Result<Tensor> {
        let (tensor, hash) = self.files.read_hashed(name)?;
        self.fingerprint = self.fingerprint.with(hash);
        Ok(tensor.to_dtype(DType::F32)?)
    }

    pub fn weight_and_bias(&mut self, path: &str) -> Result<[Tensor; 2]> {
        Ok([self.read(&format!("{path}.weight"))?, self.read(&format!("{path}.bias"))?])
    }
}
