//! A base model before its weights are loaded: all that bad input can be found by.

use std::collections::{BTreeMap, BTreeSet};

use candle_core::DType;
use serde::Deserialize;

use super::architecture::{Architecture, HEAD};
use super::devices;
use crate::config::{self, Quant, Recipe};
use crate::error::{Error, Result};
use crate::files::hub::{CONFIG, ModelFiles};
use crate::files::tensors::TensorFiles;
use crate::files::{damaged, read_json};
use crate::ops::{Format, Place};
use crate::quant::four_bit::{FP4, NF4};

pub const WEIGHTS_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";

pub struct Base {
    pub files: ModelFiles,
    /// `config.json` as it is.
    pub config: serde_json::Value,
    pub architecture: Architecture,
    /// That of the blocks' linear layers.
    pub format: Format,
    pub quant: Quant,
    pub place: Place,
}

/// A model's tensors, checked against its architecture.
pub struct Weights {
    pub files: TensorFiles,
    /// The names and shapes of those that the model uses.
    pub used: Vec<(String, Vec<usize>)>,
}

fn format_of(quant: Quant, double: bool) -> Format {
    match quant {
        Quant::Nf4 => Format::FourBit { levels: &NF4, double },
        Quant::Fp4 => Format::FourBit { levels: &FP4, double },
        Quant::Int8 => Format::Int8,
        Quant::None => Format::Dense,
    }
}

impl Base {
    pub fn open(recipe: &Recipe) -> Result<Self> {
        let settings = &recipe.model;
        let files = ModelFiles::locate(&settings.name_or_path, &settings.revision)
            .map_err(|error| error.at(recipe.place_of("model.name_or_path")))?;
        if files.commit().is_none() && settings.revision != config::Model::default().revision {
            let cause = format!("the folder {} has no revisions", settings.name_or_path);
            return Err(Error::input(cause, "remove `model.revision`, or set it to \"main\""));
        }
        let path = files.required(CONFIG)?;
        let config = read_json(&path)?;
        let mut architecture = Architecture::parse(&config, &path)?;
        architecture.attention_dropout =
            settings.dropout.map_or(architecture.attention_dropout, |rate| rate as f32);
        let (format, place) = (
            format_of(settings.quant, settings.double_quant),
            devices::open(recipe, devices::choose(recipe))?,
        );
        for name in settings.max_memory.keys().filter(|name| name.to_string() != place.name()) {
            tracing::warn!(
                "{} has no effect on {name}, which is not used",
                recipe.place_of("model.max_memory")
            );
        }
        Ok(Self { files, config, architecture, format, quant: settings.quant, place })
    }

    /// What the matrices would take on the device under `quant`.
    pub fn weight_bytes(&self, quant: Quant) -> usize {
        let format = format_of(quant, !matches!(self.format, Format::FourBit { double: false, .. }));
        let is_16_bit = ["dtype", "torch_dtype"]
            .iter()
            .any(|key| self.config[key].as_str().is_some_and(|name| name.ends_with("16")));
        let (stored, on_gpu_as) = (
            if is_16_bit { DType::BF16 } else { DType::F32 },
            self.place.is_gpu().then_some(self.place.dtype()),
        );
        let modules = self.architecture.modules();
        let linears = modules.iter().filter(|module| module.adaptable).map(|module| (format, module.shape));
        let head = (Format::Dense, [self.architecture.vocabulary, self.architecture.hidden]);
        linears.chain([head]).map(|(format, shape)| format.bytes(shape, stored, on_gpu_as)).sum()
    }

    /// Downloads the weights if need be, and reads their headers.
    pub fn weights(&self) -> Result<Weights> {
        let files = TensorFiles::open(&self.shards()?)?;
        let mut used = self.architecture.tensors();
        let head = format!("{HEAD}.weight");
        used.retain(|(name, _)| *name != head || files.contains(&head) || !self.architecture.tied);
        used.iter().try_for_each(|(name, shape)| files.expect(name, shape).map(drop))?;
        let is_used = |name: &&str| name.ends_with("inv_freq") || used.iter().any(|(used, _)| used == name);
        if let Some(name) = files.names().find(|name| !is_used(name)) {
            tracing::warn!("the model has tensors that its config.json gives no use, such as `{name}`");
        }
        Ok(Weights { files, used })
    }

    fn shards(&self) -> Result<Vec<std::path::PathBuf>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let files = &self.files;
        let whole = if files.local(INDEX_FILE).is_some() {
            files.local(WEIGHTS_FILE)
        } else {
            files.fetch(WEIGHTS_FILE)?
        };
        if let Some(whole) = whole {
            return Ok(vec![whole]);
        }
        let Some(index) = files.fetch(INDEX_FILE)? else {
            return files.required(WEIGHTS_FILE).map(|whole| vec![whole]);
        };
        let names: BTreeSet<String> = read_json::<Index>(&index)?.weight_map.into_values().collect();
        if names.is_empty() {
            return Err(damaged(&index, "it lists no tensors"));
        }
        names.iter().map(|name| files.required(name)).collect()
    }
}
