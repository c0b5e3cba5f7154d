//! The tensors of a transformers model's files: floats, or in one of that library's quantized forms.

use std::collections::{BTreeMap, BTreeSet};

use candle_core::{DType, Tensor};
use peft_kernels::quant::ggml;
use safetensors::Dtype;
use xxhash_rust::xxh3::Xxh3;

use super::bitsandbytes::{self, CONFIG_KEY, Layer};
use super::encoding::Encoding;
use super::{fp8, mxfp4};
use crate::adapter::Experts;
use crate::error::{Error, Result};
use crate::files::tensors::{TensorFiles, Tensors};
use crate::model::architecture::Architecture;
use crate::model::family::Wrapper;
use crate::model::source::{Source, with_bytes};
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
    Mxfp4(Experts),
}

pub struct Shards {
    pub files: TensorFiles,
    encoded: BTreeMap<String, Encoded>,
    /// The names of the tensors that only describe an encoded one.
    parts: BTreeSet<String>,
    /// What the files call each tensor that transformers renames as it loads, and names so again as it saves.
    originals: BTreeMap<String, String>,
    /// The type to which FP8 and MXFP4 are expanded.
    dtype: DType,
}

impl Shards {
    /// `dtype` is that of the model's other weights.
    pub fn new(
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
        if architecture.root().is_empty() {
            files = files.renamed(|name| name.strip_prefix(names.root).unwrap_or(name).to_owned());
        }
        let encoded = find_encoded(&files, architecture, encoding)?;
        let is_part = |name: &&str| match encoding {
            Encoding::Floats | Encoding::Gguf => false,
            Encoding::Bitsandbytes(_) => bitsandbytes::is_part(name),
            Encoding::Fp8 { .. } => fp8::is_part(name),
            Encoding::Mxfp4 => name.ends_with(mxfp4::BLOCKS) || name.ends_with(mxfp4::SCALES),
        };
        let parts = files.names().filter(is_part).map(str::to_owned).collect();
        Ok(Self { files, encoded, parts, originals, dtype })
    }
}

impl Source for Shards {
    fn names(&self) -> Vec<&str> {
        let is_plain = |name: &&str| !self.parts.contains(*name) && !self.encoded.contains_key(*name);
        self.files.names().filter(is_plain).chain(self.encoded.keys().map(String::as_str)).collect()
    }

    fn shape(&self, name: &str) -> Option<&[usize]> {
        self.encoded.get(name).map(|one| &one.shape[..]).or_else(|| self.files.shape(name))
    }

    fn expect(&self, name: &str, shape: &[usize]) -> Result<DType> {
        let Some(one) = self.encoded.get(name) else { return self.files.expect(name, shape) };
        match one.form {
            Form::Bitsandbytes { .. } => self.files.check_shape(name, &one.shape, shape).map(|()| DType::F32),
            Form::Fp8 { .. } => self.files.check_shape(name, &one.shape, shape).map(|()| self.dtype),
            Form::Mxfp4(_) => self
                .files
                .check_shape(&format!("{name}{}", mxfp4::BLOCKS), &one.shape, shape)
                .map(|()| self.dtype),
        }
    }

    fn original_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.originals.get(name).map_or(name, String::as_str)
    }

    fn packed(&self, name: &str) -> Result<Option<(Vec<Packed>, u64)>> {
        match self.encoded.get(name) {
            Some(Encoded { form: Form::Bitsandbytes { layer, .. }, .. }) => {
                let (packed, hash) = layer.read(&self.files, name)?;
                Ok(Some((vec![packed], hash)))
            }
            Some(Encoded { form: Form::Mxfp4(experts), shape }) => {
                let (blocks, hash) = mxfp4::read(&self.files, name)?;
                let format = Format::Ggml(ggml::Type::MXFP4);
                let pack = |expert: usize| {
                    let rows = experts.deinterleave(&blocks.get(expert)?)?;
                    let parts = vec![rows.force_contiguous()?.flatten_all()?];
                    Ok(Packed { shape: [shape[2], shape[1]], format, parts, nested_offset: 0.0 })
                };
                Ok(Some(((0..shape[0]).map(pack).collect::<Result<_>>()?, hash)))
            }
            _ => Ok(None),
        }
    }

    fn hash_table(&self, name: &str) -> Result<u64> {
        let rows = self.files.shape(name).map_or(0, |shape| shape[0]);
        let mut hash = Xxh3::new();
        for some in Vec::from_iter(0..rows as u32).chunks(HASHED_ROWS) {
            let part = self.files.read_rows(name, some)?;
            self.check_finite(name, &part)?;
            with_bytes(&part, |bytes| hash.update(bytes));
        }
        Ok(hash.digest())
    }

    fn damaged(&self, name: &str, cause: &str) -> Error {
        self.files.damaged(name, cause)
    }
}

impl Tensors for Shards {
    fn contains(&self, name: &str) -> bool {
        self.files.contains(name) || self.encoded.contains_key(name)
    }

    fn read_hashed(&self, name: &str) -> Result<(Tensor, u64)> {
        let Some(Encoded { form, .. }) = self.encoded.get(name) else { return self.files.read_hashed(name) };
        if let Form::Fp8 { block } = form {
            let (wide, hash) = fp8::read(&self.files, name, *block)?;
            return Ok((wide.to_dtype(self.dtype)?, hash));
        }
        let (packed, hash) = self.packed(name)?.unwrap_or_default();
        let mut matrices = Vec::new();
        for matrix in packed {
            let matrix = matrix.expand()?;
            matrices.push(match form {
                Form::Mxfp4(experts) => {
                    experts.interleave(&matrix.to_dtype(self.dtype)?)?.t()?.contiguous()?
                }
                Form::Bitsandbytes { transposed: true, .. } => matrix.t()?.contiguous()?,
                _ => matrix,
            });
        }
        let is_stacked = matches!(form, Form::Mxfp4(_));
        Ok((if is_stacked { Tensor::stack(&matrices, 0)? } else { matrices.swap_remove(0) }, hash))
    }

    /// Embeddings are never quantized.
    fn read_rows(&self, name: &str, rows: &[u32]) -> Result<Tensor> {
        self.files.read_rows(name, rows)
    }
}

/// The files tell which tensors are encoded; the config's list of skipped ones does not.
fn find_encoded(
    files: &TensorFiles,
    architecture: &Architecture,
    encoding: Encoding,
) -> Result<BTreeMap<String, Encoded>> {
    let modules = architecture.modules();
    let mut encoded = BTreeMap::new();
    for name in files.names() {
        match encoding {
            Encoding::Floats | Encoding::Gguf => return Ok(encoded),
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
                let [count, outputs, inputs] = mxfp4::shape_of(files, layer)?;
                let module = modules.iter().find(|module| module.path == layer);
                let stray = || files.damaged(name, "the model has no such experts");
                let experts = module.and_then(|module| module.experts()).ok_or_else(stray)?;
                encoded.insert(
                    layer.to_owned(),
                    Encoded { form: Form::Mxfp4(experts), shape: vec![count, inputs, outputs] },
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
