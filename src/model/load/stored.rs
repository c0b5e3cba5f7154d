//! A base model's tensors as its files hold them. One that is quantized can be read like any other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{CpuStorage, DType, Storage, Tensor};
use peft_kernels::quant::ggml;
use safetensors::Dtype;
use xxhash_rust::xxh3::Xxh3;

use super::bitsandbytes::{self, CONFIG_KEY, Layer};
use super::encoding::Encoding;
use super::{fp8, mxfp4};
use crate::error::{Error, Result};
use crate::files::tensors::{TensorFiles, Tensors};
use crate::model::architecture::Architecture;
use crate::model::family::Wrapper;
use crate::ops::{Format, Packed};

const HASHED_ROWS: usize = 1024;

/// A tensor that the files hold in another form than as floats.
struct Encoded {
    form: Form,
    /// The shape of the original.
    shape: Vec<usize>,
}

enum Form {
    /// bitsandbytes turns an original that is `transposed`, which is [inputs, outputs].
    Bitsandbytes {
        layer: Layer,
        transposed: bool,
    },
    Fp8 {
        block: Option<[usize; 2]>,
    },
    Mxfp4,
}

#[derive(Clone)]
pub struct StoredTensors {
    pub(super) files: Arc<TensorFiles>,
    encoded: Arc<BTreeMap<String, Encoded>>,
    /// The names of the tensors that only describe an encoded one.
    parts: Arc<BTreeSet<String>>,
    /// What the files call each tensor that transformers renames as it loads, and names so again as it saves.
    originals: Arc<BTreeMap<String, String>>,
    /// The type to which FP8 and MXFP4 are expanded.
    dtype: DType,
    /// The hashes of the tensors that have been read.
    hashes: Arc<Mutex<BTreeMap<String, u64>>>,
}

impl StoredTensors {
    /// `dtype` is that of the model's other weights.
    pub(super) fn new(
        files: TensorFiles,
        architecture: &Architecture,
        encoding: Encoding,
        dtype: DType,
    ) -> Result<Self> {
        let names = architecture.names;
        let rename = |stored: &str| match architecture.wrapper {
            Some(_) => Wrapper::rename(&names.rename(stored)),
            // A text model may have been cut out of a wrapper.
            None => names.rename(stored).replacen(Wrapper::ROOT, names.root, 1),
        };
        let originals = files.names().map(|stored| (rename(stored), stored.to_owned()));
        let originals = originals.filter(|(name, stored)| name != stored).collect();
        let mut files = files.renamed(rename);
        if architecture.wrapper.is_none() {
            files = files.renamed(|name| names.modernize(name));
        }
        let encoded = find_encoded(&files, architecture, encoding)?;
        let is_part = |name: &&str| match encoding {
            Encoding::Floats => false,
            Encoding::Bitsandbytes(_) => bitsandbytes::is_part(name),
            Encoding::Fp8 { .. } => fp8::is_part(name),
            Encoding::Mxfp4 => name.ends_with(mxfp4::BLOCKS) || name.ends_with(mxfp4::SCALES),
        };
        Ok(Self {
            parts: Arc::new(files.names().filter(is_part).map(str::to_owned).collect()),
            files: Arc::new(files),
            encoded: Arc::new(encoded),
            originals: Arc::new(originals),
            dtype,
            hashes: Arc::default(),
        })
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        let plain = self
            .files
            .names()
            .filter(|name| !self.parts.contains(*name) && !self.encoded.contains_key(*name));
        plain.chain(self.encoded.keys().map(String::as_str))
    }

