//! What transformers saves of a model that bitsandbytes has quantized: its config, and each layer's tensors.

use candle_core::{DType, Device::Cpu, Tensor};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Quant, Recipe};
use crate::error::{Error, Result};
use crate::files::tensors::{TensorFiles, Tensors};
use crate::ops::{Format, Packed};
use peft_kernels::quant::dynamic;
use peft_kernels::quant::four_bit::{BLOCK, FP4, Levels, NF4};
use peft_kernels::random::Key;

pub const CONFIG_KEY: &str = "quantization_config";
const STATES: [(&str, &Levels); 2] =
    [(".quant_state.bitsandbytes__nf4", &NF4), (".quant_state.bitsandbytes__fp4", &FP4)];
const USE_ORIGINAL: &str = "use the original model, in f32, f16 or bf16: it is quantized as it loads";

/// How a model's files are quantized.
#[derive(Debug, Clone, Copy)]
pub struct Scheme {
    pub quant: Quant,
    /// It means nothing in 8 bits.
    pub double_quant: Option<bool>,
}

impl Scheme {
    /// Reads a model's `config.json`, with the defaults of transformers.
    pub fn parse(config: &Value) -> Result<Option<Self>> {
        let settings = &config[CONFIG_KEY];
        if settings.is_null() {
            return Ok(None);
        }
        let unsupported = |key: &str| {
            let cause =
                format!("the model is quantized with `{key}` = {}, which is not supported", settings[key]);
            Err(Error::input(
                cause,
                format!("{USE_ORIGINAL}; one in FP8 or MXFP4, or that bitsandbytes quantized, works too"),
            ))
        };
        let is_on = |key: &str| settings[key] == true || settings[format!("_{key}")] == true;
        let four_bit =
            |quant| Ok(Some(Self { quant, double_quant: Some(is_on("bnb_4bit_use_double_quant")) }));
        match settings["bnb_4bit_quant_type"].as_str().unwrap_or("fp4") {
            _ if settings["quant_method"].as_str().is_some_and(|method| method != "bitsandbytes") => {
                unsupported("quant_method")
            }
            _ if is_on("load_in_8bit") => Ok(Some(Self { quant: Quant::Int8, double_quant: None })),
            _ if !is_on("load_in_4bit") => unsupported("quant_method"),
            "nf4" => four_bit(Quant::Nf4),
            "fp4" => four_bit(Quant::Fp4),
            _ => unsupported("bnb_4bit_quant_type"),
        }
    }

    /// A recipe may leave the quantization to the model, or agree with it.
    pub fn check(self, recipe: &Recipe) -> Result<()> {
        let keys = [
            ("model.quant", json!(recipe.model.quant), json!(self.quant)),
            ("model.double_quant", json!(recipe.model.double_quant), json!(self.double_quant)),
        ];
        for (key, asked, own) in keys {
            if recipe.is_set(key) && !own.is_null() && asked != own {
                let cause = format!("is {asked}, but the model is quantized already, with {own}");
                let hint = format!("remove the key or set it to {own}; or {USE_ORIGINAL}");
                return Err(recipe.error(key, cause, hint));
            }
        }
        Ok(())
    }
}

#[derive(Deserialize)]
struct State {
    shape: [usize; 2],
    blocksize: usize,
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

/// A quantized matrix in a model's files. Its codes have the name of the weight.
pub struct Layer {
    /// [outputs, inputs], whatever the layout of the original was.
    pub shape: [usize; 2],
    format: Format,
    nested_offset: f32,
}

fn row_peaks_of(name: &str) -> String {
    format!("{}SCB", name.trim_end_matches("weight"))
}

/// Whether a tensor only describes a quantized one.
pub fn is_part(name: &str) -> bool {
    name.contains(".weight.") || name.ends_with(".SCB") || name.ends_with(".weight_format")
}

impl Layer {
    /// Returns `None` for a tensor that is not quantized.
    pub fn find(files: &TensorFiles, name: &str) -> Result<Option<Self>> {
        match STATES.into_iter().find(|(suffix, _)| files.contains(&format!("{name}{suffix}"))) {
            Some((suffix, levels)) => Self::in_four_bits(files, name, suffix, levels).map(Some),
            None if files.holds(name, safetensors::Dtype::I8) => Self::in_eight_bits(files, name).map(Some),
            None => Ok(None),
        }
    }

