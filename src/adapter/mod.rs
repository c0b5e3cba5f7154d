//! LoRA weights, and the files in which PEFT keeps them.

mod settings;
mod targets;

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{DType, Device, Tensor};

pub use self::settings::{CONFIG_FILE, Settings};
use crate::error::{Error, Result};
use crate::files::tensors::{self, TensorFiles};
use crate::ops::{Lora, Parameter, Place};
use crate::random::Key;

pub const WEIGHTS_FILE: &str = "adapter_model.safetensors";

/// A part of the base model that has a weight matrix.
#[derive(Debug, Clone)]
pub struct Module {
    /// As transformers names it: `model.layers.0.mlp.up_proj`.
    pub path: String,
    /// [outputs, inputs]
    pub shape: [usize; 2],
    /// False for embeddings and heads.
    pub adaptable: bool,
}

pub struct Adapter {
    /// Its targets are spelt as they are saved: a list that selects exactly `layers`.
    pub settings: Settings,
    layers: BTreeMap<String, Lora>,
}

fn tensor_name(path: &str, side: &str) -> String {
    format!("base_model.model.{path}.lora_{side}.weight")
}

impl Adapter {
    /// A new adapter, which changes nothing yet: B is zero.
    pub fn new(settings: Settings, modules: &[Module], key: Key) -> Result<Self> {
        Self::build(settings, modules, |name, side, [rows, cols]| match side {
            "A" => Ok(key.named(name).uniform(rows * cols, (cols as f32).sqrt().recip())),
            _ => Ok(vec![0.0; rows * cols]),
        })
    }

    /// Unlike PEFT, this fails on a tensor that is missing or left over.
    pub fn load(folder: &Path, modules: &[Module]) -> Result<Self> {
        let settings = Settings::read(folder)?;
        targets::select(&settings.targets, modules)
            .map_err(|error| error.at(folder.join(CONFIG_FILE).display()))?;
        let path = folder.join(WEIGHTS_FILE);
        let file = TensorFiles::open(&[&path])?;
        let adapter = Self::build(settings, modules, |name, _, shape| file.read_floats(name, &shape))?;
        let used: Vec<String> = adapter.parameters().into_iter().map(|(name, _)| name).collect();
        if let Some(unused) = file.names().find(|name| !used.iter().any(|used| used == name)) {
            let cause = format!("{}: the tensor `{unused}` belongs to no targeted module", path.display());
            return Err(Error::input(cause, "check that the adapter was made for this base model"));
        }
        Ok(adapter)
    }

    fn build(
        mut settings: Settings,
        modules: &[Module],
        values: impl Fn(&str, &str, [usize; 2]) -> Result<Vec<f32>>,
    ) -> Result<Self> {
        let selected = targets::select(&settings.targets, modules)?;
        settings.targets = targets::spell(&selected, modules);
        let (mut layers, place) = (BTreeMap::new(), &Place::host()?);
        for Module { path, shape: [outputs, inputs], .. } in selected {
            let parameter =
                |side, shape| Parameter::new(place, values(&tensor_name(path, side), side, shape)?, shape);
            let (a, b) =
                (parameter("A", [settings.rank, *inputs])?, parameter("B", [*outputs, settings.rank])?);
            layers.insert(path.clone(), Lora { a, b, scale: (settings.alpha / settings.rank as f64) as f32 });
        }
        Ok(Self { settings, layers })
    }

    /// A copy with each layer on the place of its module. New and loaded adapters are on the host.
    pub fn placed<'p>(&self, place_of: impl Fn(&str) -> &'p Place) -> Result<Self> {
        let layer = |(path, Lora { a, b, scale }): (&String, &Lora)| {
            let copy =
                |one: &Parameter| Parameter::new(place_of(path), one.value.to_vec()?, one.value.shape());
            Ok((path.clone(), Lora { a: copy(a)?, b: copy(b)?, scale: *scale }))
        };
        Ok(Self {
            settings: self.settings.clone(),
            layers: self.layers.iter().map(layer).collect::<Result<_>>()?,
        })
    }

    /// Whether `settings` choose the modules that this adapter is on.
    pub fn has_targets_of(&self, settings: &Settings, modules: &[Module]) -> Result<bool> {
        Ok(targets::spell(&targets::select(&settings.targets, modules)?, modules) == self.settings.targets)
    }

    pub fn layer(&self, path: &str) -> Option<&Lora> {
        self.layers.get(path)
    }

    /// In a fixed order, under their names in PEFT's file.
    pub fn parameters(&self) -> Vec<(String, &Parameter)> {
        let sides = self.layers.iter().flat_map(|(path, lora)| [(path, "A", &lora.a), (path, "B", &lora.b)]);
        sides.map(|(path, side, parameter)| (tensor_name(path, side), parameter)).collect()
    }

    /// In the order in which [`Self::parameters`] first has each place.
    pub fn parameters_by_place(&self) -> Vec<(&Place, Vec<(String, &Parameter)>)> {
        let mut groups: Vec<(&Place, Vec<_>)> = Vec::new();
        for (name, parameter) in self.parameters() {
            let place = parameter.value.place();
            match groups.iter_mut().find(|(known, _)| known.is(place)) {
                Some((_, group)) => group.push((name, parameter)),
                None => groups.push((place, vec![(name, parameter)])),
            }
        }
        groups
    }

    pub fn trained_weights(&self) -> usize {
        self.weights_under("")
    }

    pub fn weights_under(&self, prefix: &str) -> usize {
        let layers = self.layers.iter().filter(|(path, _)| path.starts_with(prefix));
        layers.map(|(_, lora)| lora.a.len() + lora.b.len()).sum()
    }

    /// `base` and `revision` say which model it belongs to.
    pub fn save(&self, folder: &Path, base: &str, revision: Option<&str>) -> Result<()> {
        let parameters = self.parameters();
        let shapes: Vec<_> =
            parameters.iter().map(|(name, one)| (name.clone(), one.value.shape().to_vec())).collect();
        tensors::write(&folder.join(WEIGHTS_FILE), DType::F32, &shapes, |index| {
            Ok(Tensor::new(parameters[index].1.value.to_vec()?, &Device::Cpu)?)
        })?;
        self.settings.write(folder, base, revision)
    }
}
