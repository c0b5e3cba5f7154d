//! Qwen 3 with a mixture of experts in some blocks or all.

use super::common::{self, MixtureKeys};
use super::qwen3;
use crate::error::Result;
use crate::model::architecture::Architecture;
use crate::model::config_json::Config;
use crate::model::family::{Family, GgufArchitecture};
use crate::model::parts::ExpertNames;
use serde_json::json;

pub const FAMILY: Family = Family {
    model_type: "qwen3_moe",
    class_prefix: "Qwen3Moe",
    gguf: Some(GgufArchitecture::named("qwen3moe")),
    ..qwen3::FAMILY
};

pub const EXPERTS: ExpertNames = ExpertNames {
    router: "mlp.gate",
    experts: "mlp.experts",
    separate: ["gate_proj", "up_proj", "down_proj"],
    are_targets: true,
    is_transposed: false,
};

pub const KEYS: MixtureKeys = MixtureKeys { chosen: "num_experts_per_tok", width: "moe_intermediate_size" };

pub fn read(config: &Config, family: &'static Family) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }));
    let mut model = common::with_rope(config, family)?;
    common::set_attention_biases(&mut model, config)?;
    if config.flag("use_sliding_window")? {
        common::set_windows(&mut model, vec![config.optional_size("sliding_window")?; config.blocks()?]);
    }
    let mut mixture = common::mixture(config, &EXPERTS, KEYS, 128, model.activation)?;
    mixture.renormalizes = config.flag("norm_topk_prob")?;
    let period = config.optional_size("decoder_sparse_step")?.unwrap_or(1);
    let dense = config.counts("mlp_only_layers")?.unwrap_or_default();
    common::set_experts(&mut model, config, &mixture, |block| {
        (block + 1) % period == 0 && !dense.contains(&block)
    })?;
    Ok(model)
}
