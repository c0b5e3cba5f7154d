//! The types in which a GGUF file holds its tensors.

use candle_core::{DType, Device::Cpu, Tensor};
use peft_kernels::quant::ggml;

use crate::error::Result;

/// The numbers of the types that are known and not read.
const OTHER_TYPES: [(u32, &str); 20] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (40, "NVFP4"),
    (41, "Q1_0"),
    (42, "Q2_0"),
    (43, "F8_E4M3"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Element {
    Float(DType),
    Quantized(ggml::Type),
}

impl Element {
    pub(super) fn numbered(number: u32) -> Option<Self> {
        use ggml::Type::*;
        Some(Self::Quantized(match number {
            0 => return Some(Self::Float(DType::F32)),
            1 => return Some(Self::Float(DType::F16)),
            30 => return Some(Self::Float(DType::BF16)),
            2 => Q4_0,
            3 => Q4_1,
            6 => Q5_0,
            7 => Q5_1,
            8 => Q8_0,
            10 => Q2_K,
            11 => Q3_K,
            12 => Q4_K,
            13 => Q5_K,
            14 => Q6_K,
            20 => IQ4_NL,
            23 => IQ4_XS,
            39 => MXFP4,
            _ => return None,
        }))
    }

    pub(super) fn name_of_unread(number: u32) -> String {
        let known = OTHER_TYPES.iter().find(|(known, _)| *known == number);
        known.map_or(format!("the type number {number}"), |(_, name)| (*name).to_owned())
    }

    pub fn block_len(self) -> usize {
        match self {
            Self::Float(_) => 1,
            Self::Quantized(kind) => kind.block_len(),
        }
    }

    /// What `len` values take, which fill whole blocks.
    pub fn bytes(self, len: usize) -> usize {
        match self {
            Self::Float(dtype) => len * dtype.size_in_bytes(),
            Self::Quantized(kind) => kind.bytes(len),
        }
    }

    /// The matrix in `bytes`, which are whole rows of `width` values.
    pub fn decode(self, bytes: &[u8], width: usize, dtype: DType) -> Result<Tensor> {
        let shape = [bytes.len() / self.bytes(width), width];
        let values = match self {
            Self::Float(stored) => Tensor::from_raw_buffer(bytes, stored, &shape, &Cpu)?,
            Self::Quantized(kind) => {
                Tensor::from_vec(ggml::View { kind, blocks: bytes }.to_floats(), &shape, &Cpu)?
            }
        };
        Ok(values.to_dtype(dtype)?)
    }
}
