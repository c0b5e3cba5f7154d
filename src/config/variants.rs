//! The values that choose a variant of LoRA.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// PEFT's `init_lora_weights`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub enum Init {
    #[default]
    Uniform,
    Gaussian,
    Pissa,
    Loftq,
}

impl Init {
    /// Whether the adapter is initialized from a decomposition of the base's weights.
    pub fn decomposes(self) -> bool {
        matches!(self, Self::Pissa | Self::Loftq)
    }
}

impl From<Init> for Value {
    fn from(init: Init) -> Self {
        match init {
            Init::Uniform => true.into(),
            Init::Gaussian => "gaussian".into(),
            Init::Pissa => "pissa".into(),
            Init::Loftq => "loftq".into(),
        }
    }
}

impl TryFrom<Value> for Init {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let mut all = [Self::Uniform, Self::Gaussian, Self::Pissa, Self::Loftq].into_iter();
        all.find(|init| Value::from(*init) == value).ok_or(r#"expected true, "gaussian", "pissa" or "loftq""#)
    }
}

/// PEFT's `rank_pattern` or `alpha_pattern`. The first entry that matches wins, so the order is kept.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Patterns<T>(pub Vec<(String, T)>);

impl<T: Copy> Patterns<T> {
    pub fn values(&self) -> impl Iterator<Item = T> {
        self.0.iter().map(|(_, value)| *value)
    }

    pub fn add_if_absent(&mut self, pattern: &str, value: T) {
        if self.0.iter().all(|(known, _)| known != pattern) {
            self.0.push((pattern.to_owned(), value));
        }
    }

    /// Puts the entries into the order of `patterns`.
    pub(super) fn sort_as(&mut self, patterns: &[&str]) {
        self.0.sort_by_key(|(pattern, _)| patterns.iter().position(|other| other == pattern));
    }

    pub fn map(&self, change: impl Fn(T) -> T) -> Self {
        Self(self.0.iter().map(|(pattern, value)| (pattern.clone(), change(*value))).collect())
    }
}

impl<T: Serialize> Serialize for Patterns<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(pattern, value)| (pattern, value)))
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Patterns<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct InOrder<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for InOrder<T> {
            type Value = Patterns<T>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(r#"a table such as { q_proj = 8, "layers.0.mlp.up_proj" = 4 }"#)
            }

            fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
                std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Patterns)
            }
        }

        deserializer.deserialize_map(InOrder(PhantomData))
    }
}
