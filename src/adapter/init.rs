//! The initial weights of a new adapter.

use std::collections::BTreeMap;

use candle_core::{DType, Device::Cpu, Tensor};

use super::delta::{InitDelta, InitDeltas};
use super::module::{BaseTensors, Kind, Module};
use super::part::Part;
use super::settings::Settings;
use super::svd;
use super::weights::Adapter;
use crate::config::{Init, Quant};
use crate::error::{Error, Result};
use crate::ops::{Device, Format, Lora, Parameter, Weight};
use peft_kernels::random::Key;

/// The spread of a new classifier's weights in transformers, 0.02, as the bound of a uniform distribution.
const CLASSIFIER_BOUND: f32 = 0.0346;

/// The weights of a classifier's layer that the base does not have.
pub fn new_classifier_weights(key: Key, path: &str, count: usize) -> Vec<f32> {
    key.named(&Part::Weight.name(path)).uniform(count, CLASSIFIER_BOUND)
}

/// A matrix on the host, after a round trip through `format`.
pub fn as_quantized(weight: &Tensor, format: Format) -> Result<Tensor> {
    Weight::new(&Device::host()?, weight.contiguous()?, format)?.on_host()
}

/// Draws from a normal distribution, by the method of Box and Muller.
fn normal(key: Key, count: usize, spread: f32) -> Vec<f32> {
    let radii = key.with(0).uniform(count, 0.5);
    let angles = key.with(1).uniform(count, std::f32::consts::PI);
    let value = |(radius, angle): (f32, f32)| spread * (-2.0 * (0.5 - radius).ln()).sqrt() * angle.cos();
    radii.into_iter().zip(angles).map(value).collect()
}

fn overwrite(parameter: &Parameter, values: &Tensor) -> Result<()> {
    parameter.value.overwrite(&values.flatten_all()?.to_vec1()?)
}

impl Adapter {
    /// A new adapter for a base whose blocks are held as `quant`, in `format`. A classifier's head is the
    /// base's, if it has one.
    pub fn new(
        mut settings: Settings,
        modules: &[Module],
        key: Key,
        base: BaseTensors,
        (quant, format): (Quant, Format),
    ) -> Result<Self> {
        let init = settings.init;
        settings.corrected = (init == Init::Loftq).then_some(quant);
        let mut adapter = Self::build(settings, modules, &|path, part, shape @ [rows, cols]| {
            let count = rows * cols;
            let new_weights = || new_classifier_weights(key, path, count);
            let key = key.named(&part.name(path));
            let stored = || base(&format!("{path}.{}", part.suffix()), part.stored_shape(&shape));
            let table =
                || modules.iter().find(|module| module.path == path && module.kind != Kind::Classifier);
            Ok(match part {
                Part::A if init == Init::Gaussian => {
                    let rank = rows / table().map_or(1, Module::count);
                    normal(key, count, (rank as f32).recip())
                }
                Part::A => key.uniform(count, (cols as f32).sqrt().recip()),
                Part::EmbeddingB => normal(key, count, 1.0),
                Part::B | Part::EmbeddingA | Part::Magnitude => vec![0.0; count],
                Part::Weight => match table() {
                    Some(module) => module.weight_in(base)?,
                    None => stored()?.unwrap_or_else(new_weights),
                },
                Part::Bias => stored()?.unwrap_or_else(|| vec![0.0; cols]),
            })
        })?;
        if init.decomposes() || adapter.settings.dora {
            adapter.init_from_base(modules, key, base, format)?;
        }
        Ok(adapter)
    }

    /// The shapes of a new adapter. Its zeros are never written, and so take no memory.
    pub fn blank(settings: Settings, modules: &[Module]) -> Result<Self> {
        Self::build(settings, modules, &|path, _, [rows, cols]| {
            let zeros = || bytemuck::try_zeroed_vec::<f32>(rows * cols);
            // The second is the room for the gradient, whose own allocation would abort if it failed.
            match std::hint::black_box((zeros(), zeros())) {
                (Ok(values), Ok(_)) => Ok(values),
                _ => Err(Error::out_of_memory(format!("there is no memory for the adapter of `{path}`"))
                    .with_hint("lower `lora.r`, and check the sizes in the model's config.json")),
            }
        })
    }

