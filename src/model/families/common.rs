//! The parts of reading a config that families share, under the keys that Llama and BERT use.

use peft_kernels::{Activation, Norm};
use serde_json::{Value, json};

use crate::error::Result;
use crate::model::architecture::{Architecture, Dropouts};
use crate::model::config_json::{Config, FULL, SLIDING, invalid, unsupported};
use crate::model::family::Family;
use crate::model::head_kind::HeadKind;
use crate::model::parts::{
    BranchNorms, ExpertNames, FeedForward, KeySource, Layer, Mixer, Mixture, Mlp, SelfAttention,
};
use crate::model::rope::Rope;

/// The name of transformers' tokenizer class that follows `tokenizer.json`.
pub const PLAIN_TOKENIZER: &str = "PreTrainedTokenizerFast";

/// A model whose layers all have attention and an MLP, under the family's names, and no biases.
pub fn basic(
    config: &Config,
    family: &'static Family,
    norm: Norm,
    activation: Activation,
) -> Result<Architecture> {
    let names = family.names;
    let hidden = config.size("hidden_size")?;
    let heads = config.size("num_attention_heads")?;
    let attention = SelfAttention {
        inputs: names.attention_in,
        output: names.attention_out,
        head_norms: names.head_norms,
        normalizes_values: false,
        has_input_bias: false,
        has_output_bias: false,
        heads,
        kv_heads: heads,
        head_dim: hidden / heads,
        scale: ((hidden / heads) as f32).sqrt().recip(),
        window: None,
        rope: None,
        score_cap: None,
        query_scaling: None,
        keys: KeySource::Own,
        gate: None,
        sinks: None,
    };
    let blocks = config.blocks()?;
    let vocabulary = config.size("vocab_size")?;
    let width = config.size("intermediate_size")?;
    let mlp =
        Mlp { inputs: names.mlp_in, output: names.mlp_out, width, is_gated: names.is_gated, has_bias: false };
    let norms = [0, 1].map(|branch| {
        let [input, output, sum] = [names.input_norms, names.output_norms, names.sum_norms]
            .map(|pair| pair.map(|pair| pair[branch]));
        BranchNorms { input, output, sum }
    });
    let layer = Layer {
        mixer: Mixer::Attention(attention),
        feed_forward: FeedForward::Dense(mlp),
        norms,
        scalar: None,
    };
    Ok(Architecture {
        family,
        names,
        wrapper: None,
        vocabulary,
        hidden,
        layers: vec![layer; blocks],
        causal: true,
        max_positions: config.optional_size("max_position_embeddings")?,
        first_position: 0,
        token_types: 0,
        norm,
        norm_has_bias: false,
        norm_offset: 0.0,
        scales_embeddings: false,
        per_layer_inputs: None,
        activation,
        ropes: Vec::new(),
        logit_cap: None,
        dropout: Dropouts::default(),
        tied: config.flag("tie_word_embeddings")?,
        router_loss: None,
        head: HeadKind::Language,
        labels: 1,
        classifies_by_mean: false,
        token_dropout: None,
        pad_token: config.0["pad_token_id"].as_u64().and_then(|id| id.try_into().ok()),
        sentences: None,
        pages: None,
    })
}

/// A decoder with RMSNorm, and with no biases, no window and no RoPE yet.
pub fn decoder(config: &Config, family: &'static Family, activation_key: &str) -> Result<Architecture> {
    let config = &config.with_defaults(json!({ "hidden_act": "silu" }));
    let norm = Norm { centred: false, epsilon: config.epsilon("rms_norm_eps")?.unwrap_or(1e-6) };
    let mut model = basic(config, family, norm, config.activation(activation_key)?)?;
    let head_dim = config.optional_size("head_dim")?;
    let kv_heads = config.optional_size("num_key_value_heads")?;
    for attention in model.attentions_mut() {
        attention.head_dim = head_dim.unwrap_or(attention.head_dim);
        attention.kv_heads = kv_heads.unwrap_or(attention.heads);
        attention.scale = (attention.head_dim as f32).sqrt().recip();
    }
    model.dropout.attention = Some(config.rate("attention_dropout")?.unwrap_or(0.0));
    Ok(model)
}

/// A [`decoder`] with one RoPE, which turns whole heads.
pub fn with_rope(config: &Config, family: &'static Family) -> Result<Architecture> {
    let mut model = decoder(config, family, "hidden_act")?;
    set_rope(&mut model, config)?;
    Ok(model)
}

/// Gives all blocks one RoPE, which turns whole heads.
pub fn set_rope(model: &mut Architecture, config: &Config) -> Result<()> {
    set_partial_rope(model, config)?;
    refuse_partial(&model.ropes[0])
}

/// Gives all blocks one RoPE, which may turn only a part of each head. They must all have attention still.
pub fn set_partial_rope(model: &mut Architecture, config: &Config) -> Result<()> {
    model.ropes = vec![Rope::parse(&config.0, model.head_dims()[0])?];
    model.attentions_mut().for_each(|attention| attention.rope = Some(0));
    Ok(())
}

/// transformers ignores this setting in the families that have no use for it, or fails on it.
fn refuse_partial(rope: &Rope) -> Result<()> {
    if rope.is_partial() {
        return Err(unsupported("partial_rotary_factor", &json!(rope.paired as f64 / rope.head_dim as f64)));
    }
    Ok(())
}

