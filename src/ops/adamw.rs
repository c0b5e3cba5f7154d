//! AdamW over the parameters of one device, with its moments in 32 or 8 bits.

use std::ops::Range;
use std::path::Path;

use candle_core::{DType, Tensor};
use rayon::prelude::*;

use crate::backend::cpu::Locked;
use super::memory::Lease;
use super::paged_state::PagedState;
use super::{Backend, Device, Operation, Parameter, Value, Work};
use crate::backend::cuda::adamw::Entry;
use crate::backend::cuda::{Gpu, Pinned};
use crate::error::Result;
use peft_kernels::AdamStep;
use peft_kernels::cpu::{Isa, adamw as cpu};
use peft_kernels::quant::dynamic::{BLOCK, SIGNED, UNSIGNED};

/// Smaller tensors keep 32-bit moments, as in bitsandbytes.
pub(super) const MIN_8BIT_LEN: usize = 4096;
/// Paged state passes through a GPU in this many parts, or a tensor at a time.
const PAGED_PARTS: usize = 16;

/// How a parameter's moments lie in its words of state, all zero at the start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Moments {
    /// The means, then the variances.
    Float,
    /// The blocks' f32 scales of the means and of the variances, then the codes of each.
    Coded,
}

impl Moments {
    fn choose(len: usize, eight_bit: bool) -> Self {
        if eight_bit && len >= MIN_8BIT_LEN { Self::Coded } else { Self::Float }
    }

    fn words(self, len: usize) -> usize {
        match self {
            Self::Float => 2 * len,
            Self::Coded => 2 * len.div_ceil(BLOCK) + len.div_ceil(2),
        }
    }

    /// Lets `change` work on the moments in f32, `stretch` values at a time, which is a multiple of [`BLOCK`].
    fn edit(
        self,
        state: &mut [f32],
        (len, stretch): (usize, usize),
        mut change: impl FnMut(Range<usize>, [&mut [f32]; 2]) -> Result<()>,
    ) -> Result<()> {
        if self == Self::Float {
            return change(0..len, state.split_at_mut(len).into());
        }
        let (blocks, books) = (len.div_ceil(BLOCK), [&*SIGNED, &*UNSIGNED]);
        let (peaks, codes) = state.split_at_mut(2 * blocks);
        let codes: &mut [u8] = bytemuck::cast_slice_mut(codes);
        let mut moments = [vec![0.0; stretch], vec![0.0; stretch]];
        for first in (0..len).step_by(stretch) {
            let count = stretch.min(len - first);
            let mut each_block = |moments: &mut [Vec<f32>; 2], decode: bool| {
                for (which, (book, values)) in books.iter().zip(moments).enumerate() {
                    let codes = codes[which * len + first..][..count].chunks_mut(BLOCK);
                    let peaks = &mut peaks[which * blocks + first / BLOCK..];
                    for ((values, codes), peak) in values[..count].chunks_mut(BLOCK).zip(codes).zip(peaks) {
                        if decode {
                            book.decode(codes, *peak, values)
                        } else {
                            *peak = book.encode(values, codes)
                        }
                    }
                }
            };
            each_block(&mut moments, true);
            // The weights move by the moments before these are rounded again.
            change(first..first + count, moments.each_mut().map(|moment| &mut moment[..count]))?;
            each_block(&mut moments, false);
        }
        Ok(())
    }
}

struct Slot<'a> {
    parameter: &'a Parameter,
    moments: Moments,
    /// Its words of the state.
    span: Range<usize>,
}

enum State {
    /// Where the CPU's kernels or the portable form do the update.
    Host(PagedState, #[expect(dead_code, reason = "held for its drop")] Lease),
    /// [1, words], on the GPU.
    Device(Value),
    /// Paged out of the GPU.
    Pinned(Pinned),
}

pub struct AdamW<'a> {
    device: Device,
    slots: Vec<Slot<'a>>,
    state: State,
    is_paged: bool,
}

