//! Which type each tensor is stored in.

use candle_core::quantized::GgmlDType;

use crate::model::gguf::Slot;

/// The precision of a whole file, which is a mix of types.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    F32,
    F16,
    Bf16,
    Q8_0,
    Q4_0,
    Q4KM,
}

impl Precision {
    /// llama.cpp's `general.file_type`.
    pub(super) fn file_type(self) -> u32 {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::Q4_0 => 2,
            Self::Q8_0 => 7,
            Self::Q4KM => 15,
            Self::Bf16 => 32,
        }
    }

    /// The mixes are those that llama.cpp means by these names. A type takes only rows of whole blocks.
    pub(super) fn of(self, slot: &Slot, is_head: bool, blocks: usize) -> GgmlDType {
        if !slot.is_quantizable() {
            return GgmlDType::F32;
        }
        let is_delicate = slot.block.is_some_and(|block| {
            block < blocks / 8 || block >= 7 * blocks / 8 || (block - blocks / 8) % 3 == 2
        });
        let wanted = match (self, slot.part) {
            (Self::F32, _) => GgmlDType::F32,
            (Self::F16, _) => GgmlDType::F16,
            (Self::Bf16, _) => GgmlDType::BF16,
            (Self::Q8_0, _) => GgmlDType::Q8_0,
            _ if is_head => GgmlDType::Q6K,
            (Self::Q4_0, _) => GgmlDType::Q4_0,
            (Self::Q4KM, "attn_v" | "ffn_down" | "ffn_down_exps") if is_delicate => GgmlDType::Q6K,
            (Self::Q4KM, "attn_qkv") => GgmlDType::Q5K,
            (Self::Q4KM, _) => GgmlDType::Q4K,
        };
        let fits = |dtype: &GgmlDType| slot.grid[2].is_multiple_of(dtype.block_size());
        [wanted, GgmlDType::Q8_0].into_iter().find(fits).unwrap_or(GgmlDType::F16)
    }
}
