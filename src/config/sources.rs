//! The sources of `data.train` and `data.eval`: where their rows are, how many to take, and how to read them.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::choices::TrainOn;
use crate::error::{Result, closest, quoted};
use crate::hub::HubSplit;

/// A source that sets one of these takes none of the others from `[data]`.
pub(super) const TEMPLATE_KEYS: [&str; 12] = [
    "messages",
    "user",
    "assistant",
    "prompt",
    "completion",
    "chosen",
    "rejected",
    "text",
    "text_pair",
    "anchor",
    "positive",
    "negative",
];
/// A source replaces each of these by itself.
const SINGLE_KEYS: [&str; 3] = ["system", "label", "train_on"];
pub(super) const HUB_KEYS: [&str; 4] = ["name", "split", "revision", "data_files"];
pub(super) const MAX_WEIGHT: f64 = 100.0;

/// The keys of `[data]` that a source may have its own value for.
pub(super) fn layout_keys() -> impl Iterator<Item = &'static str> {
    TEMPLATE_KEYS.into_iter().chain(SINGLE_KEYS)
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct Files(pub Vec<Source>);

#[derive(Debug, Clone, Default, Serialize)]
#[serde(into = "Value")]
pub struct Source {
    /// Its path is a file, a glob, a folder, or the id of a data set on the Hub.
    location: HubSplit,
    is_table: bool,
    /// How often an epoch has each of its rows.
    pub weight: Option<f64>,
    pub max_rows: Option<NonZeroUsize>,
    /// Its own values for the [`layout_keys`].
    pub(super) layout: BTreeMap<&'static str, String>,
}

impl Source {
    pub fn at(path: &str) -> Self {
        Self { location: HubSplit::named(path), ..Self::default() }
    }

    /// Whether `name`, under `[data]`, is one of the templates that make up a layout.
    pub fn is_template(name: &str) -> bool {
        TEMPLATE_KEYS.contains(&name)
    }

    pub fn path(&self) -> &str {
        &self.location.path
    }

    pub(super) fn set_path(&mut self, path: String) {
        self.location.path = path;
    }

    pub fn on_hub(&self) -> Option<HubSplit> {
        if !self.is_table {
            return HubSplit::from_bare(self.path());
        }
        self.location.is_meant_by_table().then(|| self.location.clone())
    }

    /// What names its rows, whatever their commit and however they are read.
    pub fn identity(&self) -> Value {
        let mut location = serde_json::json!(self.location);
        location["revision"] = Value::Null;
        location
    }

    pub fn names_file(&self, file: &Path) -> bool {
        let named = Path::new(self.path()).canonicalize();
        named.is_ok_and(|named| file.canonicalize().is_ok_and(|file| file == named))
    }

    /// The rows at `path`, read as this source's are.
    pub fn with_path(&self, path: &str) -> Self {
        Self { is_table: self.has_layout(), layout: self.layout.clone(), ..Self::at(path) }
    }

    pub fn has_layout(&self) -> bool {
        !self.layout.is_empty()
    }

    /// Whether the setting `name` of `[data]` does not hold for this source.
    pub(super) fn replaces(&self, name: &str) -> bool {
        let has = |name: &str| self.layout.contains_key(name);
        match name {
            _ if has(name) => true,
            // These are for the chats of the other sources.
            "system" => has("prompt") || has("text"),
            "as_chat" | "chat_template_kwargs" => has("prompt"),
            _ => TEMPLATE_KEYS.contains(&name) && TEMPLATE_KEYS.into_iter().any(has),
        }
    }

    fn from_table(table: Map<String, Value>) -> Result<Self, String> {
        let mut source = Self { is_table: true, ..Self::default() };
        let mut location = Map::new();
        for (key, value) in table {
            if key == "path" || HUB_KEYS.contains(&key.as_str()) {
                location.insert(key, value);
            } else if key == "weight" {
                let weight = value.as_f64().filter(|weight| *weight > 0.0 && *weight <= MAX_WEIGHT);
                source.weight =
                    Some(weight.ok_or(format!("expected a `weight` above 0, and at most {MAX_WEIGHT}"))?);
            } else if key == "max_rows" {
                let count = serde_json::from_value(value);
                source.max_rows = Some(count.map_err(|_| "expected a whole number above 0 in `max_rows`")?);
            } else {
                let name = layout_keys().find(|name| *name == key).ok_or_else(|| unknown_key(&key))?;
                let text = value.as_str().ok_or(format!("expected text in quotes in `{name}`"))?;
                source.layout.insert(name, text.to_owned());
            }
        }
        if source.layout.contains_key("train_on") && source.train_on().is_none() {
            return Err(r#"expected "assistant", "last" or "all" in `train_on`"#.to_owned());
        }
        source.location = serde_json::from_value(location.into())
            .map_err(|_| "expected a `path`, and text in quotes in `name`, `split` and `revision`")?;
        Ok(source)
    }

    pub(super) fn train_on(&self) -> Option<TrainOn> {
        serde_json::from_value(self.layout.get("train_on")?.as_str().into()).ok()
    }
}

fn unknown_key(key: &str) -> String {
    let known = || ["path", "weight", "max_rows"].into_iter().chain(HUB_KEYS).chain(layout_keys());
    // `load_dataset` and other trainers have these names for a configuration.
    let is_configuration = ["config", "subset"].contains(&key);
    match closest(key, known()).or(is_configuration.then_some("name")) {
        Some(meant) => format!("expected `{meant}` in place of `{key}`"),
        None => format!("expected a source without `{key}`; its keys are {}", quoted(known())),
    }
}

impl From<Source> for Value {
    fn from(source: Source) -> Self {
        if !source.is_table {
            return source.path().into();
        }
        let mut table = serde_json::json!(source.location);
        if let Some(weight) = source.weight {
            table["weight"] = weight.into();
        }
        if let Some(count) = source.max_rows {
            table["max_rows"] = count.get().into();
        }
        for (name, value) in source.layout {
            table[name] = value.into();
        }
        table
    }
}

impl TryFrom<Value> for Files {
    type Error = String;

    fn try_from(given: Value) -> Result<Self, Self::Error> {
        let source = |given: Value| match given {
            Value::String(path) => Ok(Source::at(&path)),
            Value::Object(table) => Source::from_table(table),
            _ => Err("expected a file, a glob, a Hub data set, a table with a `path`, or a list of them"
                .to_owned()),
        };
        match given {
            Value::Array(sources) => sources.into_iter().map(source).collect::<Result<_, _>>().map(Self),
            one => Ok(Self(vec![source(one)?])),
        }
    }
}

#[cfg(test)]
impl From<std::path::PathBuf> for Files {
    fn from(path: std::path::PathBuf) -> Self {
        Self(vec![Source::at(&path.display().to_string())])
    }
}

impl Files {
    /// Replaces each Hub data set with its pinned form. `key` is the recipe's.
    pub(super) fn pin(&mut self, key: &str) -> Result<()> {
        for source in &mut self.0 {
            if let Some(split) = source.on_hub() {
                source.location = split.pinned(key)?;
                source.is_table = true;
            }
        }
        Ok(())
    }
}
