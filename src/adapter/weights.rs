//! An adapter's trained weights, by the module that each belongs to.

use std::collections::BTreeMap;

use super::delta::InitDeltas;
use super::experts::StoredStack;
use super::module::{BaseTensors, Kind, Module};
use super::part::Part;
use super::settings::Settings;
use super::targets;
use crate::error::{Error, Result};
use crate::ops::{Dense, Device, Lora, Magnitude, Parameter};

pub struct Adapter {
    /// Its targets are spelt as they are saved: a list that selects exactly `layers`.
    pub settings: Settings,
    pub(super) layers: BTreeMap<String, Lora>,
    /// How those of the `layers` that are experts lie in its file.
    pub(super) stacks: BTreeMap<String, StoredStack>,
    /// Modules that are trained whole.
    pub(super) saved: BTreeMap<String, Dense>,
    /// The path of the model's embedding.
    pub(super) embedding: Option<String>,
    /// What PiSSA's or LoftQ's initialization added to each layer.
    pub(super) init_deltas: InitDeltas,
}

/// Gives the values of a part of the module at a path, in a shape.
type Values<'a> = &'a dyn Fn(&str, Part, [usize; 2]) -> Result<Vec<f32>>;

pub(super) fn stacks_of(adapted: &[&Module]) -> BTreeMap<String, StoredStack> {
    adapted
        .iter()
        .filter_map(|module| Some((module.path.clone(), StoredStack::of(module, adapted)?)))
        .collect()
}

impl Adapter {
    /// An adapter that holds only the head of a base model that is a classifier already.
    pub fn of_classifier(modules: &[Module], base: BaseTensors) -> Result<Self> {
        let saved = Self::build_saved(&[], modules, &|path, part, shape| {
            let name = format!("{path}.{}", part.suffix());
            let missing = || {
                Error::input(
                    format!("the model has no `{name}` for these labels"),
                    "train a classifier, and give it with --from",
                )
            };
            base(&name, part.stored_shape(&shape))?.ok_or_else(missing)
        })?;
        let settings = Settings::from_recipe(&Default::default());
        Ok(Self {
            settings,
            layers: BTreeMap::new(),
            stacks: BTreeMap::new(),
            saved,
            embedding: None,
            init_deltas: InitDeltas::default(),
        })
    }

    pub(super) fn build(settings: Settings, modules: &[Module], values: Values) -> Result<Self> {
        let mut settings = settings.resolved(modules)?;
        let selected = settings.adapted(modules)?;
        settings.classifies = modules.iter().any(|module| module.kind == Kind::Classifier);
        settings.transposed = selected.iter().any(|module| module.transposed);
        let device = &Device::host()?;
        let mut layers = BTreeMap::new();
        for (module, (rank, scale)) in selected.iter().zip(settings.ranks_and_scales(&selected)?) {
            let parameter = |part, shape| Parameter::new(device, values(&module.path, part, shape)?, shape);
            let [outputs, inputs] = module.mapping();
            let [a_part, b_part] = Part::sides(module.kind == Kind::Embedding);
            let a = parameter(a_part, [module.count() * rank, inputs])?;
            let b = parameter(b_part, [module.count() * outputs, rank])?;
            let magnitude = if settings.dora {
                Some(Magnitude::new(parameter(Part::Magnitude, [1, outputs])?))
            } else {
                None
            };
            layers.insert(module.path.clone(), Lora { a, b, scale, magnitude });
        }
        let saved = Self::build_saved(&settings.saved, modules, values)?;
        let embedding = modules.iter().find(|module| module.kind == Kind::Embedding);
        let embedding = embedding.map(|module| module.path.clone());
        let stacks = stacks_of(&selected);
        Ok(Self { settings, layers, stacks, saved, embedding, init_deltas: InitDeltas::default() })
    }

    fn build_saved(names: &[String], modules: &[Module], values: Values) -> Result<BTreeMap<String, Dense>> {
        let device = &Device::host()?;
        let dense = |Module { path, shape, has_bias, .. }: &Module| {
            let parameter = |part, shape| Parameter::new(device, values(path, part, shape)?, shape);
            let bias = if *has_bias { Some(parameter(Part::Bias, [1, shape[0]])?) } else { None };
            Ok((path.clone(), Dense { weight: parameter(Part::Weight, *shape)?, bias }))
        };
        targets::trained_whole(names, modules)?.into_iter().map(dense).collect()
    }