    /// The name that a tensor has in the files, and so in a merge.
    pub fn original_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.originals.get(name).map_or(name, String::as_str)
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.encoded.get(name).map(|one| &one.shape[..]).or_else(|| self.files.shape(name))
    }

    /// Checks that a tensor is there with the right shape, and returns the type in which it is read.
    pub fn expect(&self, name: &str, shape: &[usize]) -> Result<DType> {
        let Some(one) = self.encoded.get(name) else { return self.files.expect(name, shape) };
        match one.form {
            Form::Bitsandbytes { .. } => self.files.check_shape(name, &one.shape, shape).map(|()| DType::F32),
            Form::Fp8 { .. } => self.files.check_shape(name, &one.shape, shape).map(|()| self.dtype),
            Form::Mxfp4 => self
                .files
                .check_shape(&format!("{name}{}", mxfp4::BLOCKS), &one.shape, shape)
                .map(|()| self.dtype),
        }
    }

    pub fn read(&self, name: &str) -> Result<Tensor> {
        self.read_hashed(name).map(|(tensor, _)| tensor)
    }

    /// A tensor that the model does not use. It may be infinite, as the bounds of a tower's clipping are.
    pub fn read_spare(&self, name: &str) -> Result<Tensor> {
        if self.encoded.contains_key(name) { self.read(name) } else { self.files.read(name) }
    }

    /// The codes and the scales of a matrix that bitsandbytes quantized, and their hash.
    pub(super) fn packed(&self, name: &str) -> Result<Option<(Packed, u64)>> {
        let Some(Encoded { form: Form::Bitsandbytes { layer, .. }, .. }) = self.encoded.get(name) else {
            return Ok(None);
        };
        let (packed, hash) = layer.read(&self.files, name)?;
        self.note_hash(name, hash)?;
        Ok(Some((packed, hash)))
    }

    /// Each expert's matrix of a layer in MXFP4, and their hash. `arrange` orders a matrix's rows.
    pub(super) fn packed_experts(
        &self,
        name: &str,
        arrange: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Option<(Vec<Packed>, u64)>> {
        let Some(Encoded { form: Form::Mxfp4, shape }) = self.encoded.get(name) else { return Ok(None) };
        let (blocks, hash) = mxfp4::read(&self.files, name)?;
        self.note_hash(name, hash)?;
        let pack = |expert: usize| {
            let parts = vec![arrange(&blocks.get(expert)?)?.force_contiguous()?.flatten_all()?];
            Ok(Packed {
                shape: [shape[2], shape[1]],
                format: Format::Ggml(ggml::Type::MXFP4),
                parts,
                nested_offset: 0.0,
            })
        };
        Ok(Some(((0..shape[0]).map(pack).collect::<Result<_>>()?, hash)))
    }

    /// A tensor that is stored as floats, or in FP8.
    fn read_floats(&self, name: &str) -> Result<(Tensor, u64)> {
        let (tensor, hash) = match self.encoded.get(name) {
            Some(Encoded { form: Form::Fp8 { block }, .. }) => {
                let (wide, hash) = fp8::read(&self.files, name, *block)?;
                (wide.to_dtype(self.dtype)?, hash)
            }
            _ => self.files.read_hashed(name)?,
        };
        self.check_finite(name, &tensor)?;
        self.note_hash(name, hash)?;
        Ok((tensor, hash))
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

/// The files tell which tensors are encoded; the config's list of skipped ones does not.
fn find_encoded(
    files: &TensorFiles,
    architecture: &Architecture,
    encoding: Encoding,
) -> Result<BTreeMap<String, Encoded>> {
    let mut encoded = BTreeMap::new();
    for name in files.names() {
        match encoding {
            Encoding::Floats => return Ok(encoded),
            Encoding::Bitsandbytes(_) => {
                let Some(layer) =
                    name.strip_suffix(".weight").map_or(Ok(None), |_| Layer::find(files, name))?
                else {
                    continue;
                };
                let transposed = architecture.names.is_transposed
                    && name.starts_with(&architecture.path(architecture.names.blocks));
                let [outputs, inputs] = layer.shape;
                let shape = if transposed { vec![inputs, outputs] } else { vec![outputs, inputs] };
                encoded.insert(
                    name.to_owned(),
                    Encoded { form: Form::Bitsandbytes { layer, transposed }, shape },
                );
            }
            Encoding::Fp8 { block } if files.holds(name, Dtype::F8_E4M3) => {
                let shape = files.shape(name).unwrap_or_default().to_vec();
                encoded.insert(name.to_owned(), Encoded { form: Form::Fp8 { block }, shape });
            }
            Encoding::Mxfp4 if let Some(layer) = name.strip_suffix(mxfp4::BLOCKS) => {
                let [experts, outputs, inputs] = mxfp4::shape_of(files, layer)?;
                encoded.insert(
                    layer.to_owned(),
                    Encoded { form: Form::Mxfp4, shape: vec![experts, inputs, outputs] },
                );
            }
            _ => {}
        }
    }
    if encoded.is_empty() && !matches!(encoding, Encoding::Floats) {
        let cause =
            format!("the model's config.json has `{CONFIG_KEY}`, but none of its tensors is quantized");
        return Err(Error::input(cause, "remove that entry"));
    }
    Ok(encoded)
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
        self.files.contains(name) || self.encoded.contains_key(name)
    }

    fn read_hashed(&self, name: &str) -> Result<(Tensor, u64)> {
        if let Some((experts, hash)) = self.packed_experts(name, |rows| Ok(rows.clone()))? {
            let expand = |expert: Packed| Ok(expert.expand()?.to_dtype(self.dtype)?.t()?.contiguous()?);
            return Ok((
                Tensor::stack(&experts.into_iter().map(expand).collect::<Result<Vec<_>>>()?, 0)?,
                hash,
            ));
        }
        let Some((packed, hash)) = self.packed(name)? else { return self.read_floats(name) };
        let matrix = packed.expand()?;
        let is_transposed = matches!(self.encoded[name].form, Form::Bitsandbytes { transposed: true, .. });
        Ok((if is_transposed { matrix.t()?.contiguous()? } else { matrix }, hash))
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
