//! AdamW over all of an adapter's parameters, with clipping.

use std::path::Path;

use candle_core::{DType, Device::Cpu, Tensor};

use crate::adapter::Adapter;
use crate::config::{Recipe, Train};
use crate::error::Result;
use crate::files::tensors::{self, TensorFiles};
use crate::ops::{AdamW, Device, Parameter};
use peft_kernels::AdamStep;

type Named<'a> = Vec<(String, &'a Parameter)>;

/// What the update of a parameter with some name depends on.
#[derive(Clone, Copy, PartialEq)]
struct Treatment {
    decays: bool,
    /// Its learning rate, as a multiple of the schedule's.
    pace: f64,
    /// As in transformers, an embedding's state is never in 8 bits: most of its rows have no gradient.
    is_embedding: bool,
}

impl Treatment {
    /// LoRA+ speeds up what PEFT's does: B, and all vectors.
    fn of(name: &str, adapter: &Adapter, loraplus_ratio: f64) -> Self {
        let is_faster =
            [".lora_B.weight", ".lora_magnitude_vector", ".bias"].iter().any(|end| name.ends_with(end));
        Self {
            decays: !name.ends_with(".bias"),
            pace: if is_faster { loraplus_ratio } else { 1.0 },
            is_embedding: adapter.is_embedding(name),
        }
    }
}

pub struct Optimizer<'a> {
    settings: &'a Train,
    /// One for each device and [`Treatment`].
    groups: Vec<(Named<'a>, AdamW<'a>, Treatment)>,
}

impl<'a> Optimizer<'a> {
    /// On a CPU, paged state lies in `folder`.
    pub fn new(recipe: &'a Recipe, adapter: &'a Adapter, folder: &Path) -> Result<Self> {
        let treat = |name: &str| Treatment::of(name, adapter, recipe.lora.loraplus_lr_ratio);
        let mut groups = Vec::new();
        for (device, mut rest) in adapter.parameters_by_device() {
            while let Some(treatment) = rest.first().map(|(name, _)| treat(name)) {
                groups.push((
                    device,
                    rest.extract_if(.., |(name, _)| treat(name) == treatment).collect(),
                    treatment,
                ));
            }
        }
        Self::over(&recipe.train, groups, folder)
    }

