//! Gemma 4's text model has wider heads in the blocks that see everything. Its small sizes have per-layer embeddings,
//! and blocks that borrow their keys and values. A large one has experts beside each MLP.

use super::common::{self, MixtureKeys};
use super::{gemma3, qwen3_moe};
use crate::error::Result;
use crate::model::architecture::Architecture;
use crate::model::config_json::{Config, FULL, SLIDING, invalid, unsupported};
use crate::model::family::{Family, GgufArchitecture, Wrapper};
use crate::model::parts::{Companion, ExpertNames, FeedForward, KeySource, Mixture, PerLayerInputs};
use peft_kernels::Activation;
use serde_json::{Value, json};

pub const FAMILY: Family = Family {
    model_type: "gemma4_text",
    class_prefix: "Gemma4",
    tokenizer_class: None,
    gguf: Some(GgufArchitecture {
        activation: Activation::GeluTanh,
        always_caps: true,
        scales_scores: false,
        lists_windows: true,
        fuses_experts: true,
        ..GgufArchitecture::named("gemma4")
    }),
    ..gemma3::FAMILY
};

pub const WRAPPER: Wrapper =
    Wrapper { model_type: "gemma4", class_prefix: "Gemma4", text_type: FAMILY.model_type };

const EXPERTS: ExpertNames =
    ExpertNames { router: "router.proj", experts: "experts", are_targets: false, ..qwen3_moe::EXPERTS };

pub fn read(config: &Config, family: &'static Family) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "head_dim": 256,
        "global_head_dim": 512,
        "num_key_value_heads": 4,
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": 512,
        "tie_word_embeddings": true,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262_144,
        "rope_parameters": {
            FULL: { "rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25 },
            SLIDING: { "rope_theta": 1e4 },
        },
    }));
    // With "vision", only the tokens of images see ahead.
    config.require("use_bidirectional_attention", "vision")?;
    let mut model = common::decoder(config, family, "hidden_activation")?;
    model.scales_embeddings = true;
    model.logit_cap = config.positive("final_logit_softcapping")?;
    if let Some(width) = config.count("hidden_size_per_layer_input")?.filter(|width| *width > 0) {
        model.per_layer_inputs =
            Some(PerLayerInputs { width, vocabulary: config.size("vocab_size_per_layer_input")? });
    }
    model.layers.iter_mut().for_each(|layer| layer.scalar = Some("layer_scalar"));

    let mut windows = config.windows(Some(config.size("sliding_window")?), |block| (block + 1) % 6 != 0)?;
    // transformers has the last block see everything, whatever the config says.
    windows[model.blocks() - 1] = None;
    common::set_windows(&mut model, windows);
    common::set_attention_biases(&mut model, config)?;
    set_heads(&mut model, config)?;
    common::set_two_ropes(&mut model, common::ropes_by_layer_type(config, 1e4)?)?;
    share_keys(&mut model, config)?;
    if config.flag("enable_moe_block")? {
        let keys = MixtureKeys { chosen: "top_k_experts", width: "moe_intermediate_size" };
        let mixture = common::mixture(config, &EXPERTS, keys, config.size("num_experts")?, model.activation)?;
        for layer in &mut model.layers {
            let companion = layer.mlp().cloned().map(Companion::Normed);
            layer.feed_forward = FeedForward::Experts(Mixture { companion, ..mixture.clone() });
        }
    }
    Ok(model)
}

fn set_heads(model: &mut Architecture, config: &Config) -> Result<()> {
    let keys_are_values = config.flag("attention_k_eq_v")?;
    let of_global = json!({
        "head_dim": config.size("global_head_dim")?,
        "num_key_value_heads": config.optional_size("num_global_key_value_heads")?.filter(|_| keys_are_values),
    });
    for (block, attention) in model.attentions_mut().enumerate() {
        let is_global = attention.window.is_none();
        // transformers writes each block's own sizes, and then no longer reads the keys above.
        let own = match config.0.get("per_layer_config") {
            Some(all) => own_settings(all, block)?,
            None => Config(if is_global { of_global.clone() } else { Value::Null }),
        };
        attention.head_dim = own.optional_size("head_dim")?.unwrap_or(attention.head_dim);
        attention.kv_heads = own.optional_size("num_key_value_heads")?.unwrap_or(attention.kv_heads);
        attention.scale = 1.0;
        attention.normalizes_values = true;
        if keys_are_values && is_global {
            attention.keys = KeySource::AlsoValues;
        }
    }
    Ok(())
}

/// A block's entry in `per_layer_config`, whose keys may have leading zeros.
fn own_settings(all: &Value, block: usize) -> Result<Config> {
    let refusal = || unsupported("per_layer_config", all);
    if !all.is_null() && !all.is_object() {
        return Err(refusal());
    }
    let mut entries = all.as_object().into_iter().flatten();
    let Some((_, own)) = entries.find(|(number, _)| number.parse() == Ok(block)) else {
        return Ok(Config(Value::Null));
    };
    let is_known = |key: &String| key == "head_dim" || key == "num_key_value_heads";
    if !own.as_object().is_some_and(|settings| settings.keys().all(is_known)) {
        return Err(refusal());
    }
    Ok(Config(own.clone()))
}

/// Each of the last blocks borrows from the last block of its kind that has keys of its own.
fn share_keys(model: &mut Architecture, config: &Config) -> Result<()> {
    let borrowers = config.count("num_kv_shared_layers")?.unwrap_or(0);
    let first = model.blocks().saturating_sub(borrowers);
    let owners: Vec<_> = model.attentions().take(first).cloned().collect();
    for attention in model.attentions_mut().skip(first) {
        let lender = owners.iter().rposition(|owner| owner.window == attention.window);
        let lender =
            lender.ok_or_else(|| invalid("`num_kv_shared_layers` leaves a kind of layer with no keys"))?;
        attention.keys = KeySource::Block(lender);
        attention.kv_heads = owners[lender].kv_heads;
    }
    if config.flag("use_double_wide_mlp")? {
        common::mlps_of(model).skip(first).for_each(|mlp| mlp.width *= 2);
    }
    Ok(())
}
