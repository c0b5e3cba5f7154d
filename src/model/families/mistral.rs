//! Mistral is Llama with a sliding window in every block.

use super::{common, llama};
use crate::error::Result;
use crate::model::architecture::Architecture;
use crate::model::config_json::Config;
use crate::model::family::Family;
use serde_json::{Value, json};

pub const FAMILY: Family = Family {
    model_type: "mistral",
    class_prefix: "Mistral",
    imposed_tokenizer_class: Some(common::PLAIN_TOKENIZER),
    ..llama::FAMILY
};

pub fn read(config: &Config, family: &'static Family) -> Result<Architecture> {
    let config = &config.with_defaults(json!({ "num_key_value_heads": 8, "sliding_window": 4096 }));
    read_shared(config, family)
}

/// Reads the settings that Ministral 3 and Mixtral have too.
pub fn read_shared(config: &Config, family: &'static Family) -> Result<Architecture> {
    config.require("layer_types", Value::Null)?;
    let mut model = common::with_rope(config, family)?;
    common::set_windows(&mut model, config.windows(config.optional_size("sliding_window")?, |_| true)?);
    Ok(model)
}
