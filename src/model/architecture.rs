//! What `config.json` says about a model, and the tensors that follow from it.

use std::num::NonZeroU32;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use super::rope::Rope;
use crate::adapter::{Kind, Module};
use crate::error::{Error, Result};

pub const EMBEDDING: &str = "model.embed_tokens";
pub const HEAD: &str = "lm_head";
pub const FINAL_NORM: &str = "model.norm";
pub const BLOCK_NORMS: [&str; 2] = ["input_layernorm", "post_attention_layernorm"];

pub fn block_path(index: usize) -> String {
    format!("model.layers.{index}.")
}

#[derive(Debug, Clone)]
pub struct Architecture {
    pub family: String,
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub blocks: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub max_positions: Option<usize>,
    pub norm_epsilon: f32,
    pub rope: Rope,
    pub window: Option<usize>,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    pub attention_dropout: f32,
    pub tied: bool,
}

#[derive(Deserialize)]
struct Stored {
    vocab_size: NonZeroU32,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_hidden_layers: NonZeroU32,
    num_attention_heads: NonZeroU32,
    num_key_value_heads: Option<NonZeroU32>,
    head_dim: Option<NonZeroU32>,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    sliding_window: Option<NonZeroU32>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    attention_dropout: Option<f32>,
    tie_word_embeddings: Option<bool>,
}

/// Far beyond any model, and low enough that a damaged file cannot make us allocate by it.
const MAX_BLOCKS: usize = 4096;
const MAX_HEAD_DIM: usize = 4096;

impl Architecture {
    /// `path` names `config` in errors.
    pub fn parse(config: &Value, path: &Path) -> Result<Self> {
        Self::from_config(config).map_err(|error| error.at(path.display()))
    }

    fn from_config(config: &Value) -> Result<Self> {
        let family = config["model_type"].as_str().unwrap_or_default();
        if !["llama", "mistral"].contains(&family) {
            let cause = format!("the model family {} is not supported yet", config["model_type"]);
            return Err(Error::input(cause, "use a model whose `model_type` is `llama` or `mistral`"));
        }
        if !config["quantization_config"].is_null() {
            let hint = "use the original model, in f32, f16 or bf16: it is quantized as it loads";
            return Err(Error::input("the model is quantized already", hint));
        }
        for (key, built) in
            [("hidden_act", json!("silu")), ("layer_types", Value::Null), ("is_causal", json!(true))]
        {
            if !config[key].is_null() && config[key] != built {
                return Err(unsupported(key, &config[key]));
            }
        }
        let invalid = |cause: &dyn std::fmt::Display| {
            Error::input(cause, "the file is damaged or incomplete; get it again")
        };
        let stored = Stored::deserialize(config).map_err(|cause| invalid(&cause))?;
        let size = |value: NonZeroU32| value.get() as usize;
        let (llama, heads) = (family == "llama", size(stored.num_attention_heads));
        // Mistral's defaults apply where a key is absent, not where it is null.
        let mistral_default = |key, default| Some(default).filter(|_| !llama && config.get(key).is_none());
        let architecture = Self {
            family: family.to_owned(),
            vocabulary: size(stored.vocab_size),
            hidden: size(stored.hidden_size),
            intermediate: size(stored.intermediate_size),
            blocks: size(stored.num_hidden_layers),
            heads,
            kv_heads: stored
                .num_key_value_heads
                .map(size)
                .or(mistral_default("num_key_value_heads", 8))
                .unwrap_or(heads),
            head_dim: stored.head_dim.map_or(size(stored.hidden_size) / heads, size),
            max_positions: stored.max_position_embeddings,
            norm_epsilon: stored.rms_norm_eps.unwrap_or(1e-6),
            rope: Rope::parse(config)?,
            window: stored
                .sliding_window
                .filter(|_| !llama)
                .map(size)
                .or(mistral_default("sliding_window", 4096)),
            attention_bias: llama && stored.attention_bias == Some(true),
            mlp_bias: llama && stored.mlp_bias == Some(true),
            attention_dropout: stored.attention_dropout.unwrap_or(0.0),
            tied: stored.tie_word_embeddings == Some(true),
        };
        let Self { kv_heads, head_dim, blocks, attention_dropout, .. } = architecture;
        if heads % kv_heads != 0 || head_dim % 2 != 0 || !(2..=MAX_HEAD_DIM).contains(&head_dim) {
            return Err(invalid(&format!(
                "{heads} heads of {head_dim} channels cannot share {kv_heads} key heads"
            )));
        }
        if blocks > MAX_BLOCKS || !(0.0..1.0).contains(&attention_dropout) {
            return Err(invalid(&"`num_hidden_layers` or `attention_dropout` is out of range"));
        }
        Ok(architecture)
    }

    /// The most tokens that a row can have, where positions are learned.
    pub fn position_limit(&self) -> Option<usize> {
        None
    }

    /// Whether every token sees the whole row. Such a model can only classify.
    pub fn is_encoder(&self) -> bool {
        false
    }

    /// A block's linear layers, in the order of use, and whether each has a bias.
    pub(super) fn linears(&self, block: usize) -> [(Module, bool); 7] {
        let (hidden, queries, keys) =
            (self.hidden, self.heads * self.head_dim, self.kv_heads * self.head_dim);
        [
            ("self_attn.q_proj", [queries, hidden], self.attention_bias),
            ("self_attn.k_proj", [keys, hidden], self.attention_bias),
            ("self_attn.v_proj", [keys, hidden], self.attention_bias),
            ("self_attn.o_proj", [hidden, queries], self.attention_bias),
            ("mlp.gate_proj", [self.intermediate, hidden], self.mlp_bias),
            ("mlp.up_proj", [self.intermediate, hidden], self.mlp_bias),
            ("mlp.down_proj", [hidden, self.intermediate], self.mlp_bias),
        ]
        .map(|(name, shape, bias)| {
            (
                Module {
                    path: block_path(block) + name,
                    shape,
                    kind: Kind::Quantized,
                    has_bias: bias,
                    transposed: false,
                },
                bias,
            )
        })
    }

    pub fn modules(&self) -> Vec<Module> {
        let tables = [(EMBEDDING, Kind::Embedding), (HEAD, Kind::LanguageHead)].map(|(path, kind)| Module {
            path: path.to_owned(),
            shape: [self.vocabulary, self.hidden],
            kind,
            has_bias: false,
            transposed: false,
        });
        (0..self.blocks)
            .flat_map(|block| self.linears(block))
            .map(|(module, _)| module)
            .chain(tables)
            .collect()
    }

    /// The name and shape of every tensor, the head's included.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let table = |path| (format!("{path}.weight"), vec![self.vocabulary, self.hidden]);
        let mut tensors = vec![table(EMBEDDING)];
        for block in 0..self.blocks {
            tensors.extend(
                BLOCK_NORMS.map(|norm| (format!("{}{norm}.weight", block_path(block)), vec![self.hidden])),
            );
            for (Module { path, shape, .. }, bias) in self.linears(block) {
                tensors.push((format!("{path}.weight"), shape.to_vec()));
                tensors.extend(bias.then(|| (format!("{path}.bias"), vec![shape[0]])));
            }
        }
        tensors.extend([(format!("{FINAL_NORM}.weight"), vec![self.hidden]), table(HEAD)]);
        tensors
    }
}

pub(super) fn unsupported(key: &str, value: &Value) -> Error {
    Error::input(format!("`{key}` = {value} is not supported yet"), "use a model without that setting")
}
