//! The values of the keys that take one of a fixed set of names.

use serde::{Deserialize, Serialize};

macro_rules! choices {
    ($($item:item)*) => {$(
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
        #[serde(rename_all = "snake_case")]
        $item
    )*};
}
pub(super) use choices;

choices! {
    pub enum Quant { Nf4, Fp4, Int8, None }
    pub enum ComputeDtype {
        Auto,
        #[serde(alias = "fp32", alias = "float32")]
        F32,
        #[serde(alias = "bfloat16")]
        Bf16,
        #[serde(alias = "fp16", alias = "float16")]
        F16,
    }
    pub enum Kernels { Fused, Portable }
    pub enum Scheduler { Linear, Cosine, Constant, ConstantWithWarmup }
    pub enum Strategy { No, Steps, Epoch }
    #[derive(Default)]
    pub enum TrainOn { #[default] Assistant, Last, All }
    pub enum Optim {
        #[serde(rename = "paged_adamw_8bit")]
        PagedAdamw8bit,
        #[serde(rename = "adamw_8bit", alias = "adamw_bnb_8bit")]
        Adamw8bit,
        #[serde(rename = "paged_adamw_32bit")]
        PagedAdamw32bit,
        #[serde(alias = "adamw_torch_fused")]
        AdamwTorch,
    }
}

impl Quant {
    /// How a model is held, as in "the base model in NF4".
    pub fn as_held(self) -> &'static str {
        match self {
            Self::None => "unquantized",
            Self::Nf4 => "in NF4",
            Self::Fp4 => "in FP4",
            Self::Int8 => "in int8",
        }
    }
}

impl Optim {
    pub fn is_paged(self) -> bool {
        matches!(self, Self::PagedAdamw8bit | Self::PagedAdamw32bit)
    }

    /// Roughly how many bytes of optimizer state a trained weight needs.
    pub fn bytes_a_weight(self) -> usize {
        if self.is_8bit() { 2 } else { 8 }
    }

    pub fn is_8bit(self) -> bool {
        matches!(self, Self::PagedAdamw8bit | Self::Adamw8bit)
    }
}
