//! The model families, one in each file.
//!
//! A family's `read` takes `config.json` in the spellings of transformers 4 and 5, with that library's defaults.

mod bert;
mod common;
mod distilbert;
mod gemma2;
mod gemma3;
mod gpt2;
mod layoutlmv2;
mod llama;
mod mistral;
mod phi3;
mod qwen2;
mod qwen3;
mod roberta;
mod xlm_roberta;

use std::path::Path;

use serde_json::{Value, json};

use super::architecture::Architecture;
use super::config_json::{Config, invalid};
use super::family::Family;
use crate::error::{Error, Result, quoted};

type Read = fn(&Config, &'static Family) -> Result<Architecture>;

const FAMILIES: &[(&Family, Read)] = &[
    (&llama::FAMILY, llama::read),
    (&mistral::FAMILY, mistral::read),
    (&phi3::FAMILY, phi3::read),
    (&qwen2::FAMILY, qwen2::read),
    (&qwen3::FAMILY, qwen3::read),
    (&gemma2::FAMILY, gemma2::read),
    (&gemma3::FAMILY, gemma3::read),
    (&gpt2::FAMILY, gpt2::read),
    (&bert::FAMILY, bert::read),
    (&roberta::FAMILY, roberta::read),
    (&xlm_roberta::FAMILY, roberta::read),
    (&distilbert::FAMILY, distilbert::read),
    (&layoutlmv2::FAMILY, layoutlmv2::read),
];

/// These are far beyond any model, and low enough that a damaged file cannot exhaust the memory.
const MAX_HEAD_DIM: usize = 4096;
const MAX_ATTENTION_WIDTH: usize = 1 << 17;

fn find(config: &Value) -> Option<(&'static Family, Read)> {
    FAMILIES.iter().copied().find(|(family, _)| config["model_type"] == family.model_type)
}

impl Family {
    /// The family that a `config.json` names, if it is supported.
    pub fn of(config: &Value) -> Option<&'static Self> {
        find(config).map(|(family, _)| family)
    }

    /// The modules that only hold a model's parts, in any family: first the roots, such as `bert.`, and then those
    /// around the list of blocks, such as `encoder.`.
    pub fn containers() -> Vec<&'static str> {
        let all_names = FAMILIES.iter().map(|(family, _)| family.names);
        let roots = all_names.clone().map(|names| names.root);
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
        read(&Config(config.clone())).map_err(|error| error.at(path.display()))
    }
}

fn read(config: &Config) -> Result<Architecture> {
    let Some((family, read_family)) = find(&config.0) else {
        let supported = quoted(FAMILIES.iter().map(|(family, _)| family.model_type));
        return Err(Error::input(
            format!("the model family {} is not supported yet", config.0["model_type"]),
            format!("use a model whose `model_type` is one of {supported}"),
        ));
    };
    config.require("add_cross_attention", false)?;
    config.require("pruned_heads", json!({}))?;
    let architecture = read_family(config, family)?;
    check_heads(&architecture)?;
    config.require("is_causal", architecture.causal)?;
    Ok(architecture)
}

fn check_heads(architecture: &Architecture) -> Result<()> {
    let Architecture { heads, kv_heads, head_dim, .. } = *architecture;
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
    if !architecture.ropes.iter().all(|rope| rope.fits(head_dim)) {
        return Err(invalid(format!("RoPE does not fit heads of {head_dim} channels")));
    }
    Ok(())
}
