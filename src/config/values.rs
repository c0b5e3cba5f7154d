//! Values that can be written in more than one way.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A number of steps or, below 1, a share of the run.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "f64")]
pub struct Steps(f64);

impl Steps {
    pub fn whole(steps: u32) -> Self {
        Self(steps.into())
    }

    pub fn of(self, total: usize) -> usize {
        (if self.0 < 1.0 { (self.0 * total as f64).ceil() } else { self.0 }) as usize
    }

    pub fn is_zero(self) -> bool {
        self.0 == 0.0
    }
}

impl TryFrom<f64> for Steps {
    type Error = &'static str;

    fn try_from(value: f64) -> Result<Self, Self::Error> {
        let valid = (0.0..1.0).contains(&value) || ((1.0..1e15).contains(&value) && value.fract() == 0.0);
        valid.then_some(Self(value)).ok_or("expected a whole number of steps, or a share of the run below 1")
    }
}

impl Serialize for Steps {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0.fract() == 0.0 {
            serializer.serialize_u64(self.0 as u64)
        } else {
            serializer.serialize_f64(self.0)
        }
    }
}

/// `train.gradient_checkpointing`: `"auto"`, `true` or `false`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub enum GradientCheckpointing {
    /// Only as many blocks are recomputed as memory requires.
    Auto,
    On,
    Off,
}

impl TryFrom<Value> for GradientCheckpointing {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            Value::Bool(true) => Ok(Self::On),
            Value::Bool(false) => Ok(Self::Off),
            Value::String(text) if text == "auto" => Ok(Self::Auto),
            _ => Err("expected \"auto\", true or false"),
        }
    }
}

impl From<GradientCheckpointing> for Value {
    fn from(setting: GradientCheckpointing) -> Self {
        match setting {
            GradientCheckpointing::Auto => "auto".into(),
            GradientCheckpointing::On => true.into(),
            GradientCheckpointing::Off => false.into(),
        }
    }
}

/// PEFT's `target_modules`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected \"all-linear\", a list of module names, or a regular expression")]
pub enum Targets {
    /// `all-linear`, or a regular expression for a module's whole path.
    Pattern(String),
    /// Whole paths, or their endings after a dot.
    Names(Vec<String>),
}

impl Targets {
    pub fn all_linear() -> Self {
        Self::Pattern("all-linear".to_owned())
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected \"balanced\", or a list with a weight for each label")]
pub enum ClassWeights {
    Given(Vec<f64>),
    Named(Balanced),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Balanced {
    #[serde(rename = "balanced")]
    Balanced,
}
