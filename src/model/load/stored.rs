//! A base model's tensors as its files hold them. One that is quantized can be read like any other.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::{DType, Tensor};

use super::bitsandbytes::{self, CONFIG_KEY, Layer};
use crate::error::{Error, Result};
use crate::files::tensors::{TensorFiles, Tensors};
use crate::model::architecture::Architecture;
use crate::ops::Packed;

struct Quantized {
    layer: Layer,
    /// Whether the original is [inputs, outputs]; bitsandbytes turns it.
    transposed: bool,
    /// The shape of the original.
    shape: [usize; 2],
}

#[derive(Clone)]
pub struct StoredTensors {
    pub(super) files: Arc<TensorFiles>,
    quantized: Arc<BTreeMap<String, Quantized>>,
}

impl StoredTensors {
    pub(super) fn plain(files: TensorFiles) -> Self {
        Self { files: Arc::new(files), quantized: Arc::default() }
    }

    /// The files tell which layers are quantized; the config's list of skipped ones does not.
    pub(super) fn quantized(files: TensorFiles, architecture: &Architecture) -> Result<Self> {
        let modules = architecture.modules();
        let mut quantized = BTreeMap::new();
        for (name, path) in files.names().filter_map(|name| Some((name, name.strip_suffix(".weight")?))) {
            let Some(layer) = Layer::find(&files, name)? else { continue };
            let transposed = modules.iter().any(|module| module.path == path && module.transposed);
            let shape = if transposed { [layer.shape[1], layer.shape[0]] } else { layer.shape };
            quantized.insert(name.to_owned(), Quantized { layer, transposed, shape });
        }
        if quantized.is_empty() {
            let cause =
                format!("the model's config.json has `{CONFIG_KEY}`, but none of its tensors is quantized");
            return Err(Error::input(cause, "remove that entry"));
        }
        Ok(Self { files: Arc::new(files), quantized: Arc::new(quantized) })
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.files.names().filter(|name| self.quantized.is_empty() || !bitsandbytes::is_part(name))
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.quantized.get(name).map(|one| &one.shape[..]).or_else(|| self.files.shape(name))
    }

    /// Checks that a tensor is there with the right shape, and returns the type in which it is read.
    pub fn expect(&self, name: &str, shape: &[usize]) -> Result<DType> {
        match self.quantized.get(name) {
            Some(one) => self.files.check_shape(name, &one.shape, shape).map(|()| DType::F32),
            None => self.files.expect(name, shape),
        }
    }

    pub fn read(&self, name: &str) -> Result<Tensor> {
        self.read_hashed(name).map(|(tensor, _)| tensor)
    }

    /// The codes and the scales of a quantized matrix, and their hash.
    pub(super) fn packed(&self, name: &str) -> Result<Option<(Packed, u64)>> {
        self.quantized.get(name).map(|one| one.layer.read(&self.files, name)).transpose()
    }
}

impl Tensors for StoredTensors {
    fn contains(&self, name: &str) -> bool {
        self.files.contains(name)
    }

    fn read_hashed(&self, name: &str) -> Result<(Tensor, u64)> {
        let Some((packed, hash)) = self.packed(name)? else { return self.files.read_hashed(name) };
        let matrix = packed.expand()?;
        Ok((if self.quantized[name].transposed { matrix.t()?.contiguous()? } else { matrix }, hash))
    }

    /// Embeddings are never quantized.
    fn read_rows(&self, name: &str, rows: &[u32]) -> Result<Tensor> {
        self.files.read_rows(name, rows)
    }
}
