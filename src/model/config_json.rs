//! Checked access to the values in a model's `config.json`.

use peft_kernels::Activation;
use serde_json::Value;

use crate::error::{Error, Result};

/// The two kinds of attention in `layer_types`.
pub const FULL: &str = "full_attention";
pub const SLIDING: &str = "sliding_attention";

/// These are far beyond any model, and low enough that a damaged file cannot exhaust the memory.
pub const MAX_BLOCKS: usize = 4096;
const MAX_WIDTH: usize = 1 << 16;
pub const MAX_MLP_WIDTH: usize = 1 << 20;
/// The most experts, heads of a delta net, or taps of a convolution.
const MAX_SMALL_COUNT: usize = 1024;
/// The most rows of a table: of tokens, of their types, or of a classifier's labels.
const MAX_TABLE_ROWS: usize = 1 << 22;
const MAX_POSITIONS: usize = 1 << 27;

/// The greatest value of a size, under each family's name for it.
fn limit_of(key: &str) -> usize {
    match key {
        "num_hidden_layers" | "n_layer" | "n_layers" => MAX_BLOCKS,
        "hidden_size" | "n_embd" | "dim" | "head_dim" | "global_head_dim" => MAX_WIDTH,
        "hidden_size_per_layer_input" | "num_global_key_value_heads" => MAX_WIDTH,
        "linear_num_key_heads" | "linear_num_value_heads" => MAX_SMALL_COUNT,
        "num_experts" | "num_local_experts" | "conv_L_cache" | "linear_conv_kernel_dim" => MAX_SMALL_COUNT,
        "num_attention_heads" | "num_key_value_heads" | "n_head" | "n_heads" => MAX_WIDTH,
        "intermediate_size" | "n_inner" | "hidden_dim" | "block_ff_dim" | "block_multiple_of" => {
            MAX_MLP_WIDTH
        }
        "moe_intermediate_size" | "shared_expert_intermediate_size" => MAX_MLP_WIDTH,
        "vocab_size" | "type_vocab_size" | "vocab_size_per_layer_input" => MAX_TABLE_ROWS,
        "max_position_embeddings" | "n_positions" => MAX_POSITIONS,
        _ => u32::MAX as usize,
    }
}

pub fn unsupported(key: &str, value: &Value) -> Error {
    Error::input(format!("`{key}` = {value} is not supported yet"), "use a model without that setting")
}

pub fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::input(cause, "the file is damaged or incomplete; get it again")
}

#[derive(Clone)]
pub struct Config(pub Value);

impl Config {
    /// Fills in the absent keys. A key that is null stays null, as it does in transformers.
    pub fn with_defaults(&self, defaults: Value) -> Self {
        let mut merged = defaults;
        for (key, value) in self.0.as_object().into_iter().flatten() {
            merged[key] = value.clone();
        }
        Self(merged)
    }

    /// `expected` describes the values that `convert` accepts.
    fn get<T>(&self, key: &str, expected: &str, convert: impl Fn(&Value) -> Option<T>) -> Result<Option<T>> {
        let value = &self.0[key];
        if value.is_null() {
            return Ok(None);
        }
        match convert(value) {
            Some(converted) => Ok(Some(converted)),
            None => Err(invalid(format!("`{key}` is {value}, not {expected}"))),
        }
    }

    pub fn count(&self, key: &str) -> Result<Option<usize>> {
        let limit = limit_of(key);
        if self.0[key].as_f64().is_some_and(|number| number > limit as f64) {
            return Err(invalid(format!("`{key}` is {}, and the limit is {limit}", self.0[key])));
        }
        self.get(key, "a whole number", |value| usize::try_from(value.as_u64()?).ok())
    }

    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        match self.count(key)? {
            Some(0) => Err(invalid(format!("`{key}` is 0"))),
            size => Ok(size),
        }
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.optional_size(key)?.ok_or_else(|| invalid(format!("`{key}` is missing")))
    }

    pub fn positive(&self, key: &str) -> Result<Option<f32>> {
        self.get(key, "a number above 0 that fits 32 bits", as_positive)
    }

    /// What a norm adds to a variance.
    pub fn epsilon(&self, key: &str) -> Result<Option<f32>> {
        self.get(key, "a number between 0 and 1", |value| as_positive(value).filter(|number| *number < 1.0))
    }

    pub fn rate(&self, key: &str) -> Result<Option<f32>> {
        self.get(key, "a rate below 1", |value| as_f32(value).filter(|rate| (0.0..1.0).contains(rate)))
    }

    /// A number that may be 0.
    pub fn coefficient(&self, key: &str) -> Result<Option<f32>> {
        self.get(key, "a number from 0 on", |value| {
            as_f32(value).filter(|number| number.is_finite() && *number >= 0.0)
        })
    }

    pub fn counts(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.get(key, "a list of whole numbers", |value| serde_json::from_value(value.clone()).ok())
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key, "true or false", Value::as_bool)?.unwrap_or(false))
    }

    /// Refuses any value but `supported` for a setting that would change the maths.
    pub fn require(&self, key: &str, supported: impl Into<Value>) -> Result<()> {
        let value = &self.0[key];
        if value.is_null() || *value == supported.into() { Ok(()) } else { Err(unsupported(key, value)) }
    }

    pub fn activation(&self, key: &str) -> Result<Activation> {
        match self.0[key].as_str() {
            Some("silu" | "swish") => Ok(Activation::Silu),
            Some("gelu" | "gelu_python") => Ok(Activation::Gelu),
            Some("gelu_new" | "gelu_pytorch_tanh" | "gelu_fast") => Ok(Activation::GeluTanh),
            _ => Err(unsupported(key, &self.0[key])),
        }
    }

    pub fn blocks(&self) -> Result<usize> {
        self.size("num_hidden_layers")
    }

    /// Each block's entry of `layer_types`, which must be one of `known`. Without that list, `usual` gives them.
    pub fn layer_types(
        &self,
        known: &[&'static str],
        usual: impl Fn(usize) -> &'static str,
    ) -> Result<Vec<&'static str>> {
        let types = &self.0["layer_types"];
        let type_of = |block: usize| {
            if types.is_null() {
                return Ok(usual(block));
            }
            known
                .iter()
                .copied()
                .find(|name| types[block] == *name)
                .ok_or_else(|| unsupported("layer_types", &types[block]))
        };
        (0..self.blocks()?).map(type_of).collect()
    }

    /// Each block's window. `layer_types` says which blocks have one, or else `slides` does.
    pub fn windows(
        &self,
        window: Option<usize>,
        slides: impl Fn(usize) -> bool,
    ) -> Result<Vec<Option<usize>>> {
        let known: &[_] = if window.is_some() { &[FULL, SLIDING] } else { &[FULL] };
        let types = self.layer_types(known, |block| if slides(block) { SLIDING } else { FULL })?;
        Ok(types.into_iter().map(|name| window.filter(|_| name == SLIDING)).collect())
    }
}

fn as_f32(value: &Value) -> Option<f32> {
    value.as_f64().map(|number| number as f32)
}

/// `None` also for a number that becomes 0 or infinite in 32 bits.
pub fn as_positive(value: &Value) -> Option<f32> {
    as_f32(value).filter(|number| number.is_normal() && *number > 0.0)
}