/// Gives the blocks that see everything one RoPE, and those with a window another. The two `configs` are in the form
/// that [`Rope::parse`] reads.
pub fn set_two_ropes(model: &mut Architecture, configs: [Value; 2]) -> Result<()> {
    model.ropes.clear();
    for (config, has_window) in configs.iter().zip([false, true]) {
        let own = model.attentions().find(|attention| attention.window.is_some() == has_window);
        let head_dim = own.or(model.attentions().next()).map_or(2, |attention| attention.head_dim);
        let rope = Rope::parse(config, head_dim)?;
        refuse_partial(&rope)?;
        model.ropes.push(rope);
    }
    for attention in model.attentions_mut() {
        attention.rope = Some(attention.window.is_some().into());
    }
    Ok(())
}

/// The configs for [`set_two_ropes`] in a `rope_parameters` that has an entry for each of the two kinds of layer.
pub fn ropes_by_layer_type(config: &Config, usual_theta: f64) -> Result<[Value; 2]> {
    let groups = &config.0["rope_parameters"];
    config.require("rope_scaling", Value::Null)?;
    let used = config.0["layer_types"].as_array();
    let is_lacking =
        |kind: &&str| !groups[*kind].is_object() && used.is_none_or(|used| used.contains(&json!(kind)));
    if [FULL, SLIDING].iter().any(is_lacking) {
        return Err(unsupported("rope_parameters", groups));
    }
    let positions = &config.0["max_position_embeddings"];
    Ok([FULL, SLIDING].map(|kind| {
        json!({ "rope_parameters": groups[kind], "rope_theta": usual_theta, "max_position_embeddings": positions })
    }))
}

pub fn set_windows(model: &mut Architecture, windows: Vec<Option<usize>>) {
    for (layer, window) in model.layers.iter_mut().zip(windows) {
        if let Some(attention) = layer.attention_mut() {
            attention.window = window;
        }
    }
}

/// Gives attention's four layers a bias if the config's flag `attention_bias` is on.
pub fn set_attention_biases(model: &mut Architecture, config: &Config) -> Result<()> {
    let has_bias = config.flag("attention_bias")?;
    for attention in model.attentions_mut() {
        attention.has_input_bias = has_bias;
        attention.has_output_bias = has_bias;
    }
    Ok(())
}

pub fn mlps_of(model: &mut Architecture) -> impl Iterator<Item = &mut Mlp> {
    model.layers.iter_mut().filter_map(|layer| match &mut layer.feed_forward {
        FeedForward::Dense(mlp) => Some(mlp),
        FeedForward::Experts(_) => None,
    })
}

/// A model with a table of positions and LayerNorm, and with a bias in every layer.
pub fn with_learned_positions(
    config: &Config,
    family: &'static Family,
    epsilon: f32,
    activation: Activation,
) -> Result<Architecture> {
    let mut model = basic(config, family, Norm { centred: true, epsilon }, activation)?;
    check_whole_heads(config)?;
    model.norm_has_bias = true;
    set_attention_biases(&mut model, &Config(json!({ "attention_bias": true })))?;
    mlps_of(&mut model).for_each(|mlp| mlp.has_bias = true);
    model.max_positions = Some(config.size("max_position_embeddings")?);
    Ok(model)
}

/// Refuses a hidden size that the heads do not divide.
pub fn check_whole_heads(config: &Config) -> Result<()> {
    let hidden = config.size("hidden_size")?;
    let heads = config.size("num_attention_heads")?;
    if hidden % heads != 0 {
        return Err(invalid(format!("{hidden} channels do not divide into {heads} heads")));
    }
    Ok(())
}

/// The keys of a mixture's sizes.
pub struct MixtureKeys {
    pub chosen: &'static str,
    pub width: &'static str,
}

/// Experts with no biases and no companion, whose weights add up to 1. Without a key for their number, there are
/// `usual_count`.
pub fn mixture(
    config: &Config,
    names: &'static ExpertNames,
    keys: MixtureKeys,
    usual_count: usize,
    activation: Activation,
) -> Result<Mixture> {
    // transformers reads either key, and writes the first.
    let count = config.optional_size("num_local_experts")?.or(config.optional_size("num_experts")?);
    let count = count.unwrap_or(usual_count);
    let chosen = config.size(keys.chosen)?;
    if chosen > count {
        return Err(invalid(format!("`{}` is {chosen}, and there are only {count} experts", keys.chosen)));
    }
    for key in ["hidden_size", keys.width] {
        // A GPU reads the experts' matrices 8 values at a time.
        if !config.size(key)?.is_multiple_of(8) {
            return Err(unsupported(key, &config.0[key]));
        }
    }
    let width = config.size(keys.width)?;
    Ok(Mixture {
        names,
        count,
        chosen,
        width,
        renormalizes: true,
        has_bias: false,
        activation,
        companion: None,
    })
}

/// Gives the sparse blocks the mixture, and the model the routers' loss.
pub fn set_experts(
    model: &mut Architecture,
    config: &Config,
    mixture: &Mixture,
    is_sparse: impl Fn(usize) -> bool,
) -> Result<()> {
    for (block, layer) in model.layers.iter_mut().enumerate() {
        if is_sparse(block) {
            layer.feed_forward = FeedForward::Experts(mixture.clone());
            model.router_loss = Some(config.coefficient("router_aux_loss_coef")?.unwrap_or(0.001));
        }
    }
    Ok(())
}