impl<'a> AdamW<'a> {
    /// With a `paging` folder, the state may leave the device: a CPU's lies in a file there.
    pub fn new(
        device: &Device,
        parameters: &[&'a Parameter],
        eight_bit: bool,
        paging: Option<&Path>,
    ) -> Result<Self> {
        let mut words = 0;
        let mut slots = Vec::new();
        for parameter in parameters {
            device.expect_same("the optimizer", parameter.value.device())?;
            let (moments, start) = (Moments::choose(parameter.len(), eight_bit), words);
            words += moments.words(parameter.len());
            slots.push(Slot { parameter, moments, span: start..words });
        }
        let state = match (device.backend_for(Operation::Optimizer), paging) {
            (Backend::Gpu(gpu), _) => match Value::zeros(device, [1, words]) {
                Err(error) if error.is_out_of_memory() && paging.is_some() => {
                    let mut pinned = gpu.pin(words * size_of::<f32>())?;
                    pinned.values()?.fill(0u8);
                    State::Pinned(pinned)
                }
                state => State::Device(state?),
            },
            (_, Some(folder)) => State::Host(PagedState::evictable(words, folder)?, device.charge(0)?),
            (_, None) => {
                let lease = device.charge(if device.is_gpu() { 0 } else { words * size_of::<f32>() })?;
                State::Host(PagedState::resident(words), lease)
            }
        };
        Ok(Self { device: device.clone(), slots, state, is_paged: paging.is_some() })
    }

    /// Moves paged state from a GPU to the host. Returns whether that freed any memory.
    pub fn page_out(&mut self) -> Result<bool> {
        let (State::Device(state), Some(gpu), true) = (&self.state, self.device.gpu(), self.is_paged) else {
            return Ok(false);
        };
        self.state = State::Pinned(gpu.stash(state.tensor())?);
        Ok(true)
    }

    /// `state` holds that of `slots`, from the first one's start.
    fn entries(slots: &[Slot<'a>], state: Option<&Value>) -> Result<Vec<Entry<'a>>> {
        let entry = |Slot { parameter, moments, span }: &Slot<'a>| {
            let part =
                state.map(|state| state.tensor().narrow(1, span.start - slots[0].span.start, span.len()));
            Ok(Entry {
                weights: parameter.value.tensor(),
                gradients: parameter.gradient.tensor(),
                rounded: parameter.rounded.as_ref().map(Value::tensor),
                state: part.transpose()?,
                coded: *moments == Moments::Coded,
            })
        };
        slots.iter().map(entry).collect()
    }

    pub fn squared_gradient_norm(&self) -> Result<f64> {
        let (device, slots) = (&self.device, &self.slots);
        let _timer = device.time(Work::Optimizer, 0);
        let squares = |slot: &Slot| {
            let gradient = slot.parameter.gradient.tensor();
            Ok(match device.backend_for(Operation::Optimizer) {
                Backend::Cpu { isa, .. } => cpu::sum_of_squares(*isa, Locked::new(gradient)?.slice()?),
                _ => gradient.sqr()?.sum(1)?.to_vec1::<f32>()?.into_iter().map(f64::from).sum(),
            })
        };
        match self.device.backend_for(Operation::Optimizer) {
            Backend::Gpu(gpu) => gpu.squared_gradient_norm(&Self::entries(slots, None)?, self.device.dtype()),
            Backend::Portable => slots.iter().map(squares).sum(),
            Backend::Cpu { .. } => {
                Ok(device.run(|| slots.par_iter().map(squares).collect::<Result<Vec<f64>>>())?.iter().sum())
            }
        }
    }

    /// Applies the gradients, and clears them.
    pub fn update(&mut self, step: &AdamStep) -> Result<()> {
        let Self { device, slots, state, .. } = self;
        let _timer = device.time(Work::Optimizer, 0);
        let launch = |gpu: &Gpu, slots: &[Slot<'a>], state: &Value| {
            let books = [SIGNED.levels, SIGNED.upper_bounds, UNSIGNED.levels, UNSIGNED.upper_bounds];
            gpu.adamw(
                &Self::entries(slots, Some(state))?,
                device.dtype(),
                &gpu.upload(books.as_flattened())?,
                step,
            )
        };
        match (state, device.backend_for(Operation::Optimizer)) {
            (State::Host(pages, _), form) => {
                let mut rest = pages.words();
                let states: Vec<_> =
                    slots.iter().filter_map(|slot| rest.split_off_mut(..slot.span.len())).collect();
                let Backend::Cpu { isa, .. } = form else {
                    return slots
                        .iter()
                        .zip(states)
                        .try_for_each(|(slot, state)| update_portably(slot, step, state));
                };
                device.run(|| {
                    slots
                        .par_iter()
                        .zip(states)
                        .try_for_each(|(slot, state)| update_on_cpu(*isa, slot, step, state))
                })
            }
            (State::Device(state), Backend::Gpu(gpu)) => launch(gpu, slots, state),
            (State::Pinned(pinned), Backend::Gpu(gpu)) => {
                let parts = slots.chunks(slots.len().div_ceil(PAGED_PARTS));
                let span = |part: &[Slot]| part[0].span.start..part[part.len() - 1].span.end;
                // Taken before any update, so that a lack of memory leaves every weight as it was.
                let widest = parts.clone().map(|part| span(part).len()).max().unwrap_or(0);
                let window = Value::scratch_as(device, [1, widest], DType::F32)?;
                parts.into_iter().try_for_each(|part| {
                    let (used, offset) =
                        (window.tensor().narrow(1, 0, span(part).len())?, 4 * span(part).start);
                    gpu.send(pinned, offset, &used)?;
                    launch(gpu, part, &window)?;
                    gpu.fetch(&used, pinned, offset)
                })
            }
            _ => Err(crate::error::Error::failure("the optimizer's form changed during the run")),
        }
    }

    /// The state of parameter number `index`, as the words that [`Moments`] describes.
    pub fn state(&mut self, index: usize) -> Result<Vec<f32>> {
        let span = self.slots[index].span.clone();
        match &mut self.state {
            State::Host(pages, _) => Ok(pages.words()[span].to_vec()),
            State::Pinned(pinned) => Ok(pinned.values()?[span].to_vec()),
            State::Device(state) => {
                Value::borrowed(&self.device, &state.tensor().narrow(1, span.start, span.len())?)?.to_vec()
            }
        }
    }

    pub fn state_len(&self, index: usize) -> usize {
        self.slots[index].span.len()
    }

    pub fn set_state(&mut self, index: usize, words: &[f32]) -> Result<()> {
        let span = self.slots[index].span.clone();
        match &mut self.state {
            State::Host(pages, _) => pages.words()[span].copy_from_slice(words),
            State::Pinned(pinned) => pinned.values()?[span].copy_from_slice(words),
            State::Device(state) => {
                let part = state.tensor().narrow(1, span.start, span.len())?;
                self.device.gpu().map_or(Ok(()), |gpu| gpu.overwrite(&part, words))?;
            }
        }
        Ok(())
    }
}

fn update_on_cpu(isa: Isa, slot: &Slot, step: &AdamStep, state: &mut [f32]) -> Result<()> {
    let parameter = slot.parameter;
    parameter.value.write(|weights| {
        parameter.gradient.write(|gradients| {
            slot.moments.edit(state, (weights.len(), BLOCK), |span, moments| {
                cpu::update(isa, step, &mut weights[span.clone()], &gradients[span], moments);
                Ok(())
            })?;
            gradients.fill(0.0);
            Ok(())
        })
    })??
}

/// The moments stay on the host, and visit the device in f32.
fn update_portably(slot: &Slot, step: &AdamStep, state: &mut [f32]) -> Result<()> {
    let (Parameter { value, gradient, rounded }, len) = (slot.parameter, slot.parameter.len());
    let (times, device) =
        (|tensor: &Tensor, factor: f32| tensor * f64::from(factor), value.device().candle());
    slot.moments.edit(state, (len, len.next_multiple_of(BLOCK)), |_, mut moments| {
        let clipped = times(gradient.tensor(), step.gradient_scale)?;
        let mut blend = |which: usize, new: &Tensor| -> Result<Tensor> {
            let old = Tensor::from_slice(moments[which], &value.shape(), device)?;
            let blended = (times(&old, step.betas[which])? + times(new, step.beta_complements[which])?)?;
            moments[which].copy_from_slice(&blended.flatten_all()?.to_vec1()?);
            Ok(blended)
        };
        let (mean, variance) = (blend(0, &clipped)?, blend(1, &clipped.sqr()?)?);
        let spread = ((variance.sqrt()? / f64::from(step.variance_correction))? + f64::from(step.epsilon))?;
        let updated = (times(value.tensor(), step.decay)? - (times(&mean, step.step_size)? / spread)?)?;
        rounded.iter().chain([value]).try_for_each(|copy| copy.assign(&updated))
    })?;
    gradient.clear()
}
