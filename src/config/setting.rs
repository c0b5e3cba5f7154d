//! One key with its value and its origin, as a provider for figment.

use figment::error::Kind;
use figment::providers::Serialized;
use figment::value::{Dict, Map};
use figment::{Figment, Metadata, Profile, Provider};
use serde::de::DeserializeOwned;
use toml::Value;

use super::aliases;
use super::data::TEMPLATE_ARGUMENTS_KEY;
use super::recipe::Recipe;
use super::spelling::{normalize_paths, other_readings};
use crate::error::{Error, Result};

pub const QUANT_KEY: &str = "model.quant";
/// The keys that together say where the base model is.
pub const BASE_KEYS: [&str; 3] = ["model.name_or_path", "model.revision", "model.gguf_file"];
/// These only say where a run lies, or what it is called.
pub const NAMING_KEYS: [&str; 4] =
    ["train.output_dir", "train.overwrite_output_dir", "train.logging_dir", "train.run_name"];
/// A recipe's sections, in the order in which they are written.
pub const SECTIONS: [&str; 5] = ["model", "lora", "data", "train", "score"];
/// These suit a run to its hardware, and change only its rounding.
pub const HARDWARE_KEYS: &[&str] = &[
    "model.compute_dtype",
    "model.device_map",
    "model.kernels",
    "model.max_memory",
    "train.activation_offloading",
    "train.bf16",
    "train.fp16",
    "train.gradient_checkpointing",
];

/// Keys whose values are paths, which no shell has expanded.
const PATH_KEYS: &[&str] = &[
    "model.name_or_path",
    "lora.init_from",
    "data.train",
    "data.eval",
    "data.chat_template",
    "train.output_dir",
    "train.teacher",
];

#[derive(Clone)]
pub struct Setting {
    pub key: String,
    /// The one template argument that it sets, in the letter case in which it was written.
    pub entry: Option<String>,
    /// A file and its line, a variable, or a flag.
    pub origin: String,
    pub value: Value,
    /// What is tried if `value` has the wrong type: a quoted number as a number, `--set`'s as text.
    other_readings: Vec<Value>,
}

impl Setting {
    pub fn new(key: &str, origin: String, value: Value) -> Self {
        let normalized = |key: &str| key.to_lowercase().replace(['-', ' '], "_");
        let (key, entry) = match key.split_at_checked(TEMPLATE_ARGUMENTS_KEY.len() + 1) {
            Some((table, name)) if normalized(table).strip_suffix('.') == Some(TEMPLATE_ARGUMENTS_KEY) => {
                (TEMPLATE_ARGUMENTS_KEY.to_owned(), Some(name.to_owned()))
            }
            _ => (normalized(key), None),
        };
        Self { key, entry, origin, other_readings: other_readings(&value), value }
    }

    /// A setting whose value is spelt as on a command line: as TOML, or else as bare text.
    pub fn from_text(key: &str, origin: String, text: &str) -> Self {
        match text.parse() {
            Ok(Value::Datetime(_)) | Err(_) => Self::new(key, origin, text.into()),
            // A data set's table with a wrong key is not the name of a file.
            Ok(table @ Value::Table(_)) if PATH_KEYS.contains(&key) => Self::new(key, origin, table),
            Ok(value) => {
                let mut setting = Self::new(key, origin, value);
                setting.other_readings.insert(0, text.into());
                setting
            }
        }
    }

    /// The same setting under our keys, so that an alias overrides them and is overridden by them.
    pub fn without_alias(self) -> Vec<Self> {
        let Some(ours) = aliases::translate(&self.key, &self.value) else { return vec![self] };
        let renamed = |(key, value): (&str, Value)| Self {
            key: key.to_owned(),
            entry: None,
            origin: format!("{} (as `{}`)", self.origin, self.key),
            value,
            other_readings: self.other_readings.clone(),
        };
        ours.into_iter().map(renamed).collect()
    }

    fn readings(&self) -> impl Iterator<Item = &Value> {
        std::iter::once(&self.value).chain(&self.other_readings)
    }

    /// The value of a key that is not the recipe's. `expected` describes its type in the error.
    pub fn read<T: DeserializeOwned>(&self, expected: &str) -> Result<T> {
        let found = self.readings().find_map(|value| value.clone().try_into().ok());
        found.ok_or_else(|| self.wrong_value(expected))
    }

    /// Overrides this key in `recipe`, with the first reading of the value that fits the key, if one does.
    pub fn merge_into(&self, recipe: Figment) -> Result<Figment> {
        let fitting = self.readings().find(|value| self.extract_alone(value).is_ok());
        let mut value = fitting.unwrap_or(&self.value).clone();
        // figment would read `quant = 1` as the second of the key's choices. As text, it is refused with them.
        if !value.is_str() && self.is_choice() {
            value = value.to_string().into();
        }
        if PATH_KEYS.contains(&self.key.as_str()) {
            normalize_paths(&mut value)
                .map_err(|error| error.at(format!("{}: `{}`", self.origin, self.key)))?;
        }
        // figment merges tables key by key, but a later `device_map` must replace an earlier one whole.
        let cleared = recipe.merge(Serialized::default(&self.key, ()));
        Ok(cleared.merge(Reading { setting: self, value: &value }))
    }

    fn extract_alone(&self, value: &Value) -> Result<(), Kind> {
        let recipe = Figment::from(Reading { setting: self, value }).extract::<Recipe>();
        recipe.map(drop).map_err(|error| error.kind)
    }

    /// Whether the key takes one of a fixed set of names.
    fn is_choice(&self) -> bool {
        matches!(self.extract_alone(&"".into()), Err(Kind::UnknownVariant(..)))
    }

    /// Explains why figment could not give this setting its key's type.
    pub fn explain(&self, error: &figment::Error) -> Error {
        let expected = match &error.kind {
            Kind::InvalidType(_, expected)
            | Kind::InvalidValue(_, expected)
            | Kind::InvalidLength(_, expected) => describe_type(expected).to_owned(),
            Kind::UnknownVariant(_, names) if self.key == QUANT_KEY => {
                format!("`auto`, or {}", figment::error::OneOf(names))
            }
            Kind::UnknownVariant(_, names) => figment::error::OneOf(names).to_string(),
            // The recipe's own types word their errors as "expected ...".
            other => other.to_string().trim_start_matches("expected ").to_owned(),
        };
        self.wrong_value(&expected)
    }

    fn wrong_value(&self, expected: &str) -> Error {
        let cause = format!("`{}` cannot be {}", self.key, self.value);
        Error::input(cause, format!("give {expected}")).at(&self.origin)
    }
}

/// Puts serde's name for a type into a user's words.
fn describe_type(name: &str) -> &str {
    match name {
        "usize" | "u64" => "a whole number that is not negative",
        "a nonzero usize" => "a whole number above 0",
        "i64" => "a whole number",
        "f64" => "a number",
        "a boolean" => "true or false",
        "a sequence" => "a list, in square brackets",
        "path string" | "a string" => "text in quotes",
        other => other,
    }
}

/// A setting with one reading of its value.
struct Reading<'a> {
    setting: &'a Setting,
    value: &'a Value,
}

impl Provider for Reading<'_> {
    fn metadata(&self) -> Metadata {
        Metadata::named(self.setting.origin.clone())
    }

    fn data(&self) -> Result<Map<Profile, Dict>, figment::Error> {
        match self.value {
            // TOML's dates serialize as a private struct.
            Value::Datetime(date) => Serialized::default(&self.setting.key, date.to_string()).data(),
            value => Serialized::default(&self.setting.key, value).data(),
        }
    }
}