    fn over(
        settings: &'a Train,
        groups: Vec<(&Device, Named<'a>, Treatment)>,
        folder: &Path,
    ) -> Result<Self> {
        let group = |(device, named, treatment): (&Device, Named<'a>, Treatment)| {
            let parameters: Vec<_> = named.iter().map(|(_, parameter)| *parameter).collect();
            let paging = settings.optim.is_paged().then_some(folder);
            match AdamW::new(device, &parameters, settings.optim.is_8bit() && !treatment.is_embedding, paging)
            {
                Err(error) if error.is_out_of_memory() => Err(error
                    .at("the optimizer's state")
                    .with_hint("set `train.optim = \"paged_adamw_8bit\"`")),
                adamw => Ok((named, adamw.map_err(|error| error.at("the optimizer's state"))?, treatment)),
            }
        };
        Ok(Self { settings, groups: groups.into_iter().map(group).collect::<Result<_>>()? })
    }

    /// Whether some state is of a paged optimizer, on a device from which it can move to the host.
    pub fn has_pageable_state(&self) -> bool {
        let mut parameters = self.groups.iter().flat_map(|(named, ..)| named);
        self.settings.optim.is_paged()
            && parameters.any(|(_, parameter)| parameter.value.device().can_offload())
    }

    /// Moves paged state from the GPUs to the host. Returns whether that freed any memory.
    pub fn page_out(&mut self) -> Result<bool> {
        self.groups.iter_mut().try_fold(false, |freed, (_, adamw, _)| Ok(adamw.page_out()? || freed))
    }

    pub fn clear_gradients(&self) -> Result<()> {
        self.groups
            .iter()
            .flat_map(|(named, ..)| named)
            .try_for_each(|(_, parameter)| parameter.clear_gradient())
    }

    pub fn gradient_norm(&self) -> Result<f64> {
        self.groups
            .iter()
            .map(|(_, adamw, _)| adamw.squared_gradient_norm())
            .sum::<Result<f64>>()
            .map(f64::sqrt)
    }

    /// Makes update number `step`, from 1, and clears the gradients, which are `loss_scale` times too large.
    pub fn update(
        &mut self,
        step: usize,
        learning_rate: f64,
        gradient_norm: f64,
        loss_scale: f64,
    ) -> Result<()> {
        let Train { adam_beta1, adam_beta2, adam_epsilon, weight_decay, max_grad_norm, .. } = *self.settings;
        let clipping =
            if max_grad_norm > 0.0 { (max_grad_norm / (gradient_norm + 1e-6)).min(1.0) } else { 1.0 };
        let constants = |Treatment { decays, pace, .. }| AdamStep {
            gradient_scale: (clipping / loss_scale) as f32,
            betas: [adam_beta1 as f32, adam_beta2 as f32],
            beta_complements: [(1.0 - adam_beta1) as f32, (1.0 - adam_beta2) as f32],
            epsilon: adam_epsilon as f32,
            decay: if decays { (1.0 - learning_rate * pace * weight_decay) as f32 } else { 1.0 },
            step_size: (learning_rate * pace / (1.0 - adam_beta1.powf(step as f64))) as f32,
            variance_correction: (1.0 - adam_beta2.powf(step as f64)).sqrt() as f32,
        };
        self.groups.iter_mut().try_for_each(|(_, adamw, treatment)| adamw.update(&constants(*treatment)))
    }

    /// Each parameter's name, group and index there, in an order that no device map changes.
    fn entries(&self) -> Vec<(String, usize, usize)> {
        let groups = self.groups.iter().enumerate();
        let mut entries: Vec<_> = groups
            .flat_map(|(group, (named, ..))| {
                named.iter().enumerate().map(move |(at, (name, _))| (name.clone(), group, at))
            })
            .collect();
        entries.sort();
        entries
    }

    /// Writes each parameter's state under its name.
    pub fn save(&mut self, path: &Path) -> Result<()> {
        let entries = self.entries();
        let shapes: Vec<_> = entries
            .iter()
            .map(|(name, group, at)| (name.clone(), vec![self.groups[*group].1.state_len(*at)]))
            .collect();
        tensors::write(path, DType::F32, &shapes, |index| {
            let (_, group, at) = entries[index];
            Ok(Tensor::new(self.groups[group].1.state(at)?, &Cpu)?)
        })
    }

    pub fn load(&mut self, path: &Path) -> Result<()> {
        let file = TensorFiles::open(&[path])?;
        self.entries().into_iter().try_for_each(|(name, group, at)| {
            let adamw = &mut self.groups[group].1;
            adamw.set_state(at, &file.read_floats(&name, &[adamw.state_len(at)])?)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Optim;
    use crate::ops::Value;
    use crate::testing::{Expected, assert_close, assert_near, devices};

    #[test]
    fn every_step_follows_pytorch_and_bitsandbytes() {
        devices().iter().filter(|device| device.dtype() == DType::F32).for_each(follow_fixed_gradients);
    }

    fn follow_fixed_gradients(device: &Device) {
        let (expected, folder) = (Expected::load("adamw"), tempfile::tempdir().unwrap());
        let len = expected.floats("start").len();
        let plain = Treatment { decays: true, pace: 1.0, is_embedding: false };
        let row = |name: &str, step: usize| {
            expected.floats(name).chunks(expected.tensor(name).dims()[1]).nth(step).unwrap().to_vec()
        };
        let value = |values| Value::from_vec(device, values, [1, len]).unwrap();
        for optim in [Optim::AdamwTorch, Optim::PagedAdamw32bit, Optim::Adamw8bit, Optim::PagedAdamw8bit] {
            let settings = Train { optim, weight_decay: 0.1, max_grad_norm: 0.0, ..Train::default() };
            let (weights, state_file) = (value(expected.floats("start")), folder.path().join("state"));
            // A new optimizer at each step also carries the state through its file.
            for step in 0..6 {
                let mut parameter = Parameter::new(device, vec![0.0; len], [1, len]).unwrap();
                (parameter.value, parameter.gradient) = (weights.clone(), value(row("grads", step)));
                let mut optimizer = Optimizer::over(
                    &settings,
                    vec![(device, vec![("p".into(), &parameter)], plain)],
                    folder.path(),
                )
                .unwrap();
                if step % 3 == 2 {
                    assert_eq!(optimizer.page_out().unwrap(), optim.is_paged() && device.can_offload());
                }
                if step > 0 {
                    optimizer.load(&state_file).unwrap();
                }
                optimizer.update(step + 1, 1e-2, 1e9, 1.0).unwrap();
                optimizer.save(&state_file).unwrap();
                let reference = if optim.is_8bit() { "bnb8.params" } else { "torch.params" };
                assert_close(&weights.to_vec().unwrap(), &row(reference, step), 1e-6);
                if optim.is_8bit() {
                    let want = |names: [&str; 2]| names.map(|name| row(name, step)).concat();
                    let want_peaks = want(["bnb8.m_absmax", "bnb8.v_absmax"]);
                    let state = optimizer.groups[0].1.state(0).unwrap();
                    let (peaks, codes) = state.split_at(want_peaks.len());
                    peaks.iter().zip(want_peaks).for_each(|(got, want)| assert_near(&[*got], &[want], 1e-6));
                    let codes: Vec<f32> =
                        bytemuck::cast_slice::<_, u8>(codes).iter().map(|code| f32::from(*code)).collect();
                    assert_eq!(codes, want(["bnb8.m_codes", "bnb8.v_codes"]));
                }
            }
        }
    }
}
