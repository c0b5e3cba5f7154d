//! Mixtral is Mistral with a mixture of experts in every block.

use super::common::{self, MixtureKeys};
use super::{llama, mistral};
use crate::error::Result;
use crate::model::architecture::Architecture;
use crate::model::config_json::{Config, unsupported};
use crate::model::family::{Family, Names};
use crate::model::parts::ExpertNames;
use serde_json::json;

pub const FAMILY: Family = Family {
    model_type: "mixtral",
    class_prefix: "Mixtral",
    names: &Names { renames: &[(".block_sparse_moe.", ".mlp.")], ..llama::NAMES },

    ..mistral::FAMILY
};

const EXPERTS: ExpertNames = ExpertNames {
    router: "mlp.gate",
    experts: "mlp.experts",
    separate: ["w1", "w3", "w2"],
    are_targets: true,
    is_transposed: false,
};

pub fn read(config: &Config, family: &'static Family) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts_per_tok": 2,
    }));
    let key = "router_jitter_noise";
    if config.coefficient(key)?.is_some_and(|noise| noise > 0.0) {
        return Err(unsupported(key, &config.0[key]));
    }
    let mut model = mistral::read_shared(config, family)?;
    let keys = MixtureKeys { chosen: "num_experts_per_tok", width: "intermediate_size" };
    let mixture = common::mixture(config, &EXPERTS, keys, 8, model.activation)?;
    common::set_experts(&mut model, config, &mixture, |_| true)?;
    Ok(model)
}
