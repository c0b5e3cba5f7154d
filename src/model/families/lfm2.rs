//! LFM2 has a short convolution in most blocks, and attention in the others.

use super::{common, llama};
use crate::error::Result;
use crate::model::architecture::Architecture;
use crate::model::config_json::{Config, FULL, MAX_MLP_WIDTH, invalid};
use crate::model::family::{Family, GgufArchitecture, Names};
use crate::model::parts::{Mixer, ShortConvolution};
use serde_json::json;

pub const CONVOLUTION: &str = "conv";

pub const FAMILY: Family = Family {
    model_type: "lfm2",
    class_prefix: "Lfm2",
    names: &NAMES,
    gguf: Some(GgufArchitecture {
        supports_head_dim: false,
        final_norm: "token_embd_norm",
        ..GgufArchitecture::named("lfm2")
    }),
    ..llama::FAMILY
};

pub const NAMES: Names = Names {
    attention_out: "self_attn.out_proj",
    mlp_in: &["feed_forward.w1", "feed_forward.w3"],
    mlp_out: "feed_forward.w2",
    input_norms: Some(["operator_norm", "ffn_norm"]),
    head_norms: Some(["self_attn.q_layernorm", "self_attn.k_layernorm"]),
    final_norm: Some("embedding_norm"),
    ..llama::NAMES
};

pub fn read(config: &Config, family: &'static Family) -> Result<Architecture> {
    let mut config = config.with_defaults(json!({
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "tie_word_embeddings": true,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": true,
        "block_ffn_dim_multiplier": 1,
        "block_multiple_of": 256,
    }));
    config.0["intermediate_size"] = mlp_width(&config)?.into();
    if !config.0["tie_embedding"].is_null() {
        config.0["tie_word_embeddings"] = config.flag("tie_embedding")?.into();
    }
    let mut model = decoder(&config, family)?;
    model.dropout.attention = None;
    common::set_rope(&mut model, &config)?;
    let attending = config.counts("full_attn_idxs")?;
    let attends = |block: usize| attending.as_ref().is_none_or(|blocks| blocks.contains(&block));
    let types =
        config.layer_types(&[FULL, CONVOLUTION], |block| if attends(block) { FULL } else { CONVOLUTION })?;
    set_convolutions(&mut model, &config, &types)?;
    Ok(model)
}

/// LFM's norms have a key of their own for the epsilon, and its activation has none.
pub fn decoder(config: &Config, family: &'static Family) -> Result<Architecture> {
    let mut config = config.clone();
    config.0["rms_norm_eps"] =
        config.epsilon("norm_eps")?.or(config.epsilon("rms_norm_eps")?).unwrap_or(1e-5).into();
    config.0["hidden_act"] = "silu".into();
    common::decoder(&config, family, "hidden_act")
}

pub fn set_convolutions(model: &mut Architecture, config: &Config, types: &[&str]) -> Result<()> {
    let convolution =
        ShortConvolution { taps: config.size("conv_L_cache")?, has_bias: config.flag("conv_bias")? };
    for (layer, kind) in model.layers.iter_mut().zip(types) {
        if *kind == CONVOLUTION {
            layer.mixer = Mixer::Convolution(convolution.clone());
        }
    }
    Ok(())
}

fn mlp_width(config: &Config) -> Result<usize> {
    let stated = match config.optional_size("block_ff_dim")? {
        Some(width) => width,
        None => config.size("intermediate_size")?,
    };
    if !config.flag("block_auto_adjust_ff_dim")? {
        return Ok(stated);
    }
    let adjusted = 2 * stated / 3;
    let key = "block_ffn_dim_multiplier";
    // The product is cut off, so it needs the number as the file has it.
    let Some(multiplier) = config.positive(key)?.and(config.0[key].as_f64()) else { return Ok(adjusted) };
    let width = (multiplier * adjusted as f64) as usize;
    if width > MAX_MLP_WIDTH {
        return Err(invalid(format!("`{key}` makes the MLP wider than {MAX_MLP_WIDTH}")));
    }
    Ok(width.next_multiple_of(config.size("block_multiple_of")?))
}
