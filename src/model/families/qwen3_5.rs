//! Qwen3.5's text model has a gated delta net in most blocks, and gated attention in the others.

use super::{common, qwen3};
use crate::error::Result;
use crate::model::architecture::Architecture;
use crate::model::config_json::{Config, FULL, invalid, unsupported};
use crate::model::family::{Family, GgufArchitecture, Wrapper};
use crate::model::parts::{DeltaNet, Gate, Mixer};
use peft_kernels::Activation;
use serde_json::json;

const LINEAR: &str = "linear_attention";
/// A GPU keeps a line of a head's state in registers.
const MAX_STATE_SIDE: usize = 128;

pub const FAMILY: Family = Family {
    model_type: "qwen3_5_text",
    class_prefix: "Qwen3_5Text",
    imposed_tokenizer_class: Some("Qwen3_5Tokenizer"),
    gguf: Some(GgufArchitecture {
        feed_forward_norm: "post_attention_norm",
        ..GgufArchitecture::named("qwen35")
    }),
    ..qwen3::FAMILY
};

pub const WRAPPER: Wrapper =
    Wrapper { model_type: "qwen3_5", class_prefix: "Qwen3_5", text_type: FAMILY.model_type };

pub fn read(config: &Config, family: &'static Family) -> Result<Architecture> {
    // The three axes of its multimodal RoPE are one for text.
    let config = &config.with_defaults(json!({
        "head_dim": 256,
        "num_key_value_heads": 4,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }));
    config.require("attn_output_gate", true)?;
    let mut model = common::decoder(config, family, "hidden_act")?;
    if model.activation != Activation::Silu {
        return Err(unsupported("hidden_act", &config.0["hidden_act"]));
    }
    model.norm_offset = 1.0;
    common::set_partial_rope(&mut model, config)?;
    common::set_attention_biases(&mut model, config)?;
    model.attentions_mut().for_each(|attention| attention.gate = Some(Gate::InQueries));

    let net = delta_net(config)?;
    let period = config.optional_size("full_attention_interval")?.unwrap_or(4);
    let types =
        config.layer_types(&[FULL, LINEAR], |block| if (block + 1) % period == 0 { FULL } else { LINEAR })?;
    for (layer, kind) in model.layers.iter_mut().zip(types) {
        if kind == LINEAR {
            layer.mixer = Mixer::DeltaNet(net.clone());
        }
    }
    Ok(model)
}

fn delta_net(config: &Config) -> Result<DeltaNet> {
    let side = |key: &str| match config.size(key)? {
        size @ ..=MAX_STATE_SIDE => Ok(size),
        _ => Err(unsupported(key, &config.0[key])),
    };
    let key_heads = config.size("linear_num_key_heads")?;
    let value_heads = config.size("linear_num_value_heads")?;
    if value_heads % key_heads != 0 {
        return Err(invalid(format!("{value_heads} value heads cannot share {key_heads} key heads")));
    }
    Ok(DeltaNet {
        key_heads,
        value_heads,
        key_dim: side("linear_key_head_dim")?,
        value_dim: side("linear_value_head_dim")?,
        taps: config.size("linear_conv_kernel_dim")?,
    })
}
