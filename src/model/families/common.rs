//! The parts of reading a config that families share, under the keys that Llama and BERT use.

use peft_kernels::{Activation, Norm};
use serde_json::json;

use crate::error::Result;
use crate::model::architecture::{Architecture, Biases, Dropouts};
use crate::model::config_json::{Config, invalid};
use crate::model::family::Family;
use crate::model::rope::Rope;

fn basic(
    config: &Config,
    family: &'static Family,
    norm: Norm,
    activation: Activation,
) -> Result<Architecture> {
    let hidden = config.size("hidden_size")?;
    let heads = config.size("num_attention_heads")?;
    let blocks = config.blocks()?;
    Ok(Architecture {
        family,
        names: family.names,
        vocabulary: config.size("vocab_size")?,
        hidden,
        intermediate: config.size("intermediate_size")?,
        blocks,
        heads,
        kv_heads: heads,
        head_dim: hidden / heads,
        causal: true,
        max_positions: config.optional_size("max_position_embeddings")?,
        first_position: 0,
        token_types: 0,
        norm,
        norm_offset: 0.0,
        scales_embeddings: false,
        activation,
        ropes: Vec::new(),
        windows: vec![None; blocks],
        attention_scale: ((hidden / heads) as f32).sqrt().recip(),
        score_cap: None,
        logit_cap: None,
        biases: Biases { attention_in: true, attention_out: true, mlp: true },
        dropout: Dropouts::default(),
        tied: config.flag("tie_word_embeddings")?,
        labels: None,
        pages: None,
    })
}

/// A decoder with RoPE and RMSNorm, and with no biases and no window.
pub fn with_rope(config: &Config, family: &'static Family, activation_key: &str) -> Result<Architecture> {
    let config = &config.with_defaults(json!({ "hidden_act": "silu" }));
    let norm = Norm { centred: false, epsilon: config.epsilon("rms_norm_eps")?.unwrap_or(1e-6) };
    let mut model = basic(config, family, norm, config.activation(activation_key)?)?;
    model.head_dim = config.optional_size("head_dim")?.unwrap_or(model.head_dim);
    model.kv_heads = config.optional_size("num_key_value_heads")?.unwrap_or(model.heads);
    model.ropes = vec![Rope::parse(&config.0)?];
    model.attention_scale = (model.head_dim as f32).sqrt().recip();
    model.biases = Biases { attention_in: false, attention_out: false, mlp: false };
    model.dropout.attention = Some(config.rate("attention_dropout")?.unwrap_or(0.0));
    Ok(model)
}

/// A model with a table of positions and LayerNorm, and with a bias in every layer.
pub fn with_learned_positions(
    config: &Config,
    family: &'static Family,
    epsilon: f32,
    activation: Activation,
) -> Result<Architecture> {
    let mut model = basic(config, family, Norm { centred: true, epsilon }, activation)?;
    if model.hidden % model.heads != 0 {
        return Err(invalid(format!("{} channels do not divide into {} heads", model.hidden, model.heads)));
    }
    model.max_positions = Some(config.size("max_position_embeddings")?);
    Ok(model)
}

/// The biases of a family whose config has the flag `attention_bias`.
pub fn attention_biases(config: &Config) -> Result<Biases> {
    let has_bias = config.flag("attention_bias")?;
    Ok(Biases { attention_in: has_bias, attention_out: has_bias, mlp: false })
}
