//! Ministral 3 is Mistral with YaRN, and with queries that grow with their position.

use super::mistral;
use crate::error::Result;
use crate::model::architecture::Architecture;
use crate::model::config_json::Config;
use crate::model::family::{Family, GgufArchitecture, Wrapper};
use crate::model::parts::QueryScaling;
use serde_json::json;

pub const FAMILY: Family = Family {
    model_type: "ministral3",
    class_prefix: "Ministral3",
    gguf: Some(GgufArchitecture { interleaves_rope: true, ..GgufArchitecture::named("mistral3") }),
    ..mistral::FAMILY
};

/// It wraps this family, or Mistral.
pub const WRAPPER: Wrapper =
    Wrapper { model_type: "mistral3", class_prefix: "Mistral3", text_type: mistral::FAMILY.model_type };

pub fn read(config: &Config, family: &'static Family) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "head_dim": 128,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16,
            "original_max_position_embeddings": 16_384,
            "mscale": 1,
            "mscale_all_dim": 1,
            "llama_4_scaling_beta": 0.1,
        },
    }));
    let mut model = mistral::read_shared(config, family)?;
    let key = if config.0["rope_scaling"].is_null() { "rope_parameters" } else { "rope_scaling" };
    let rope = Config(config.0[key].clone());
    if let Some(beta) = rope.coefficient("llama_4_scaling_beta")? {
        let scaling = QueryScaling { beta, period: rope.size("original_max_position_embeddings")? };
        model.attentions_mut().for_each(|attention| attention.query_scaling = Some(scaling));
    }
    Ok(model)
}
