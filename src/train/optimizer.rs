//! AdamW over all of an adapter's parameters, with clipping.

use std::path::Path;

use candle_core::{DType, Device::Cpu, Tensor};

use crate::adapter::Adapter;
use crate::config::{Optim, Recipe, Train};
use crate::error::Result;
use crate::files::tensors::{self, TensorFiles};
use crate::ops::{AdamW, Device, Parameter};
use peft_kernels::AdamStep;

type Named<'a> = Vec<(String, &'a Parameter)>;

/// What the update of a parameter with some name depends on.
#[derive(Clone, Copy, PartialEq)]
struct GroupSettings {
    decays: bool,
    /// The parameter's learning rate, as a multiple of the schedule's.
    lr_factor: f64,
    /// As in transformers, an embedding's state is never in 8 bits: most of its rows have no gradient.
    is_embedding: bool,
}

impl GroupSettings {
    /// LoRA+ raises the rate of the same parameters as in PEFT: B, and all vectors.
    fn of(name: &str, adapter: &Adapter, loraplus_ratio: f64) -> Self {
        let is_faster =
            [".lora_B.weight", ".lora_magnitude_vector", ".bias"].iter().any(|end| name.ends_with(end));
        Self {
            decays: !name.ends_with(".bias"),
            lr_factor: if is_faster { loraplus_ratio } else { 1.0 },
            is_embedding: adapter.is_embedding(name),
        }
    }
}

/// Parameters of one device that have the same settings.
struct Group<'a> {
    parameters: Named<'a>,
    settings: GroupSettings,
    adamw: AdamW<'a>,
}

impl<'a> Group<'a> {
    fn new(
        device: &Device,
        parameters: Named<'a>,
        settings: GroupSettings,
        optim: Optim,
        folder: &Path,
    ) -> Result<Self> {
        let unnamed: Vec<_> = parameters.iter().map(|(_, parameter)| *parameter).collect();
        let is_8bit = optim.is_8bit() && !settings.is_embedding;
        let adamw = AdamW::new(device, &unnamed, is_8bit, optim.is_paged().then_some(folder));
        let adamw = adamw.map_err(|error| {
            let error = error.at("the optimizer's state");
            if error.is_out_of_memory() {
                error.with_hint("set `train.optim = \"paged_adamw_8bit\"`")
            } else {
                error
            }
        })?;
        Ok(Self { parameters, settings, adamw })
    }
}

/// Where the state of the parameter of some name lies.
struct StateEntry {
    name: String,
    group: usize,
    index: usize,
}

pub struct Optimizer<'a> {
    settings: &'a Train,
    groups: Vec<Group<'a>>,
}

impl<'a> Optimizer<'a> {
    /// On a CPU, paged state lies in `folder`.
    pub fn new(recipe: &'a Recipe, adapter: &'a Adapter, folder: &Path) -> Result<Self> {
        let settings_of = |name: &str| GroupSettings::of(name, adapter, recipe.lora.loraplus_lr_ratio);
        let mut groups = Vec::new();
        for (device, mut rest) in adapter.parameters_by_device() {
            while let Some((first, _)) = rest.first() {
                let settings = settings_of(first);
                let alike = rest.extract_if(.., |(name, _)| settings_of(name) == settings).collect();
                groups.push(Group::new(device, alike, settings, recipe.train.optim, folder)?);
            }
        }
        Ok(Self { settings: &recipe.train, groups })
    }

    fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.groups.iter().flat_map(|group| &group.parameters).map(|(_, parameter)| *parameter)
    }

    /// Whether the optimizer is a paged one, with state on a device from which it can move to the host.
    pub fn has_pageable_state(&self) -> bool {
        self.groups.iter().any(|group| group.adamw.can_page_out())
    }

    /// Moves paged state from the GPUs to the host. Returns whether that freed any memory.
    pub fn page_out(&mut self) -> Result<bool> {
        let mut has_freed = false;
        for group in &mut self.groups {
            has_freed |= group.adamw.page_out()?;
        }
        Ok(has_freed)
    }

    pub fn clear_gradients(&self) -> Result<()> {
        self.parameters().try_for_each(Parameter::clear_gradient)
    }

    pub fn gradient_norm(&self) -> Result<f64> {
        let mut squared = 0.0;
        for group in &self.groups {
            squared += group.adamw.squared_gradient_norm()?;
        }
        Ok(squared.sqrt())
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
        let constants = |GroupSettings { decays, lr_factor, .. }| AdamStep {
            gradient_scale: (clipping / loss_scale) as f32,
            betas: [adam_beta1 as f32, adam_beta2 as f32],
            beta_complements: [(1.0 - adam_beta1) as f32, (1.0 - adam_beta2) as f32],
            epsilon: adam_epsilon as f32,
            decay: if decays { (1.0 - learning_rate * lr_factor * weight_decay) as f32 } else { 1.0 },
            step_size: (learning_rate * lr_factor / (1.0 - adam_beta1.powf(step as f64))) as f32,
            variance_correction: (1.0 - adam_beta2.powf(step as f64)).sqrt() as f32,
        };
        for group in &mut self.groups {
            group.adamw.update(&constants(group.settings))?;
        }
        Ok(())
    }

    /// The entries are sorted by name, so that no device map changes their order in the file.
    fn entries(&self) -> Vec<StateEntry> {
        let mut entries = Vec::new();
        for (group, Group { parameters, .. }) in self.groups.iter().enumerate() {
            for (index, (name, _)) in parameters.iter().enumerate() {
                entries.push(StateEntry { name: name.clone(), group, index });
            }
        }
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        entries
    }

    /// Writes each parameter's state under its name.
    pub fn save(&mut self, path: &Path) -> Result<()> {
        let entries = self.entries();
        let shape = |entry: &StateEntry| vec![self.groups[entry.group].adamw.state_len(entry.index)];
        let shapes: Vec<_> = entries.iter().map(|entry| (entry.name.clone(), shape(entry))).collect();
        tensors::write(path, DType::F32, &shapes, |at| {
            let StateEntry { group, index, .. } = entries[at];
            Ok(Tensor::new(self.groups[group].adamw.state(index)?, &Cpu)?)
        })
    }

    pub fn load(&mut self, path: &Path) -> Result<()> {
        let file = TensorFiles::open(&[path])?;
        for StateEntry { name, group, index } in self.entries() {
            let adamw = &mut self.groups[group].adamw;
            adamw.set_state(index, &file.read_floats(&name, &[adamw.state_len(index)])?)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::{Backend, Value};
    use crate::testing::{Expected, assert_close, assert_near, devices};

    #[test]
    fn every_step_follows_pytorch_and_bitsandbytes() {
        devices().iter().filter(|device| device.dtype() == DType::F32).for_each(follow_fixed_gradients);
    }

    fn follow_fixed_gradients(device: &Device) {
        let (expected, folder) = (Expected::load("adamw"), tempfile::tempdir().unwrap());
        let len = expected.floats("start").len();
        let plain = GroupSettings { decays: true, lr_factor: 1.0, is_embedding: false };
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
                let group = Group::new(device, vec![("p".into(), &parameter)], plain, optim, folder.path());
                let mut optimizer = Optimizer { settings: &settings, groups: vec![group.unwrap()] };
                if step % 3 == 2 {
                    let is_pageable = optim.is_paged() && matches!(device.backend(), Backend::Gpu(_));
                    assert_eq!(optimizer.has_pageable_state(), is_pageable);
                    assert_eq!(optimizer.page_out().unwrap(), is_pageable);
                    assert!(!optimizer.has_pageable_state());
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
                    let state = optimizer.groups[0].adamw.state(0).unwrap();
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
