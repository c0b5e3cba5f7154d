//! SmolLM3 is Llama in which some blocks have no RoPE.

use super::{common, llama};
use crate::error::Result;
use crate::model::architecture::Architecture;
use crate::model::config_json::{Config, invalid};
use crate::model::family::{Family, GgufArchitecture};
use serde_json::json;

pub const FAMILY: Family = Family {
    model_type: "smollm3",
    class_prefix: "SmolLM3",
    gguf: Some(GgufArchitecture {
        interleaves_rope: true,
        ropeless_period: Some(4),
        ..GgufArchitecture::named("smollm3")
    }),
    ..llama::FAMILY
};

pub fn read(config: &Config, family: &'static Family) -> Result<Architecture> {
    let config = &config
        .with_defaults(json!({ "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": true }));
    let mut model = llama::read_shared(config, family)?;
    // In spite of its name, the list has a 1 for each block with RoPE.
    let has_rope: Vec<bool> = match config.counts("no_rope_layers")? {
        Some(flags) => flags.into_iter().map(|flag| flag != 0).collect(),
        None => {
            let period = config.optional_size("no_rope_layer_interval")?.unwrap_or(4);
            (1..=model.blocks()).map(|number| number % period != 0).collect()
        }
    };
    if has_rope.len() < model.blocks() {
        return Err(invalid("`no_rope_layers` has fewer entries than there are layers"));
    }
    for (attention, has_rope) in model.attentions_mut().zip(&has_rope) {
        attention.rope = attention.rope.filter(|_| *has_rope);
    }
    let window =
        if config.flag("use_sliding_window")? { config.optional_size("sliding_window")? } else { None };
    common::set_windows(&mut model, config.windows(window, |block| !has_rope[block])?);
    Ok(model)
}
