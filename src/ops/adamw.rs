//! AdamW on one parameter, with its moments in 32 or 8 bits.

use super::Parameter;
use super::host::Locked;
use crate::error::Result;
use crate::kernels::AdamStep;
use crate::kernels::cpu::{Isa, adamw as cpu};
use crate::quant::dynamic::{BLOCK, SIGNED, UNSIGNED};

/// Smaller tensors keep 32-bit moments, as in bitsandbytes.
const MIN_8BIT_LEN: usize = 4096;

/// How a parameter's moments lie in its bytes of state, all zero at the start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Moments {
    /// The means, then the variances.
    Float,
    /// The blocks' f32 scales of the means and of the variances, then the codes of each.
    Coded,
}

impl Moments {
    pub fn choose(len: usize, eight_bit: bool) -> Self {
        if eight_bit && len >= MIN_8BIT_LEN { Self::Coded } else { Self::Float }
    }

    /// The size of the state of `len` weights, in words of four bytes.
    pub fn words(self, len: usize) -> usize {
        match self {
            Self::Float => 2 * len,
            Self::Coded => 2 * len.div_ceil(BLOCK) + len.div_ceil(2),
        }
    }
}

pub fn squared_gradient_norm(parameter: &Parameter) -> Result<f64> {
    Ok(cpu::sum_of_squares(Isa::detect(), Locked::new(parameter.gradient.tensor())?.slice()?))
}

/// Applies the parameter's gradient, and clears it.
pub fn update(parameter: &Parameter, step: &AdamStep, moments: Moments, state: &mut [f32]) -> Result<()> {
    let isa = Isa::detect();
    parameter.value.write(|weights| {
        parameter.gradient.write(|gradients| {
            match moments {
                Moments::Float => {
                    cpu::update(isa, step, weights, gradients, state.split_at_mut(weights.len()).into())
                }
                Moments::Coded => update_coded(isa, step, weights, gradients, state),
            }
            gradients.fill(0.0);
        })
    })?
}

/// The weights move by the moments before these are rounded again.
fn update_coded(isa: Isa, step: &AdamStep, weights: &mut [f32], gradients: &[f32], state: &mut [f32]) {
    let (len, blocks) = (weights.len(), weights.len().div_ceil(BLOCK));
    let (peaks, codes) = state.split_at_mut(2 * blocks);
    let codes: &mut [u8] = bytemuck::cast_slice_mut(codes);
    let books = [&*SIGNED, &*UNSIGNED];
    let mut moments = [[0.0; BLOCK]; 2];
    for (block, (weights, gradients)) in weights.chunks_mut(BLOCK).zip(gradients.chunks(BLOCK)).enumerate() {
        let count = weights.len();
        let span = |moment: usize| moment * len + block * BLOCK..moment * len + block * BLOCK + count;
        for moment in 0..2 {
            books[moment].decode(&codes[span(moment)], peaks[moment * blocks + block], &mut moments[moment]);
        }
        cpu::update(isa, step, weights, gradients, moments.each_mut().map(|moment| &mut moment[..count]));
        for moment in 0..2 {
            peaks[moment * blocks + block] =
                books[moment].encode(&moments[moment][..count], &mut codes[span(moment)]);
        }
    }
}
