//! Checked access to the values in a model's `config.json`.

use peft_kernels::Activation;
use serde_json::Value;

use crate::error::{Error, Result};

/// This is far beyond any model, and low enough that a damaged file cannot exhaust the memory.
const MAX_BLOCKS: usize = 4096;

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
        self.get(key, "a whole number", |value| Some(u32::try_from(value.as_u64()?).ok()? as usize))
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
        self.get(key, "a number above 0", |value| as_f32(value).filter(|number| *number > 0.0))
    }

    pub fn rate(&self, key: &str) -> Result<Option<f32>> {
        self.get(key, "a rate below 1", |value| as_f32(value).filter(|rate| (0.0..1.0).contains(rate)))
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
        let blocks = self.size("num_hidden_layers")?;
        if blocks > MAX_BLOCKS {
            return Err(invalid("`num_hidden_layers` is out of range"));
        }
        Ok(blocks)
    }

    /// Each block's window. `layer_types` says which blocks have one, or else `slides` does.
    pub fn windows(
        &self,
        window: Option<usize>,
        slides: impl Fn(usize) -> bool,
    ) -> Result<Vec<Option<usize>>> {
        let types = &self.0["layer_types"];
        let window_of = |block: usize| match types[block].as_str() {
            _ if types.is_null() => Ok(window.filter(|_| slides(block))),
            Some("full_attention") => Ok(None),
            Some("sliding_attention") if window.is_some() => Ok(window),
            _ => Err(unsupported("layer_types", &types[block])),
        };
        (0..self.blocks()?).map(window_of).collect()
    }
}

fn as_f32(value: &Value) -> Option<f32> {
    value.as_f64().map(|number| number as f32)
}
