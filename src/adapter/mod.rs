//! LoRA weights, and the files in which PEFT keeps them.

mod settings;
mod targets;

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{DType, Device, Tensor};

pub use self::settings::{CONFIG_FILE, Settings};
use crate::error::{Error, Result};
use crate::files::tensors::{self, TensorFiles};
use crate::ops::{Dense, Lora, Parameter, Place};
use crate::random::Key;

pub const WEIGHTS_FILE: &str = "adapter_model.safetensors";

/// A part of the base model that has a weight matrix.
#[derive(Debug, Clone)]
pub struct Module {
    /// As transformers names it: `model.layers.0.mlp.up_proj`.
    pub path: String,
    /// [outputs, inputs]; of an embedding, [vocabulary, channels].
    pub shape: [usize; 2],
    pub kind: Kind,
    pub has_bias: bool,
    /// Whether its file holds it as [inputs, outputs], as GPT-2's does.
    pub transposed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A block's linear layer; only these are quantized.
    Quantized,
    /// Another linear layer, such as BERT's pooler.
    Plain,
    Embedding,
    LanguageHead,
    /// A layer of a classifier's head, which is always trained whole.
    Classifier,
}

impl Module {
    /// Whether `all-linear` means it.
    pub fn is_linear(&self) -> bool {
        matches!(self.kind, Kind::Quantized | Kind::Plain)
    }
}

/// Gives the base model's tensor of a name and a shape as f32, if it has that.
pub type BaseTensors<'a> = &'a dyn Fn(&str, &[usize]) -> Result<Option<Vec<f32>>>;

pub struct Adapter {
    /// Its targets are spelt as they are saved: a list that selects exactly `layers`.
    pub settings: Settings,
    layers: BTreeMap<String, Lora>,
    /// Modules that are trained whole.
    saved: BTreeMap<String, Dense>,
}

/// Which of a module's tensors, and how PEFT's file names it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    A,
    B,
    Weight,
    Bias,
}

impl Part {
    fn suffix(self) -> &'static str {
        match self {
            Self::A => "lora_A.weight",
            Self::B => "lora_B.weight",
            Self::Weight => "weight",
            Self::Bias => "bias",
        }
    }

    fn name(self, path: &str) -> String {
        format!("base_model.model.{path}.{}", self.suffix())
    }

    /// A bias is one row here, and a vector in files.
    fn stored_shape(self, shape: &[usize; 2]) -> &[usize] {
        &shape[usize::from(self == Self::Bias)..]
    }
}

/// The spread of a new classifier's weights in transformers, 0.02, as the bound of a uniform distribution.
const CLASSIFIER_BOUND: f32 = 0.0346;

impl Adapter {
    /// A new adapter, which changes nothing yet: B is zero. A classifier's head is the base's, if it has one.
    pub fn new(settings: Settings, modules: &[Module], key: Key, base: BaseTensors) -> Result<Self> {
        Self::build(settings, modules, |path, part, shape @ [rows, cols]| {
            let random = |bound| key.named(&part.name(path)).uniform(rows * cols, bound);
            let stored = || base(&format!("{path}.{}", part.suffix()), part.stored_shape(&shape));
            Ok(match part {
                Part::A => random((cols as f32).sqrt().recip()),
                Part::B => vec![0.0; rows * cols],
                Part::Weight => stored()?.unwrap_or_else(|| random(CLASSIFIER_BOUND)),
                Part::Bias => stored()?.unwrap_or_else(|| vec![0.0; cols]),
            })
        })
    }

    /// Only the head of a base model that is a classifier already.
    pub fn of_classifier(modules: &[Module], base: BaseTensors) -> Result<Self> {
        let saved = Self::build_saved(modules, &|path, part, shape| {
            let name = format!("{path}.{}", part.suffix());
            let missing = || {
                Error::input(
                    format!("the model has no `{name}` for these labels"),
                    "train a classifier, and give it with --from",
                )
            };
            base(&name, part.stored_shape(&shape))?.ok_or_else(missing)
        })?;
        Ok(Self { settings: Settings::from_recipe(&Default::default()), layers: BTreeMap::new(), saved })
    }

    /// Unlike PEFT, this fails on a tensor that is missing or left over.
    pub fn load(folder: &Path, modules: &[Module]) -> Result<Self> {
        let settings = Settings::read(folder)?;
        targets::select(&settings.targets, modules)
            .map_err(|error| error.at(folder.join(CONFIG_FILE).display()))?;
        let path = folder.join(WEIGHTS_FILE);
        let file = TensorFiles::open(&[&path])?;
        let read =
            |path: &str, part: Part, shape| file.read_floats(&part.name(path), part.stored_shape(&shape));
        let adapter = Self::build(settings, modules, read)?;
        let used: Vec<String> = adapter.parameters().into_iter().map(|(name, _)| name).collect();
        if let Some(unused) = file.names().find(|name| !used.iter().any(|used| used == name)) {
            let cause = format!("{}: the tensor `{unused}` belongs to no targeted module", path.display());
            return Err(Error::input(cause, "check that the adapter was made for this base model and task"));
        }
        Ok(adapter)
    }

    /// How many labels the classifier in `folder` has, whose last layer is at `path`; `None` for other adapters.
    pub fn label_count(folder: &Path, path: &str) -> Result<Option<usize>> {
        let file = TensorFiles::open(&[folder.join(WEIGHTS_FILE)])?;
        Ok(file.shape(&Part::Weight.name(path)).and_then(|shape| shape.first().copied()))
    }

