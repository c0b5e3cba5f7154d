//! LFM3 is LFM2 with windows, a gate on each head, and norms on both sides of each branch.

use super::lfm2::{self, CONVOLUTION};
use super::{common, llama};
use crate::error::Result;
use crate::model::architecture::Architecture;
use crate::model::config_json::{Config, FULL, SLIDING};
use crate::model::family::{Family, Names};
use crate::model::parts::Gate;
use serde_json::json;

pub const FAMILY: Family =
    Family { model_type: "lfm3", class_prefix: "Lfm3", names: &NAMES, gguf: None, ..llama::FAMILY };

const NAMES: Names = Names {
    attention_out: "self_attn.o_proj",
    output_norms: Some(["post_operator_norm", "post_ffn_norm"]),
    head_norms: Some(["self_attn.q_norm", "self_attn.k_norm"]),
    renames: &[(".self_attn.gate_proj.", ".self_attn.g_proj.")],
    ..lfm2::NAMES
};

pub fn read(config: &Config, family: &'static Family) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "head_dim": 128,
        "num_key_value_heads": 4,
        "sliding_window": 256,
        "tie_word_embeddings": true,
        "conv_L_cache": 7,
        "use_sandwich_norm": true,
        "use_attention_gate": true,
        "rope_parameters": {
            FULL: { "rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5 },
            SLIDING: { "rope_theta": 1e4 },
        },
    }));
    let mut model = lfm2::decoder(config, family)?;
    let types = config.layer_types(&[FULL, SLIDING, CONVOLUTION], |block| match block % 4 {
        2 => FULL,
        0 if block > 0 => SLIDING,
        _ => CONVOLUTION,
    })?;
    let window_of =
        |kind: &&str| if *kind == SLIDING { config.size("sliding_window").map(Some) } else { Ok(None) };
    common::set_windows(&mut model, types.iter().map(window_of).collect::<Result<_>>()?);
    common::set_two_ropes(&mut model, common::ropes_by_layer_type(config, 1e6)?)?;
    common::set_attention_biases(&mut model, config)?;
    if config.flag("use_attention_gate")? {
        model.attentions_mut().for_each(|attention| attention.gate = Some(Gate::PerHead("self_attn.g_proj")));
    }
    if !config.flag("use_sandwich_norm")? {
        model.layers.iter_mut().flat_map(|layer| &mut layer.norms).for_each(|norms| norms.output = None);
    }
    lfm2::set_convolutions(&mut model, config, &types)?;
    Ok(model)
}