    fn in_four_bits(files: &TensorFiles, name: &str, suffix: &str, levels: &'static Levels) -> Result<Self> {
        let state = format!("{name}{suffix}");
        let State { shape, blocksize, nested_blocksize, nested_offset } =
            serde_json::from_slice(&files.read_bytes(&state)?)
                .map_err(|cause| files.damaged(&state, cause))?;
        let unsupported = |what: String| {
            Err(Error::input(
                format!("`{name}` is quantized with {what}, which is not supported"),
                USE_ORIGINAL,
            ))
        };
        if blocksize != BLOCK {
            return unsupported(format!("`blocksize` = {blocksize}"));
        }
        if let Some(size) = nested_blocksize.filter(|size| *size != dynamic::BLOCK) {
            return unsupported(format!("`nested_blocksize` = {size}"));
        }
        if nested_offset.is_some() {
            // Releases of PyTorch may round the levels differently.
            let stored = files.read_floats(&format!("{name}.nested_quant_map"), &[256])?;
            if !stored.iter().zip(dynamic::SIGNED.levels).all(|(stored, own)| (stored - own).abs() <= 1e-6) {
                return unsupported("a `nested_quant_map` of its own".to_owned());
            }
        }
        let format = Format::FourBit { levels, double: nested_offset.is_some() };
        Ok(Self { shape, format, nested_offset: nested_offset.unwrap_or(0.0) })
    }

    fn in_eight_bits(files: &TensorFiles, name: &str) -> Result<Self> {
        let order = format!("{name}_format");
        if files.contains(&order) && files.read_bytes(&order)?.iter().any(|byte| *byte != 0) {
            let cause = format!("`{order}` is not 0: the codes lie in a GPU's tiles, which is not supported");
            return Err(Error::input(cause, USE_ORIGINAL));
        }
        let shape = files.shape(name).and_then(|shape| shape.try_into().ok());
        let shape = shape.ok_or_else(|| files.damaged(name, "it is not a matrix"))?;
        Ok(Self { shape, format: Format::Int8, nested_offset: 0.0 })
    }

    /// Returns the matrix, and a hash of all its parts.
    pub fn read(&self, files: &TensorFiles, name: &str) -> Result<(Packed, u64)> {
        let mut hash = Key::new(self.nested_offset.to_bits().into());
        let mut part = |name: &str, dtype: DType, len: usize| -> Result<Tensor> {
            let (tensor, own) = match dtype {
                // `bnb_4bit_quant_storage` may give these bytes any type.
                DType::U8 => {
                    let bytes = files.read_bytes(name)?;
                    let own = xxhash_rust::xxh3::xxh3_64(&bytes);
                    let len = bytes.len();
                    (Tensor::from_vec(bytes, len, &Cpu)?, own)
                }
                _ => files.read_hashed(name)?,
            };
            if tensor.dims() != [len] {
                return Err(files.damaged(name, format!("it has {} values, not {len}", tensor.elem_count())));
            }
            hash = hash.with(own);
            Ok(tensor.to_dtype(dtype)?)
        };
        let len = self.shape[0].saturating_mul(self.shape[1]);
        let blocks = len.div_ceil(BLOCK);
        let peaks = format!("{name}.absmax");
        let parts = match self.format {
            Format::FourBit { double: true, .. } => vec![
                part(name, DType::U8, len.div_ceil(2))?,
                part(&peaks, DType::U8, blocks)?,
                part(&format!("{name}.nested_absmax"), DType::F32, blocks.div_ceil(dynamic::BLOCK))?,
            ],
            Format::FourBit { .. } => {
                vec![part(name, DType::U8, len.div_ceil(2))?, part(&peaks, DType::F32, blocks)?]
            }
            _ => vec![part(name, DType::U8, len)?, part(&row_peaks_of(name), DType::F32, self.shape[0])?],
        };
        let Self { shape, format, nested_offset } = *self;
        Ok((Packed { shape, format, parts, nested_offset }, hash.bits()))
    }
}