    fn build(
        mut settings: Settings,
        modules: &[Module],
        values: impl Fn(&str, Part, [usize; 2]) -> Result<Vec<f32>>,
    ) -> Result<Self> {
        let selected = targets::select(&settings.targets, modules)?;
        settings.targets = targets::spell(&selected, modules);
        settings.classifies = modules.iter().any(|module| module.kind == Kind::Classifier);
        settings.transposed = selected.iter().any(|module| module.transposed);
        let (mut layers, place) = (BTreeMap::new(), &Place::host()?);
        for Module { path, shape: [outputs, inputs], .. } in selected {
            let parameter = |part, shape| Parameter::new(place, values(path, part, shape)?, shape);
            let (a, b) = (
                parameter(Part::A, [settings.rank, *inputs])?,
                parameter(Part::B, [*outputs, settings.rank])?,
            );
            layers.insert(path.clone(), Lora { a, b, scale: (settings.alpha / settings.rank as f64) as f32 });
        }
        Ok(Self { settings, layers, saved: Self::build_saved(modules, &values)? })
    }

    fn build_saved(
        modules: &[Module],
        values: &dyn Fn(&str, Part, [usize; 2]) -> Result<Vec<f32>>,
    ) -> Result<BTreeMap<String, Dense>> {
        let place = &Place::host()?;
        let dense = |Module { path, shape, has_bias, .. }: &Module| {
            let parameter = |part, shape| Parameter::new(place, values(path, part, shape)?, shape);
            let bias = has_bias.then(|| parameter(Part::Bias, [1, shape[0]])).transpose()?;
            Ok((path.clone(), Dense { weight: parameter(Part::Weight, *shape)?, bias }))
        };
        modules.iter().filter(|module| module.kind == Kind::Classifier).map(dense).collect()
    }

    /// A copy with each layer on the place of its module. New and loaded adapters are on the host.
    pub fn placed<'p>(&self, place_of: impl Fn(&str) -> &'p Place) -> Result<Self> {
        let copy = |path: &str, one: &Parameter| {
            Parameter::new(place_of(path), one.value.to_vec()?, one.value.shape())
        };
        let layer = |(path, Lora { a, b, scale }): (&String, &Lora)| {
            Ok((path.clone(), Lora { a: copy(path, a)?, b: copy(path, b)?, scale: *scale }))
        };
        let dense = |(path, Dense { weight, bias }): (&String, &Dense)| {
            let bias = bias.as_ref().map(|bias| copy(path, bias)).transpose()?;
            Ok((path.clone(), Dense { weight: copy(path, weight)?, bias }))
        };
        Ok(Self {
            settings: self.settings.clone(),
            layers: self.layers.iter().map(layer).collect::<Result<_>>()?,
            saved: self.saved.iter().map(dense).collect::<Result<_>>()?,
        })
    }

    /// Whether `settings` choose the modules that this adapter is on.
    pub fn has_targets_of(&self, settings: &Settings, modules: &[Module]) -> Result<bool> {
        Ok(targets::spell(&targets::select(&settings.targets, modules)?, modules) == self.settings.targets)
    }

    pub fn layer(&self, path: &str) -> Option<&Lora> {
        self.layers.get(path)
    }

    /// Whether the model is the same with it as without.
    pub fn changes_nothing(&self) -> Result<bool> {
        let mut layers = self.layers.values();
        layers.try_fold(self.saved.is_empty(), |so_far, lora| {
            Ok(so_far && lora.b.value.to_vec()?.iter().all(|weight| *weight == 0.0))
        })
    }

    pub fn saved(&self, path: &str) -> Option<&Dense> {
        self.saved.get(path)
    }

    fn parts(&self) -> impl Iterator<Item = (&str, Part, &Parameter)> {
        let sides = self
            .layers
            .iter()
            .flat_map(|(path, lora)| [(&**path, Part::A, &lora.a), (path, Part::B, &lora.b)]);
        sides.chain(self.saved.iter().flat_map(|(path, Dense { weight, bias })| {
            [(&**path, Part::Weight, weight)]
                .into_iter()
                .chain(bias.iter().map(|bias| (&**path, Part::Bias, bias)))
        }))
    }

    /// In a fixed order, under their names in PEFT's file.
    pub fn parameters(&self) -> Vec<(String, &Parameter)> {
        self.parts().map(|(path, part, parameter)| (part.name(path), parameter)).collect()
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
        self.parts()
            .filter(|(path, ..)| path.starts_with(prefix))
            .map(|(.., parameter)| parameter.len())
            .sum()
    }

    /// `base` and `revision` say which model it belongs to.
    pub fn save(&self, folder: &Path, base: &str, revision: Option<&str>) -> Result<()> {
        let parameters = self.parameters();
        let shapes: Vec<_> = self
            .parts()
            .map(|(path, part, one)| (part.name(path), part.stored_shape(&one.value.shape()).to_vec()))
            .collect();
        tensors::write(&folder.join(WEIGHTS_FILE), DType::F32, &shapes, |index| {
            Ok(Tensor::new(parameters[index].1.value.to_vec()?, &Device::Cpu)?)
        })?;
        self.settings.write(folder, base, revision)
    }
}
