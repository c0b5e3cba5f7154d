//! How a model's files encode its matrices, as its config tells.

use serde_json::Value;

use super::bitsandbytes::{CONFIG_KEY, Scheme};
use crate::error::Result;
use crate::model::config_json::invalid;

#[derive(Debug, Clone, Copy)]
pub enum Encoding {
    Floats,
    Bitsandbytes(Scheme),
    /// Each matrix has one scale, or one for each block of this shape. It is expanded as it is read.
    Fp8 {
        block: Option<[usize; 2]>,
    },
    /// Only the experts are in MXFP4, and they stay so.
    Mxfp4,
    /// Each matrix has a type of its own, and stays so. No config tells this.
    Gguf,
}

impl Encoding {
    pub fn parse(config: &Value) -> Result<Self> {
        let settings = &config[CONFIG_KEY];
        match settings["quant_method"].as_str() {
            Some("mxfp4") => Ok(Self::Mxfp4),
            Some("fp8") => {
                // This default is that of transformers.
                let given = settings.get("weight_block_size").cloned().unwrap_or([128, 128].into());
                match serde_json::from_value::<Option<[usize; 2]>>(given.clone()) {
                    Ok(block) if block.is_none_or(|block| !block.contains(&0)) => Ok(Self::Fp8 { block }),
                    _ => Err(invalid(format!("`weight_block_size` is {given}, not two sizes"))),
                }
            }
            _ => Ok(Scheme::parse(config)?.map_or(Self::Floats, Self::Bitsandbytes)),
        }
    }
}
