//! The model families, one in each file.
//!
//! A family's `read` takes `config.json` in the spellings of transformers 4 and 5, with that library's defaults.

mod bert;
mod common;
mod distilbert;
mod gemma2;
mod gemma3;
mod gemma4;
mod gpt2;
mod gpt_oss;
mod layoutlmv2;
mod lfm2;
mod lfm3;
mod llama;
mod ministral3;
mod mistral;
mod mixtral;
mod modernbert;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod roberta;
mod smollm3;
mod xlm_roberta;

use std::path::Path;

use serde_json::{Value, json};

use super::architecture::Architecture;
use super::config_json::{Config, invalid, unsupported};
use super::family::{Family, Wrapper};
use super::parts::SelfAttention;
use crate::error::{Error, Result, quoted};

type Read = fn(&Config, &'static Family) -> Result<Architecture>;

const FAMILIES: &[(&Family, Read)] = &[
    (&llama::FAMILY, llama::read),
    (&smollm3::FAMILY, smollm3::read),
    (&mistral::FAMILY, mistral::read),
    (&ministral3::FAMILY, ministral3::read),
    (&mixtral::FAMILY, mixtral::read),
    (&phi3::FAMILY, phi3::read),
    (&qwen2::FAMILY, qwen2::read),
    (&qwen3::FAMILY, qwen3::read),
    (&qwen3_moe::FAMILY, qwen3_moe::read),
    (&qwen3_5::FAMILY, qwen3_5::read),
    (&qwen3_5_moe::FAMILY, qwen3_5_moe::read),
    (&gemma2::FAMILY, gemma2::read),
    (&gemma3::FAMILY, gemma3::read),
    (&gemma4::FAMILY, gemma4::read),
    (&lfm2::FAMILY, lfm2::read),
    (&lfm3::FAMILY, lfm3::read),
    (&gpt_oss::FAMILY, gpt_oss::read),
    (&gpt2::FAMILY, gpt2::read),
    (&bert::FAMILY, bert::read),
    (&roberta::FAMILY, roberta::read),
    (&xlm_roberta::FAMILY, roberta::read),
    (&distilbert::FAMILY, distilbert::read),
    (&modernbert::FAMILY, modernbert::read),
    (&layoutlmv2::FAMILY, layoutlmv2::read),
];

const WRAPPERS: &[&Wrapper] =
    &[&gemma3::WRAPPER, &gemma4::WRAPPER, &ministral3::WRAPPER, &qwen3_5::WRAPPER, &qwen3_5_moe::WRAPPER];

/// These are far beyond any model, and low enough that a damaged file cannot exhaust the memory.
const MAX_HEAD_DIM: usize = 4096;
const MAX_ATTENTION_WIDTH: usize = 1 << 17;

fn find(model_type: &Value) -> Option<(&'static Family, Read)> {
    FAMILIES.iter().copied().find(|(family, _)| *model_type == family.model_type)
}

/// Some of Mistral's configs give the text model's type at the top, and only their class tells.
fn wrapper_of(config: &Value) -> Option<&'static Wrapper> {
    let has_class = |wrapper: &Wrapper| {
        config[Wrapper::CONFIG_KEY].is_object()
            && config["architectures"][0] == format!("{}ForConditionalGeneration", wrapper.class_prefix)
    };
    WRAPPERS.iter().copied().find(|wrapper| config["model_type"] == wrapper.model_type || has_class(wrapper))
}

/// The config of the text model, which is the whole of it unless that is wrapped.
fn text_config(config: &Value) -> Config {
    match wrapper_of(config) {
        Some(wrapper) => Config(config[Wrapper::CONFIG_KEY].clone())
            .with_defaults(json!({ "model_type": wrapper.text_type })),
        None => Config(config.clone()),
    }
}

impl Family {
    /// The family that a `config.json` names, or that it wraps, if it is supported.
    pub fn of(config: &Value) -> Option<&'static Self> {
        find(&text_config(config).0["model_type"]).map(|(family, _)| family)
    }

    pub(super) fn all() -> impl Iterator<Item = &'static Self> {
        FAMILIES.iter().map(|(family, _)| *family)
    }

    /// transformers' class of its language model.
    pub(super) fn language_class(&self) -> String {
        match self.class_prefix {
            "GPT2" => "GPT2LMHeadModel".to_owned(),
            prefix => format!("{}ForCausalLM", prefix.trim_end_matches("Text")),
        }
    }

    /// The modules that only hold a model's parts, in any family: first the roots, such as `bert.`, and then those
    /// around the list of blocks, such as `encoder.`.
    pub fn containers() -> Vec<&'static str> {
        let all_names = FAMILIES.iter().map(|(family, _)| family.names);
        let roots = [Wrapper::ROOT, "language_model.model."]
            .into_iter()
            .chain(all_names.clone().map(|names| names.root));
        let around_blocks = all_names.filter_map(|names| {
            let dot = names.blocks.trim_end_matches('.').rfind('.')?;
            Some(&names.blocks[..=dot])
        });
        roots.chain(around_blocks).collect()
    }
}

impl Architecture {
    /// `path` names `config` in errors.
    pub fn parse(config: &Value, path: &Path) -> Result<Self> {
        read_whole(config).map_err(|error| error.at(path.display()))
    }
}

fn read_whole(config: &Value) -> Result<Architecture> {
    let Some(wrapper) = wrapper_of(config) else { return read(&text_config(config)) };
    let in_text = |error: Error| error.at(format!("`{}`", Wrapper::CONFIG_KEY));
    let mut architecture = read(&text_config(config)).map_err(in_text)?;
    if architecture.is_encoder() || architecture.names.root != llama::NAMES.root {
        return Err(in_text(unsupported("model_type", &architecture.family.model_type.into())));
    }
    architecture.wrapper = Some(wrapper);
    architecture.tied |= Config(config.clone()).flag("tie_word_embeddings")?;
    Ok(architecture)
}

fn read(config: &Config) -> Result<Architecture> {
    let Some((family, read_family)) = find(&config.0["model_type"]) else {
        let families = FAMILIES.iter().map(|(family, _)| family.model_type);
        let supported = quoted(families.chain(WRAPPERS.iter().map(|wrapper| wrapper.model_type)));
        return Err(Error::input(
            format!("the model family {} is not supported yet", config.0["model_type"]),
            format!("use a model whose `model_type` is one of {supported}"),
        ));
    };
    config.require("add_cross_attention", false)?;
    config.require("pruned_heads", json!({}))?;
    let architecture = read_family(config, family)?;
    for attention in architecture.attentions() {
        check_heads(&architecture, attention)?;
    }
    config.require("is_causal", architecture.causal)?;
    Ok(architecture)
}

fn check_heads(architecture: &Architecture, attention: &SelfAttention) -> Result<()> {
    let SelfAttention { heads, kv_heads, head_dim, .. } = *attention;
    if heads % kv_heads != 0 || !(1..=MAX_HEAD_DIM).contains(&head_dim) {
        return Err(invalid(format!(
            "{heads} heads of {head_dim} channels cannot share {kv_heads} key heads"
        )));
    }
    if heads * head_dim > MAX_ATTENTION_WIDTH {
        let cause =
            format!("{heads} heads of {head_dim} channels pass the limit of {MAX_ATTENTION_WIDTH} in all");
        return Err(invalid(cause));
    }
    let rope = attention.rope.map(|index| &architecture.ropes[index]);
    if rope.is_some_and(|rope| rope.head_dim != head_dim || !rope.fits()) {
        return Err(invalid(format!("RoPE does not fit heads of {head_dim} channels")));
    }
    Ok(())
}