    /// A copy with each layer on the device of its module. New and loaded adapters are on the host.
    pub fn placed<'p>(&self, device_of: impl Fn(&str) -> &'p Device) -> Result<Self> {
        self.placed_under("", device_of)
    }

    /// Like [`Self::placed`], but only with the modules whose paths start with `prefix`.
    pub fn placed_under<'p>(&self, prefix: &str, device_of: impl Fn(&str) -> &'p Device) -> Result<Self> {
        let copy = |path: &str, one: &Parameter| {
            Parameter::new(device_of(path), one.value.to_vec()?, one.value.shape())
        };
        let layer = |(path, Lora { a, b, scale, magnitude }): (&String, &Lora)| {
            let magnitude =
                magnitude.as_ref().map(|one| copy(path, &one.lengths).map(Magnitude::new)).transpose()?;
            Ok((path.clone(), Lora { a: copy(path, a)?, b: copy(path, b)?, scale: *scale, magnitude }))
        };
        let dense = |(path, Dense { weight, bias }): (&String, &Dense)| {
            let bias = bias.as_ref().map(|bias| copy(path, bias)).transpose()?;
            Ok((path.clone(), Dense { weight: copy(path, weight)?, bias }))
        };
        Ok(Self {
            settings: self.settings.clone(),
            layers: self
                .layers
                .iter()
                .filter(|(path, _)| path.starts_with(prefix))
                .map(layer)
                .collect::<Result<_>>()?,
            saved: self
                .saved
                .iter()
                .filter(|(path, _)| path.starts_with(prefix))
                .map(dense)
                .collect::<Result<_>>()?,
            stacks: self.stacks.clone(),
            embedding: self.embedding.clone(),
            init_deltas: self.init_deltas.clone(),
        })
    }

    /// Like [`Self::placed`], but with no copy. A freed copy would stay behind as holes in the heap.
    pub fn moved<'p>(self, device_of: impl Fn(&str) -> &'p Device) -> Result<Self> {
        let mut layers = BTreeMap::new();
        for (path, Lora { a, b, scale, magnitude }) in self.layers {
            let device = device_of(&path);
            let lengths = magnitude.map(|magnitude| magnitude.lengths.moved_to(device)).transpose()?;
            let magnitude = lengths.map(Magnitude::new);
            layers.insert(path, Lora { a: a.moved_to(device)?, b: b.moved_to(device)?, scale, magnitude });
        }
        let mut saved = BTreeMap::new();
        for (path, Dense { weight, bias }) in self.saved {
            let device = device_of(&path);
            let bias = bias.map(|bias| bias.moved_to(device)).transpose()?;
            saved.insert(path, Dense { weight: weight.moved_to(device)?, bias });
        }
        Ok(Self { layers, saved, ..self })
    }

    /// Whether `settings` choose the modules that this adapter is on.
    pub fn has_targets_of(&self, settings: &Settings, modules: &[Module]) -> Result<bool> {
        let Settings { targets, parameters, .. } = settings.clone();
        let asked = Settings { targets, parameters, ..self.settings.clone() }.resolved(modules)?;
        Ok(asked.targets == self.settings.targets && asked.parameters == self.settings.parameters)
    }

    /// Whether the model that it is trained on gives exactly the same without it. DoRA's lengths undo the
    /// rows' norms only up to rounding.
    pub fn changes_nothing(&self) -> Result<bool> {
        if self.settings.dora || !self.saved.is_empty() {
            return Ok(false);
        }
        let is_zero =
            |side: &Parameter| side.value.to_vec().map(|values| values.iter().all(|one| *one == 0.0));
        for lora in self.layers.values() {
            if !is_zero(&lora.b)? && !is_zero(&lora.a)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether the module at `path` has an adapter or is trained whole.
    pub fn trains(&self, path: &str) -> bool {
        self.layers.contains_key(path) || self.saved.contains_key(path)
    }

    /// Whether the parameter of this name is a whole embedding table.
    pub fn is_embedding(&self, name: &str) -> bool {
        self.embedding.as_ref().is_some_and(|path| Part::Weight.name(path) == name)
    }

    pub fn layer(&self, path: &str) -> Option<&Lora> {
        self.layers.get(path)
    }

    pub fn saved(&self, path: &str) -> Option<&Dense> {
        self.saved.get(path)
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = (&str, Part, &Parameter)> {
        let sides = self.layers.iter().flat_map(|(path, lora)| {
            let [a, b] = Part::sides(self.embedding.as_ref() == Some(path));
            let lengths = lora.magnitude.iter().map(|one| (&**path, Part::Magnitude, &one.lengths));
            [(&**path, a, &lora.a), (path, b, &lora.b)].into_iter().chain(lengths)
        });
        sides.chain(self.saved.iter().flat_map(|(path, Dense { weight, bias })| {
            [(&**path, Part::Weight, weight)]
                .into_iter()
                .chain(bias.iter().map(|bias| (&**path, Part::Bias, bias)))
        }))
    }

    /// The trained tensors in a fixed order, under their names in PEFT's file.
    pub fn parameters(&self) -> Vec<(String, &Parameter)> {
        self.parts().map(|(path, part, parameter)| (self.name_of(path, part), parameter)).collect()
    }

    /// The name in PEFT's file of a part of the module at `path`.
    pub(super) fn name_of(&self, path: &str, part: Part) -> String {
        part.name(self.stacks.get(path).map_or(path, |stack| &stack.path))
    }

    /// The parameters of each device. The devices come in the order of [`Self::parameters`].
    pub fn parameters_by_device(&self) -> Vec<(&Device, Vec<(String, &Parameter)>)> {
        let mut groups: Vec<(&Device, Vec<_>)> = Vec::new();
        for (name, parameter) in self.parameters() {
            let device = parameter.value.device();
            match groups.iter_mut().find(|(known, _)| known.is(device)) {
                Some((_, group)) => group.push((name, parameter)),
                None => groups.push((device, vec![(name, parameter)])),
            }
        }
        groups
    }

    pub fn trained_weights(&self) -> usize {
        self.weights_under("")
    }

    pub fn weights_under(&self, prefix: &str) -> usize {
        self.parts()
            .filter(|(path, ..)| path.starts_with(prefix))
            .map(|(.., parameter)| parameter.len())
            .sum()
    }
}