    /// Sets what depends on the base's weights, which it reads one at a time.
    fn init_from_base(
        &mut self,
        modules: &[Module],
        key: Key,
        base: BaseTensors,
        format: Format,
    ) -> Result<()> {
        let init = self.settings.init;
        let mut deltas = BTreeMap::new();
        for module in modules {
            let Some(lora) = self.layers.get(&module.path) else { continue };
            let format = if module.kind == Kind::Quantized { format } else { Format::Dense };
            let key = key.named(&module.path);
            let mut weight = module.matrix_in(base)?;
            let delta = match init {
                Init::Pissa if module.is_linear() => {
                    let delta = take_largest_part(lora, &weight, module, key)?;
                    weight = delta.taken_from(&weight)?;
                    delta
                }
                Init::Loftq if module.kind == Kind::Quantized => {
                    let quantization_error = (&weight - as_quantized(&weight, format)?)?;
                    take_largest_part(lora, &quantization_error, module, key)?
                }
                _ => zero_delta(lora)?,
            };
            if let Some(magnitude) = &lora.magnitude {
                let total = lora.added_to(&as_quantized(&weight, format)?)?;
                overwrite(&magnitude.lengths, &total.sqr()?.sum(1)?.sqrt()?)?;
            }
            if init.decomposes() {
                deltas.insert(module.path.clone(), delta);
            }
        }
        self.init_deltas = InitDeltas::new(deltas);
        Ok(())
    }

    /// What a base that is held as `quant` must give up for this adapter. LoftQ's delta is what its own
    /// quantization loses anyway.
    pub fn init_deltas(&self, quant: Quant) -> InitDeltas {
        if self.settings.corrected == Some(quant) { InitDeltas::default() } else { self.init_deltas.clone() }
    }

    /// The adapter as PiSSA or LoftQ initialized it, on the host. Other initializations give `None`.
    pub fn initial_adapter(&self) -> Result<Option<Self>> {
        if !self.settings.init.decomposes() {
            return Ok(None);
        }
        let device = &Device::host()?;
        let parameter =
            |side: &Tensor| Parameter::new(device, side.flatten_all()?.to_vec1()?, side.dims2()?.into());
        let layer = |(path, InitDelta { a, b, scale }): (&String, &InitDelta)| {
            Ok((path.clone(), Lora { a: parameter(a)?, b: parameter(b)?, scale: *scale, magnitude: None }))
        };
        Ok(Some(Self {
            settings: self.settings.clone(),
            layers: self.init_deltas.iter().map(layer).collect::<Result<_>>()?,
            stacks: BTreeMap::new(),
            saved: BTreeMap::new(),
            embedding: self.embedding.clone(),
            init_deltas: self.init_deltas.clone(),
        }))
    }
}

fn zero_delta(lora: &Lora) -> Result<InitDelta> {
    let zeros = |like: &Parameter| Tensor::zeros(&like.value.shape(), DType::F32, &Cpu);
    Ok(InitDelta { a: zeros(&lora.a)?, b: zeros(&lora.b)?, scale: lora.scale })
}

/// Makes `lora` the best approximation of `matrix` that its rank allows.
fn take_largest_part(lora: &Lora, matrix: &Tensor, module: &Module, key: Key) -> Result<InitDelta> {
    let rank = lora.a.value.shape()[0];
    let most = module.shape[0].min(module.shape[1]);
    if rank > most {
        let cause = format!("`{}` has only {most} singular vectors, and its rank is {rank}", module.path);
        return Err(Error::input(cause, "lower `lora.r`, or this module's in `lora.rank_pattern`"));
    }
    let Some(svd::Factors { b, a }) = svd::factors(&(matrix / f64::from(lora.scale))?, rank, key)? else {
        let cause =
            format!("the weights of `{}` are not finite, so they have no singular vectors", module.path);
        return Err(Error::input(cause, "get the model again, or use another"));
    };
    overwrite(&lora.a, &a)?;
    overwrite(&lora.b, &b)?;
    Ok(InitDelta { a, b, scale: lora.scale })
}
