//! A base model's tensors, each of which is checked and hashed as it is read.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{DType, Tensor};

use crate::error::Result;
use crate::files::tensors::Tensors;
use crate::model::source::Source;
use crate::ops::Packed;

#[derive(Clone)]
pub struct StoredTensors {
    source: Arc<dyn Source>,
    /// The hashes of the tensors that have been read.
    hashes: Arc<Mutex<BTreeMap<String, u64>>>,
}

impl StoredTensors {
    pub(super) fn new(source: Arc<dyn Source>) -> Self {
        Self { source, hashes: Arc::default() }
    }

    pub(super) fn names(&self) -> Vec<&str> {
        self.source.names()
    }

    /// The name that a tensor has in the files, and so in a merge.
    pub fn original_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.source.original_name(name)
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.source.shape(name)
    }

    /// Checks that a tensor is there with the right shape, and returns the type in which it is read.
    pub fn expect(&self, name: &str, shape: &[usize]) -> Result<DType> {
        self.source.expect(name, shape)
    }

    pub fn read(&self, name: &str) -> Result<Tensor> {
        self.read_hashed(name).map(|(tensor, _)| tensor)
    }

    /// A tensor that the model does not use. It may be infinite, as the bounds of a tower's clipping are.
    pub fn read_spare(&self, name: &str) -> Result<Tensor> {
        self.source.read_hashed(name).map(|(tensor, _)| tensor)
    }

    /// A quantized matrix as it is stored, or that of each expert, and their hash.
    pub(super) fn packed(&self, name: &str) -> Result<Option<(Vec<Packed>, u64)>> {
        let packed = self.source.packed(name)?;
        if let Some((_, hash)) = packed {
            self.note_hash(name, hash)?;
        }
        Ok(packed)
    }

    /// The hash that a tensor had when it was first read. One that has not been read is read now.
    pub(super) fn hash_of(&self, name: &str) -> Result<u64> {
        if let Some(hash) = self.known_hash(name) {
            return Ok(hash);
        }
        match self.packed(name)? {
            Some((_, hash)) => Ok(hash),
            None => Ok(self.read_hashed(name)?.1),
        }
    }

    /// Hashes a table that may stay on disk, a few rows at a time, unless it has been read.
    pub(super) fn hash_table(&self, name: &str) -> Result<()> {
        if self.known_hash(name).is_some() || !matches!(self.shape(name), Some([_, _])) {
            return Ok(());
        }
        self.note_hash(name, self.source.hash_table(name)?)
    }

    fn known_hash(&self, name: &str) -> Option<u64> {
        self.hashes.lock().unwrap_or_else(PoisonError::into_inner).get(name).copied()
    }

    fn note_hash(&self, name: &str, hash: u64) -> Result<()> {
        let mut hashes = self.hashes.lock().unwrap_or_else(PoisonError::into_inner);
        if *hashes.entry(name.to_owned()).or_insert(hash) != hash {
            let error = self.source.damaged(name, "it has changed since it was loaded");
            return Err(error.with_hint("leave the base model's files as they are while it is in use"));
        }
        Ok(())
    }
}

impl Tensors for StoredTensors {
    fn contains(&self, name: &str) -> bool {
        self.source.contains(name)
    }

    fn read_hashed(&self, name: &str) -> Result<(Tensor, u64)> {
        let (tensor, hash) = self.source.read_hashed(name)?;
        self.source.check_finite(name, &tensor)?;
        self.note_hash(name, hash)?;
        Ok((tensor, hash))
    }

    fn read_rows(&self, name: &str, rows: &[u32]) -> Result<Tensor> {
        self.source.read_rows(name, rows)
    }
}
