//! A base model's tensors as its files hold them. One that is quantized can be read like any other.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{CpuStorage, DType, Storage, Tensor};
use xxhash_rust::xxh3::Xxh3;

use super::bitsandbytes::{self, CONFIG_KEY, Layer};
use crate::error::{Error, Result};
use crate::files::tensors::{TensorFiles, Tensors};
use crate::model::architecture::Architecture;
use crate::ops::Packed;

const HASHED_ROWS: usize = 1024;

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
    /// The hashes of the tensors that have been read.
    hashes: Arc<Mutex<BTreeMap<String, u64>>>,
}

impl StoredTensors {
    pub(super) fn plain(files: TensorFiles) -> Self {
        Self { files: Arc::new(files), quantized: Arc::default(), hashes: Arc::default() }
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
        Ok(Self { files: Arc::new(files), quantized: Arc::new(quantized), hashes: Arc::default() })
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
        let Some(one) = self.quantized.get(name) else { return Ok(None) };
        let (packed, hash) = one.layer.read(&self.files, name)?;
        self.note_hash(name, hash)?;
        Ok(Some((packed, hash)))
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
        let Some(&[rows, _]) = self.files.shape(name).filter(|_| self.known_hash(name).is_none()) else {
            return Ok(());
        };
        let mut hash = Xxh3::new();
        for some in Vec::from_iter(0..rows as u32).chunks(HASHED_ROWS) {
            let part = self.files.read_rows(name, some)?;
            self.check_finite(name, &part)?;
            with_bytes(&part, |bytes| hash.update(bytes));
        }
        self.note_hash(name, hash.digest())
    }

    fn check_finite(&self, name: &str, values: &Tensor) -> Result<()> {
        if is_finite(values) {
            return Ok(());
        }
        let hint =
            format!("the base model's `{name}` is damaged: get the model again, or redo what wrote it");
        Err(self.files.damaged(name, "it holds a NaN or an infinity").with_hint(hint))
    }

    fn known_hash(&self, name: &str) -> Option<u64> {
        self.hashes.lock().unwrap_or_else(PoisonError::into_inner).get(name).copied()
    }

    fn note_hash(&self, name: &str, hash: u64) -> Result<()> {
        let mut hashes = self.hashes.lock().unwrap_or_else(PoisonError::into_inner);
        if *hashes.entry(name.to_owned()).or_insert(hash) != hash {
            let error = self.files.damaged(name, "it has changed since it was loaded");
            return Err(error.with_hint("leave the base model's files as they are while it is in use"));
        }
        Ok(())
    }
}

/// Runs `read` on the bytes of a whole tensor of floats.
fn with_bytes<T>(tensor: &Tensor, read: impl FnOnce(&[u8]) -> T) -> T {
    let (storage, _) = tensor.storage_and_layout();
    read(match &*storage {
        Storage::Cpu(CpuStorage::BF16(values)) => bytemuck::cast_slice(values),
        Storage::Cpu(CpuStorage::F16(values)) => bytemuck::cast_slice(values),
        Storage::Cpu(CpuStorage::F32(values)) => bytemuck::cast_slice(values),
        _ => &[],
    })
}

/// Whether no element is NaN or infinite. Quantizing would hide such an element, or spread it over its block.
fn is_finite(tensor: &Tensor) -> bool {
    // These are the bits of the exponents of all elements in 16 bytes.
    let exponents = match tensor.dtype() {
        DType::BF16 => u128::MAX / 0xffff * 0x7f80,
        DType::F16 => u128::MAX / 0xffff * 0x7c00,
        _ => u128::MAX / 0xffff_ffff * 0x7f80_0000,
    };
    // Adding 1 to an exponent carries into the sign's bit only if all its bits are set.
    let ones = exponents & !(exponents << 1);
    let signs = exponents + ones;
    with_bytes(tensor, |bytes| {
        let (words, rest) = bytes.as_chunks();
        let mut last = [0; 16];
        last[..rest.len()].copy_from_slice(rest);
        let mut carries = (u128::from_le_bytes(last) & exponents) + ones;
        for word in words {
            carries |= (u128::from_le_bytes(*word) & exponents) + ones;
        }
        carries & signs == 0
    })
}

impl Tensors for StoredTensors {
    fn contains(&self, name: &str) -> bool {
        self.files.contains(name)
    }

    fn read_hashed(&self, name: &str) -> Result<(Tensor, u64)> {
        let Some((packed, hash)) = self.packed(name)? else {
            let (tensor, hash) = self.files.read_hashed(name)?;
            self.check_finite(name, &tensor)?;
            self.note_hash(name, hash)?;
            return Ok((tensor, hash));
        };
        let matrix = packed.expand()?;
        Ok((if self.quantized[name].transposed { matrix.t()?.contiguous()? } else { matrix }, hash))
    }

    /// Embeddings are never quantized.
    fn read_rows(&self, name: &str, rows: &[u32]) -> Result<Tensor> {
        self.files.read_rows(name, rows)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_element_that_is_not_finite_is_found_at_any_place_in_any_type() {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            let tensor = |values: &[f32]| Tensor::new(values, &candle_core::Device::Cpu)?.to_dtype(dtype);
            let finite: Vec<f32> = [65504.0, -65504.0, 0.0, -1e-7].into_iter().cycle().take(19).collect();
            assert!(is_finite(&tensor(&finite).unwrap()));
            for place in 0..finite.len() {
                for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                    let mut values = finite.clone();
                    values[place] = bad;
                    assert!(!is_finite(&tensor(&values).unwrap()), "{dtype:?}: {bad} at {place}");
                }
            }
        }
    }
}
