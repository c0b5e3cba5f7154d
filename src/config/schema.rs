//! The recipe's JSON schema, for editors. Types come from the recipe's own, and descriptions from the manual.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};

use super::aliases;
use super::choices::TrainOn;
use super::devices::{Bytes, DeviceMap, DeviceName, Replicas};
use super::recipe::Recipe;
use super::reference;
use super::sources::{Files, HUB_KEYS, MAX_WEIGHT, layout_keys};
use super::task::RewardScaling;
use super::trackers::{ReportTo, Tracker};
use super::values::{ClassWeights, GradientCheckpointing, Steps, Targets};
use super::variants::{Init, Patterns};

/// Gives a type that is read by hand its schema.
macro_rules! written_as {
    ($($name:ty => $schema:tt)*) => {$(
        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

written_as! {
    Steps => { "type": "number", "minimum": 0 }
    GradientCheckpointing => { "enum": ["auto", true, false] }
    Init => { "enum": [true, "gaussian", "pissa", "loftq"] }
    RewardScaling => { "enum": ["group", "batch", "none", true, false] }
    Targets => { "type": ["string", "array"], "items": { "type": "string" } }
    Bytes => { "type": ["string", "integer"] }
    DeviceName => { "type": "string" }
    DeviceMap => { "type": ["string", "integer", "object"] }
    Replicas => { "anyOf": [{ "const": "auto" }, { "type": "integer", "minimum": 1 }] }
    ClassWeights => { "anyOf": [{ "const": "balanced" }, { "type": "array", "items": { "type": "number" } }] }
    Patterns<usize> => { "type": "object", "additionalProperties": { "type": "integer", "minimum": 1 } }
    Patterns<f64> => { "type": "object", "additionalProperties": { "type": "number" } }
    ReportTo => { "anyOf": [tracker(), { "type": "array", "items": tracker() }] }
    Files => { "anyOf": [source(), { "type": "array", "items": source() }] }
}

/// The further names that the keys with a fixed set of values accept.
const OTHER_VALUES: [(&str, &[&str]); 3] = [
    ("model.quant", &["auto"]),
    ("model.compute_dtype", &["fp32", "float32", "bfloat16", "fp16", "float16"]),
    ("train.optim", &["adamw_bnb_8bit", "adamw_torch_fused"]),
];

fn tracker() -> Value {
    let names = Tracker::ALL.iter().map(Tracker::to_string).chain(["all", "none"].map(String::from));
    json!({ "enum": Vec::from_iter(names) })
}

fn source() -> Value {
    let texts = ["path"].into_iter().chain(HUB_KEYS).chain(layout_keys());
    let mut keys = Value::from_iter(texts.map(|name| (name, json!({ "type": "string" }))));
    keys["data_files"] = json!({ "type": ["string", "array", "object"] });
    keys["train_on"] = json!({ "enum": [TrainOn::Assistant, TrainOn::Last, TrainOn::All] });
    keys["weight"] = json!({ "type": "number", "exclusiveMinimum": 0, "maximum": MAX_WEIGHT });
    keys["max_rows"] = json!({ "type": "integer", "minimum": 1 });
    json!({ "type": ["string", "object"], "properties": keys, "required": ["path"], "additionalProperties": false })
}

fn sweep() -> Value {
    json!({
        "type": "object",
        "properties": {
            "ranks": { "type": "array", "items": { "type": "integer", "minimum": 1 } },
            "alpha": { "enum": ["fixed", "ratio"] },
            "prune": { "type": "boolean" },
            "devices": { "type": "array", "items": { "type": ["string", "integer"] } },
            "grid": { "type": "object" },
        },
    })
}

pub fn schema() -> Value {
    // Editors of TOML know no later draft.
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let derived = settings.into_generator().into_root_schema_for::<Recipe>().to_value();

    let mut sections = json!({ "sweep": sweep() });
    let mut keys = Map::new();
    for key in Recipe::default().entries().into_keys() {
        let (section, name) = key.split_once('.').unwrap_or_default();
        keys.insert(key.clone(), derived["properties"][section]["properties"][name].clone());
    }
    for (key, names) in OTHER_VALUES {
        if let Some(values) = keys[key]["enum"].as_array_mut() {
            values.extend(names.iter().map(|name| json!(name)));
        }
    }
    for (alias, ours) in aliases::accepted() {
        let schema = ours.map_or_else(|| json!({}), |key| keys[key].clone());
        keys.insert(alias, schema);
    }
    for (key, mut schema) in keys {
        if let Some(entries) = schema.as_object_mut() {
            // The derived ones are those of the Rust types. Many real defaults depend on the task.
            entries.retain(|name, _| !["default", "description", "format"].contains(&name.as_str()));
        }
        let (section, name) = key.split_once('.').unwrap_or_default();
        sections[section]["type"] = json!("object");
        sections[section]["properties"][name] = schema;
    }
    for row in reference::rows() {
        let (section, name) = row.key.split_once('.').unwrap_or_default();
        let described = &mut sections[section]["properties"][name]["description"];
        let earlier = described.as_str().map_or(String::new(), |text| format!("{text}\n"));
        *described = json!(earlier + &row.description());
    }
    for section in sections.as_object_mut().into_iter().flat_map(Map::values_mut) {
        section["additionalProperties"] = json!(false);
    }
    json!({
        "$schema": derived["$schema"],
        "title": "A recipe for peft",
        "type": "object",
        "properties": sections,
        "additionalProperties": false,
    })
}
