//! AdamW over all of an adapter's parameters, with clipping.

use std::path::Path;

use candle_core::{DType, Device, Tensor};
use rayon::prelude::*;

use super::pages::Pages;
use crate::config::Train;
use crate::error::Result;
use crate::files::tensors::{self, TensorFiles};
use crate::kernels::AdamStep;
use crate::ops::Parameter;
use crate::ops::adamw::{self, Moments};

struct Entry<'a> {
    name: String,
    parameter: &'a Parameter,
    moments: Moments,
    words: usize,
}

pub struct Optimizer<'a> {
    settings: &'a Train,
    entries: Vec<Entry<'a>>,
    pages: Pages,
}

/// Each entry's part of the state.
fn states<'p>(entries: &[Entry], pages: &'p mut Pages) -> Vec<&'p mut [f32]> {
    let mut rest = pages.words();
    entries.iter().filter_map(|entry| rest.split_off_mut(..entry.words)).collect()
}

impl<'a> Optimizer<'a> {
    /// Paged state lies in `folder`.
    pub fn new(settings: &'a Train, parameters: Vec<(String, &'a Parameter)>, folder: &Path) -> Result<Self> {
        let entry = |(name, parameter): (String, &'a Parameter)| {
            let moments = Moments::choose(parameter.len(), settings.optim.is_8bit());
            Entry { name, parameter, moments, words: moments.words(parameter.len()) }
        };
        let entries: Vec<_> = parameters.into_iter().map(entry).collect();
        let words = entries.iter().map(|entry| entry.words).sum();
        let pages =
            if settings.optim.is_paged() { Pages::evictable(words, folder)? } else { Pages::resident(words) };
        Ok(Self { settings, entries, pages })
    }

    pub fn gradient_norm(&self) -> Result<f64> {
        let squares = self.entries.par_iter().map(|entry| adamw::squared_gradient_norm(entry.parameter));
        Ok(squares.collect::<Result<Vec<f64>>>()?.iter().sum::<f64>().sqrt())
    }

    /// Makes update number `step`, from 1, and clears the gradients.
    pub fn update(&mut self, step: usize, learning_rate: f64, gradient_norm: f64) -> Result<()> {
        let Train { adam_beta1, adam_beta2, adam_epsilon, weight_decay, max_grad_norm, .. } = *self.settings;
        let clipping =
            if max_grad_norm > 0.0 { (max_grad_norm / (gradient_norm + 1e-6)).min(1.0) } else { 1.0 };
        let constants = AdamStep {
            gradient_scale: clipping as f32,
            betas: [adam_beta1 as f32, adam_beta2 as f32],
            beta_complements: [(1.0 - adam_beta1) as f32, (1.0 - adam_beta2) as f32],
            epsilon: adam_epsilon as f32,
            decay: (1.0 - learning_rate * weight_decay) as f32,
            step_size: (learning_rate / (1.0 - adam_beta1.powf(step as f64))) as f32,
            variance_correction: (1.0 - adam_beta2.powf(step as f64)).sqrt() as f32,
        };
        let work = self.entries.par_iter().zip(states(&self.entries, &mut self.pages));
        work.try_for_each(|(entry, state)| adamw::update(entry.parameter, &constants, entry.moments, state))
    }

    /// Writes each parameter's state under its name, as the words that [`Moments`] describes.
    pub fn save(&mut self, path: &Path) -> Result<()> {
        let shapes: Vec<_> =
            self.entries.iter().map(|entry| (entry.name.clone(), vec![entry.words])).collect();
        let states = states(&self.entries, &mut self.pages);
        tensors::write(path, DType::F32, &shapes, |index| Ok(Tensor::new(&*states[index], &Device::Cpu)?))
    }

    pub fn load(&mut self, path: &Path) -> Result<()> {
        let file = TensorFiles::open(&[path])?;
        for (entry, state) in self.entries.iter().zip(states(&self.entries, &mut self.pages)) {
            state.copy_from_slice(&file.read_floats(&entry.name, &[entry.words])?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Optim;
    use crate::ops::{Form, Place, Value};
    use crate::testing::{Expected, assert_close, assert_near};

    #[test]
    fn every_step_follows_pytorch_and_bitsandbytes() {
        let (expected, folder) = (Expected::load("adamw"), tempfile::tempdir().unwrap());
        let place = Place::cpu(0, Some(1), Form::fused(true)).unwrap();
        let len = expected.floats("start").len();
        let row = |name: &str, step: usize| {
            expected.floats(name).chunks(expected.tensor(name).dims()[1]).nth(step).unwrap().to_vec()
        };
        let value = |values| Value::from_vec(&place, values, [1, len]).unwrap();
        for optim in [Optim::AdamwTorch, Optim::PagedAdamw32bit, Optim::Adamw8bit, Optim::PagedAdamw8bit] {
            let settings = Train { optim, weight_decay: 0.1, max_grad_norm: 0.0, ..Train::default() };
            let (weights, state_file) = (value(expected.floats("start")), folder.path().join("state"));
            // A new optimizer at each step also carries the state through its file.
            for step in 0..6 {
                let parameter = Parameter { value: weights.clone(), gradient: value(row("grads", step)) };
                let mut optimizer =
                    Optimizer::new(&settings, vec![("p".into(), &parameter)], folder.path()).unwrap();
                if step > 0 {
                    optimizer.load(&state_file).unwrap();
                }
                optimizer.update(step + 1, 1e-2, 1e9).unwrap();
                optimizer.save(&state_file).unwrap();
                let reference = if optim.is_8bit() { "bnb8.params" } else { "torch.params" };
                assert_close(&weights.to_vec().unwrap(), &row(reference, step), 1e-6);
                if optim.is_8bit() {
                    let want = |names: [&str; 2]| names.map(|name| row(name, step)).concat();
                    let want_peaks = want(["bnb8.m_absmax", "bnb8.v_absmax"]);
                    let (peaks, codes) = optimizer.pages.words().split_at(want_peaks.len());
                    peaks.iter().zip(want_peaks).for_each(|(got, want)| assert_near(&[*got], &[want], 1e-6));
                    let codes: Vec<f32> =
                        bytemuck::cast_slice::<_, u8>(codes).iter().map(|code| f32::from(*code)).collect();
                    assert_eq!(codes, want(["bnb8.m_codes", "bnb8.v_codes"]));
                }
            }
        }
    }
}
