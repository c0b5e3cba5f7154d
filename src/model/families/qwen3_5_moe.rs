//! Qwen3.5's text model with a mixture of experts in every block, and one expert that all tokens share.

use super::{common, qwen3_5, qwen3_moe};
use crate::error::Result;
use crate::model::architecture::Architecture;
use crate::model::config_json::Config;
use crate::model::family::{Family, GgufArchitecture, Wrapper};
use crate::model::parts::{Companion, ExpertNames, Mlp};
use serde_json::json;

pub const FAMILY: Family = Family {
    model_type: "qwen3_5_moe_text",
    class_prefix: "Qwen3_5Moe",
    gguf: Some(GgufArchitecture {
        feed_forward_norm: "post_attention_norm",
        ..GgufArchitecture::named("qwen35moe")
    }),
    ..qwen3_5::FAMILY
};

pub const WRAPPER: Wrapper =
    Wrapper { model_type: "qwen3_5_moe", class_prefix: "Qwen3_5Moe", text_type: FAMILY.model_type };

const EXPERTS: ExpertNames = ExpertNames { are_targets: false, ..qwen3_moe::EXPERTS };

pub fn read(config: &Config, family: &'static Family) -> Result<Architecture> {
    let mut config = config.with_defaults(json!({
        "num_key_value_heads": 2,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }));
    let width = config.size("shared_expert_intermediate_size")?;
    config.0["intermediate_size"] = width.into();
    let mut model = qwen3_5::read(&config, family)?;
    let mlp = Mlp {
        inputs: &["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"],
        output: "mlp.shared_expert.down_proj",
        width,
        is_gated: true,
        has_bias: false,
    };
    let mut mixture = common::mixture(&config, &EXPERTS, qwen3_moe::KEYS, 256, model.activation)?;
    mixture.companion = Some(Companion::Gated { mlp, gate: "mlp.shared_expert_gate" });
    common::set_experts(&mut model, &config, &mixture, |_| true)?;
    Ok(model)
}
